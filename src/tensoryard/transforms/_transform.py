"""The one protocol that every step follows, and the base class of those that change images."""

from __future__ import annotations

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import IntEnum
from itertools import dropwhile
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch

from tensoryard.fields import Field, LazyColumn
from tensoryard.format import Output
from tensoryard.image import Canvas, Column, Geometry, checked_size, rgb_of
from tensoryard.transforms._random import Draws

# What goes from step to step. A column stays lazy until a step needs its values.
Value = LazyColumn | Canvas | Column


class Batches(list[Any]):
    """A column that its last step has already cut into batches."""


class Moves(IntEnum):
    """Whether a step changes where pixels are."""

    NEVER = 0
    PREDICTABLY = 1
    AT_RANDOM = 2


class KeptRows(NamedTuple):
    """Which boxes are left."""

    kept: np.ndarray  # A bool for each box of all samples, one sample after the other.
    counts: np.ndarray  # How many boxes each sample had.


@dataclasses.dataclass
class Context:
    """What a step knows of the samples that it works on."""

    ids: np.ndarray
    draws: Draws  # The step's own.
    output: Output
    seed_globals: bool = False
    batch_size: int | None = None  # Set if the samples are those of several batches.

    # What the columns made so far have left for the batch and for the columns that follow them.
    reports: dict[str, Column] = dataclasses.field(default_factory=dict)
    geometries: dict[str, Geometry] = dataclasses.field(default_factory=dict)
    kept_rows: dict[str, KeptRows] = dataclasses.field(default_factory=dict)

    # The column being made. `field` is None for a whole batch.
    column: str = ""
    field: Field | None = None
    stacked: bool = False  # The samples must end up in one tensor, whatever Python steps make of them.
    followed: bool = False  # Another column needs this one's geometry.
    canvases: list[Canvas] = dataclasses.field(default_factory=list)  # One more after each Python step.


class Transform(ABC):
    """A step of a column's chain, or of `batch_transforms`. Only `apply` has to be defined."""

    @abstractmethod
    def apply(self, value: Any, context: Context) -> Any:
        """The new column or, in `batch_transforms`, the new dict of columns.

        A column may still be undecoded: `decoded(value, context.output)` gives its tensor or list.
        """

    def check(self, field: Field, earlier: Sequence[Transform]) -> None:  # noqa: B027
        """Raise if this step cannot follow `earlier` on a column of `field`."""

    def can_plan(self, canvas: Canvas, context: Context) -> bool:
        """Whether `apply` would only record on the canvas, and so may run for many batches ahead."""
        return False

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def native(self) -> bool:
        """False if the step runs the user's code, which may return anything."""
        return True

    def is_native_after(self, field: Field, earlier: Sequence[Transform]) -> bool:
        """False if, at this place in a chain, the step works on one sample at a time, in Python or torch."""
        return self.native

    @property
    def makes_floats(self) -> bool:
        """Whether it turns uint8 levels into other numbers, which the kernels can then only erase."""
        return False

    @property
    def for_batches(self) -> bool | None:
        """True if it belongs in `batch_transforms`, False if in a column's chain, and None if in either."""
        return None

    @property
    def batchwise(self) -> bool:
        """Whether the step must get one batch at a time."""
        return True

    @property
    def cuts_batches(self) -> bool:
        """Whether, as a chain's last step, it can take several batches and return `Batches`."""
        return False

    @property
    def moves(self) -> Moves:
        return Moves.NEVER

    @property
    def added_columns(self) -> Sequence[str]:
        return ()

    @property
    def leader(self) -> str | None:
        """A column that has to be made before this step runs."""
        return None

    def check_leader(self, field: Field, steps: Sequence[Transform]) -> None:  # noqa: B027
        """Raise if this step cannot follow a column that `steps` make of `field`."""

    def companions(self, column: str) -> Mapping[str, Transform]:
        """Steps that other columns must take, if this one is in the chain of `column`."""
        return {}

    @property
    def sample_bytes(self) -> int:
        """About what a sample takes after this step, or 0 if the step does not decide that."""
        return 0


