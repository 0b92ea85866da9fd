"""The one protocol that every step follows, and the base class of those that change images."""

from __future__ import annotations

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tensoryard.fields import Field, LazyColumn
from tensoryard.format import Output
from tensoryard.image import Canvas, Column, checked_size
from tensoryard.transforms._random import Draws

# What goes from step to step. A column stays lazy until a step needs its values.
Value = LazyColumn | Canvas | Column


@dataclasses.dataclass
class Context:
    """What a step knows of the samples that it works on."""

    ids: np.ndarray
    draws: Draws  # The step's own.
    output: Output
    reports: dict[str, Column] = dataclasses.field(default_factory=dict)  # Columns that steps add.
    column: str = ""
    field: Field | None = None  # What the column was read from. None for a whole batch.
    stacked: bool = False  # The samples must end up in one tensor, whatever Python steps make of them.
    seed_globals: bool = False


class Transform(ABC):
    """A step of a column's chain, or of `batch_transforms`."""

    @abstractmethod
    def apply(self, value: Any, context: Context) -> Any:
        """The new column or, in `batch_transforms`, the new dict of columns."""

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
        """False if Python runs for each sample."""
        return True

    @property
    def batchwise(self) -> bool:
        """Whether the step must get one batch at a time."""
        return True

    @property
    def added_columns(self) -> Sequence[str]:
        return ()

    @property
    def sample_bytes(self) -> int:
        """About what a sample takes after this step, or 0 if the step does not decide that."""
        return 0


class ImageTransform(Transform):
    """Draws its parameters as arrays and records them on a canvas. It touches no pixel."""

    batchwise = False

    @abstractmethod
    def draw(self, canvas: Canvas, draws: Draws) -> dict[str, Column] | None:
        """Change the canvas, and return any columns to add to the batch."""

    def __post_init__(self) -> None:
        """Check the arguments on an empty batch, so that a mistake raises where it was made."""
        nobody = np.zeros(0, np.int64)
        self.draw(Canvas([], None, nobody), Draws((), nobody))

    def apply(self, value: Value, context: Context) -> Value:
        canvas = as_canvas(value, context)
        context.reports.update(self.draw(canvas, context.draws) or {})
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


def as_canvas(value: Value, context: Context) -> Canvas:
    if isinstance(value, Canvas):
        return value
    return Canvas(decoded(value, context.output), None, context.ids)
