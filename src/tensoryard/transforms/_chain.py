"""One column of the batch: a name, the field that it is read from, and a chain of steps."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import torch

from tensoryard.fields import Field, ImageColumn, LazyColumn
from tensoryard.image import Canvas, Column, Geometry
from tensoryard.runtime import while_wanted
from tensoryard.transforms._arguments import checked_integer
from tensoryard.transforms._policies import flattened
from tensoryard.transforms._python import Step, collated
from tensoryard.transforms._random import Draws
from tensoryard.transforms._transform import Context, Transform, Value, decoded

_LIGHT_BYTES = 256

# Charges the time since its last call to the step of that number.
Lap = Callable[[int], None]


@dataclass(frozen=True)
class Views:
    """A new column, made from `field` by `transforms`. It goes in a loader's `transforms`, under its name.

    With `count`, each sample has that many views, along a new dimension after the batch's. Every view has its
    own draws. An image is decoded once for all its views, in all columns. The field itself is left out of the
    batch, unless it has an entry of its own.

    Example:
        transforms={
            "global": T.Views("image", [T.RandomResizedCrop(224, scale=(0.4, 1))], count=2),
            "teacher": T.Views("image", [T.Resize(256), T.CenterCrop(224)]),
        }
    """

    field: str
    transforms: Sequence[Step] | Step
    count: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.field, str):
            raise ValueError(f"Views takes the name of a field first; got {self.field!r}")
        if self.count is not None:
            checked_integer("count", self.count, 1, 1024)


class Planned(NamedTuple):
    """A column after the steps that touch no pixel."""

    value: LazyColumn | Canvas
    steps_taken: int
    reports: dict[str, Column]


class Chain:
    """With `count` views, the steps see `count` rows for each sample, which `grouped` undoes at the end."""

    def __init__(self, name: str, views: Views, field: Field) -> None:
        self.name, self.source, self.field, self.count = name, views.field, field, views.count
        self.steps: list[Transform] = []
        for step in flattened(views.transforms, f"transforms[{name!r}]", for_batches=False):
            step.check(field, self.steps)
            self.steps.append(step)
        self.followed = False  # Whether another column needs this one's geometry.
        self.timer = 0  # The number under which decoding is timed. The steps' numbers follow it.

    @cached_property
    def is_native(self) -> list[bool]:
        """For each step. Other chains may add steps to this one, so it is worked out on first use."""
        return [step.is_native_after(self.field, self.steps[:at]) for at, step in enumerate(self.steps)]

    @property
    def batchwise(self) -> bool:
        """Whether the chain must get one batch at a time."""
        cuts = self.steps and self.steps[-1].cuts_batches and self.count is None
        return any(step.batchwise for step in (self.steps[:-1] if cuts else self.steps))

    @property
    def sample_bytes(self) -> int | None:
        """About what a finished sample takes beyond its stored bytes, or None if nobody can tell."""
        largest = max((step.sample_bytes for step in self.steps), default=0)
        shape = self.field.decoded_shape if self.field.takes_files else (0,)
        if shape is None or None in shape:
            if not any(step.moves and getattr(step, "size", None) for step in self.steps):
                return None
            shape = (0,)  # A crop or resize decides the size.
        return max(largest, 4 * math.prod(shape)) * (self.count or 1)  # type: ignore[arg-type]

    def is_light(self, source: LazyColumn) -> bool:
        """Whether the column is small values as they are stored, such as labels and names."""
        if self.steps or self.count or self.followed or self.field.takes_files:
            return False
        return bool(np.mean(source.spans[0].sizes) <= _LIGHT_BYTES)

    def plan(self, source: LazyColumn, ids: np.ndarray, draws: Draws, context: Context, lap: Lap) -> Planned:
        """Take the leading steps that only record."""
        if not isinstance(source, ImageColumn):
            return Planned(source, 0, {})
        canvas, taken = Canvas(source.batch, source.size, ids, views=self.count or 1), 0
        draws, context.reports = self._enter(canvas, ids, draws, context), {}
        lap(self.timer)
        while (
            taken < len(self.steps) and self.is_native[taken] and self.steps[taken].can_plan(canvas, context)
        ):
            context.draws = draws.of(taken)
            self.steps[taken].apply(canvas, context)
            taken += 1
            lap(self.timer + taken)
        if self.followed and taken == len(self.steps):
            context.geometries[self.name] = canvas.geometry
        return Planned(
            canvas, taken, {name: self.grouped(column) for name, column in context.reports.items()}
        )

    def finish(
        self,
        planned: Planned,
        pixels: Column | None,
        ids: np.ndarray,
        draws: Draws,
        context: Context,
        lap: Lap,
    ) -> Column:
        """Take the other steps. `pixels` is the planned canvas, if it was decoded along with others."""
        value: Value = planned.value if pixels is None else pixels
        if planned.steps_taken == len(self.steps) and self.count is None and not self.followed:
            column = decoded(value, context.output)  # The usual case, which must cost little.
            lap(self.timer)
            return column

        draws, reports = self._enter(planned.value, ids, draws, context), context.reports
        context.reports = {}
        if self.count and isinstance(value, LazyColumn):
            value = _repeated(decoded(value, context.output), self.count)
        remaining = while_wanted(self.steps[planned.steps_taken :])
        timer = self.timer  # Of whoever pays for the pixel work that `value` still holds.
        for position, step in enumerate(remaining, planned.steps_taken):
            if not step.native or self.is_native[position] != (timer == self.timer):
                value = decoded(value, context.output)
                lap(timer)
            timer = self.timer if self.is_native[position] else self.timer + 1 + position
            context.stacked |= _is_stacked(value)
            context.draws = draws.of(position)
            value = step.apply(value, context)
            lap(self.timer + 1 + position)
        column = decoded(value, context.output)
        lap(timer)
        if context.stacked and type(column) is list:  # Not `Batches`.
            column = collated(column, self.name, self.field, context.ids)
        if self.followed and context.canvases:
            geometries = [canvas.geometry for canvas in context.canvases]
            context.geometries[self.name] = reduce(Geometry.then, geometries)
        context.reports = reports | {name: self.grouped(each) for name, each in context.reports.items()}
        lap(self.timer)
        return self.grouped(column)

    def grouped(self, column: Column) -> Column:
        if self.count is None:
            return column
        if isinstance(column, torch.Tensor):
            return column.unflatten(0, (-1, self.count))
        return [column[first : first + self.count] for first in range(0, len(column), self.count)]

    def _enter(self, value: Value, ids: np.ndarray, draws: Draws, context: Context) -> Draws:
        """Turn `context` to this column, and return the column's draws."""
        context.column, context.field, context.followed = self.name, self.field, self.followed
        context.stacked, context.canvases = False, [value] if isinstance(value, Canvas) else []
        if self.count is None:
            context.ids = ids
            return draws.of(self.name)
        context.ids = ids.repeat(self.count)
        return draws.of(self.name).repeated(self.count)


def _is_stacked(value: Value) -> bool:
    return value.size is not None if isinstance(value, Canvas) else isinstance(value, torch.Tensor)


def _repeated(column: Column, count: int) -> Column:
    if isinstance(column, torch.Tensor):
        return column.repeat_interleave(count, 0)
    return [copy.deepcopy(sample) for sample in column for _ in range(count)]