class BatchTransform(Transform):
    """A step of `batch_transforms`. Its `apply` takes the dict of columns, and returns the new one."""

    for_batches = True


class SampleTransform(Transform):
    """A step that treats each image by itself, and so can also be called on one."""

    @property
    def for_batches(self) -> bool | None:
        return False

    @property
    def batchwise(self) -> bool:
        return False

    def is_native_after(self, field: Field, earlier: Sequence[Transform]) -> bool:
        on_floats = list(dropwhile(lambda step: not step.makes_floats, [*earlier, self]))[1:]
        only_erases = all(step.native and not step.moves and not step.makes_floats for step in on_floats)
        return field.takes_files and only_erases

    def __call__(self, image: torch.Tensor | PIL.Image.Image) -> Any:
        """Transform a (C, H, W) tensor or a PIL image, with draws from torch's global generator.

        A PIL image is read as RGB, and gives a PIL image unless the result has another dtype than uint8.
        """
        if self.for_batches:
            raise TypeError(f"{self.name} needs a whole batch; put it in a loader's batch_transforms")
        if not isinstance(image, torch.Tensor | PIL.Image.Image):
            raise TypeError(
                f"{self.name} takes a (C, H, W) tensor or a PIL image; got {type(image).__name__}"
            )
        first, key = np.zeros(1, np.int64), int(torch.randint(2**62, (), device="cpu"))
        context = Context(first, Draws((key,), first), Output())
        (result,) = decoded(self.apply([as_tensor(image)], context), context.output)
        if not isinstance(result, torch.Tensor):
            return result
        if isinstance(image, PIL.Image.Image) and result.dtype == torch.uint8 and result.ndim == 3:
            return PIL.Image.fromarray(result.permute(1, 2, 0).squeeze(2).numpy())
        return result.contiguous()


class ImageTransform(SampleTransform):
    """Draws its parameters as arrays and records them on a canvas. It touches no pixel."""

    @abstractmethod
    def draw(self, canvas: Canvas, draws: Draws) -> dict[str, Column] | None:
        """Change the canvas, and return any columns to add to the batch."""

    def __post_init__(self) -> None:
        """Check the arguments on an empty batch, so that a mistake raises where it was made."""
        nobody = np.zeros(0, np.int64)
        self.draw(Canvas([], None, nobody), Draws((), nobody))

    def apply(self, value: Value, context: Context) -> Value:
        canvas = as_canvas(value, context)
        had_one_size = canvas.size is not None
        context.reports.update(self.draw(canvas, context.draws) or {})
        if had_one_size and canvas.size is None:
            context.stacked = False
        return canvas

    def can_plan(self, canvas: Canvas, context: Context) -> bool:
        return True

    @property
    def sample_bytes(self) -> int:
        size = getattr(self, "size", None)
        return 0 if size is None else 3 * 4 * math.prod(checked_size(size))


def decoded(value: Value, output: Output) -> Column:
    if isinstance(value, torch.Tensor | list):
        return value
    return value.finish(output.allocate) if isinstance(value, Canvas) else value.decode(output)


def as_tensor(sample: Any) -> Any:
    """A PIL image as an RGB tensor, and anything else as it is."""
    if isinstance(sample, PIL.Image.Image):
        return torch.from_numpy(np.array(rgb_of(sample))).permute(2, 0, 1)
    return sample


def as_canvas(value: Value, context: Context) -> Canvas:
    if isinstance(value, Canvas):
        return value
    if isinstance(value, LazyColumn):
        canvas = value.canvas()
    else:
        canvas = Canvas(list(map(as_tensor, value)) if isinstance(value, list) else value, None, context.ids)
    if context.stacked:
        stack_if_alike(canvas)
    context.canvases.append(canvas)
    return canvas


def stack_if_alike(canvas: Canvas) -> None:
    """Have images that happen to be of one size written straight into one tensor."""
    if len(canvas.sizes) and (canvas.sizes == canvas.sizes[0]).all():
        width, height = canvas.sizes[0].tolist()
        canvas.size = height, width
