"""The kinds of step. A `ColumnTransform` changes one column, and a `BatchTransform` the dict of all.

Of the first, a `Recording` only notes what is to happen to images, a `Follower` repeats what happened to
another column, and a `Collation` stacks. All others make new values.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import dropwhile
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch

from tensoryard.fields import Boxes, Field, Keypoints, Rendered
from tensoryard.format import Output
from tensoryard.image import Canvas, Column, Interpolation, checked_size
from tensoryard.transforms._arguments import interpolations
from tensoryard.transforms._draft import Draft, as_tensor
from tensoryard.transforms._fields import refuse_channels_last, refuse_whole_video
from tensoryard.transforms._random import Draws


class Moves(IntEnum):
    """Whether a step changes where pixels are."""

    NEVER = 0
    PREDICTABLY = 1
    AT_RANDOM = 2
    UNKNOWN = 3  # The user's code.


class Context(NamedTuple):
    """What a step knows of the samples that it works on."""

    ids: np.ndarray
    draws: Draws  # The step's own.
    output: Output
    seed_globals: bool = False
    batch_size: int | None = None  # Set if the samples are those of several batches.

    def of(self, *purpose: int | str) -> Context:
        """The same samples, with other draws."""
        return self._replace(draws=self.draws.of(*purpose))

    def at(self, rows: slice | np.ndarray) -> Context:
        return self._replace(ids=self.ids[rows], draws=self.draws[rows])


class Transform:
    """Any step."""

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def runs_python(self) -> bool:
        """Whether the step calls the user's code, which may be slow and may return anything."""
        return False


class BatchTransform(Transform, ABC):
    """A step of `batch_transforms`."""

    @abstractmethod
    def apply(self, batch: Any, context: Context) -> Mapping[str, Any]:
        """The new dict of columns."""


class ColumnTransform(Transform, ABC):
    """A step of a column's chain. Only `apply` has to be defined."""

    @abstractmethod
    def apply(self, draft: Draft, context: Context) -> None:
        """Change the draft."""

    def check(self, field: Field, earlier: Sequence[ColumnTransform]) -> None:
        """Raise if this step cannot come after `earlier` on a column of `field`."""

    def is_native(self, field: Field, earlier: Sequence[ColumnTransform]) -> bool:
        """False if, at this place in a chain, the step works on one sample at a time, in Python or torch."""
        return not self.runs_python

    @property
    def moves(self) -> Moves:
        return Moves.UNKNOWN if self.runs_python else Moves.NEVER

    @property
    def makes_floats(self) -> bool:
        """Whether it turns levels into other numbers, which the same pass can then only erase."""
        return False

    @property
    def tiles(self) -> int:
        """How many records it makes one sample of: the sample's own, and partners that the loader chose.

        The steps before it see a row for each of those. Its own context has one for each sample.
        """
        return 1

    @property
    def added_columns(self) -> Sequence[str]:
        return ()


class Collation(ColumnTransform):
    """Stacks the samples of each batch."""

    pads = False  # If so, it takes several batches at once, and later steps must see what it has added.


class Recording(ColumnTransform):
    """Draws its parameters as arrays and notes them on the draft's canvas.

    It touches no pixel, so the loader may run it for many batches ahead.
    """

    @abstractmethod
    def record(self, draft: Draft, context: Context) -> None: ...

    def apply(self, draft: Draft, context: Context) -> None:
        canvas = draft.canvas(context.ids)
        had_one_size = canvas.size is not None
        self.record(draft, context)
        if had_one_size and canvas.size is None:
            draft.stacked = False

    def check(self, field: Field, earlier: Sequence[ColumnTransform]) -> None:
        if not earlier:
            refuse_whole_video(field, self.name)
        if not any(step.runs_python for step in earlier):
            if isinstance(field, Boxes | Keypoints):
                raise ValueError(f"{self.name} is for images; give it to the image, and its {field} follow")
            refuse_channels_last(field.decoded_shape or (), self.name)

    def is_native(self, field: Field, earlier: Sequence[ColumnTransform]) -> bool:
        on_floats = list(dropwhile(lambda step: not step.makes_floats, [*earlier, self]))[1:]
        only_erases = not any(step.runs_python or step.moves or step.makes_floats for step in on_floats)
        return isinstance(field.per_frame, Rendered) and only_erases

    @property
    def output_size(self) -> tuple[int, int] | None:
        """The (height, width) that it makes, or about that, if it decides it. By default, its `size`."""
        size = getattr(self, "size", None)
        return None if size is None or not self.moves else checked_size(size)

    @property
    def sample_bytes(self) -> int:
        """About what an RGB sample takes after this step, or 0 if the step does not decide that."""
        return 3 * 4 * math.prod(self.output_size or (0,))

    @property
    def blends(self) -> bool:
        """Whether it may make numbers between those of its input. By default, its `interpolation` says."""
        return set(interpolations(getattr(self, "interpolation", "nearest"))) != {Interpolation.NEAREST}

    def __call__(self, image: torch.Tensor | PIL.Image.Image) -> Any:
        return applied_to_one(self.apply, image)


class ImageTransform(Recording):
    """A recording that needs only the canvas."""

    @abstractmethod
    def draw(self, canvas: Canvas, draws: Draws) -> dict[str, Column] | None:
        """Change the canvas, and return any columns to add to the batch."""

    def __post_init__(self) -> None:
        """Check the arguments on an empty batch, so that a mistake raises where it was made."""
        nobody = np.zeros(0, np.int64)
        self.draw(Canvas([], None, nobody), Draws((), nobody))

    def record(self, draft: Draft, context: Context) -> None:
        draft.added.update(self.draw(draft.canvas(context.ids), context.draws) or {})


@dataclass(frozen=True)
class Follower(ColumnTransform):
    """Repeats on its own column what happened to `column`."""

    column: str

    def __post_init__(self) -> None:
        if not isinstance(self.column, str):
            raise ValueError(f"{self.name} takes the name of the column to follow; got {self.column!r}")


def applied_to_one(apply: Callable[[Draft, Context], None], image: torch.Tensor | PIL.Image.Image) -> Any:
    """Transform a (C, H, W) tensor or a PIL image, with draws from torch's global generator.

    A PIL image is read as RGB, and gives a PIL image unless the result has another dtype than uint8.
    """
    if not isinstance(image, torch.Tensor | PIL.Image.Image):
        raise TypeError(f"a transform takes a (C, H, W) tensor or a PIL image; got {type(image).__name__}")
    first, key = np.zeros(1, np.int64), int(torch.randint(2**62, (), device="cpu"))
    draft, context = Draft("image", None, [as_tensor(image)]), Context(first, Draws((key,), first), Output())
    apply(draft, context)
    (result,) = draft.decoded(context.output)
    if not isinstance(result, torch.Tensor):
        return result
    if isinstance(image, PIL.Image.Image) and result.dtype == torch.uint8 and result.ndim == 3:
        return PIL.Image.fromarray(result.permute(1, 2, 0).squeeze(2).numpy())
    return result.contiguous()
