"""One column of the batch: a name, the field that it is read from, and a chain of steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tensoryard.fields import Field, ImageColumn, LazyColumn
from tensoryard.image import Canvas, Column
from tensoryard.runtime import while_wanted
from tensoryard.transforms._python import Step, as_transform, collated
from tensoryard.transforms._random import Draws
from tensoryard.transforms._transform import Context, Transform, Value, decoded

# Charges the time since its last call to the step of that number.
Lap = Callable[[int], None]


@dataclass(frozen=True)
class Views:
    """A new column, made from `field` by `transforms`."""

    field: str
    transforms: Sequence[Step]


class Planned(NamedTuple):
    """A column after the steps that touch no pixel."""

    value: LazyColumn | Canvas
    steps_taken: int
    reports: dict[str, Column]


class Chain:
    def __init__(self, name: str, views: Views, field: Field) -> None:
        self.name, self.source, self.field = name, views.field, field
        given = views.transforms if isinstance(views.transforms, list | tuple) else [views.transforms]
        self.steps: list[Transform] = []
        for each in given:
            step = as_transform(each, f"transforms[{name!r}]")  # type: ignore[arg-type]
            step.check(field, self.steps)
            self.steps.append(step)
        self.timer = 0  # The number under which decoding is timed. The steps' numbers follow it.

    @property
    def sample_bytes(self) -> int | None:
        """About what a finished sample takes beyond its stored bytes, or None if nobody can tell."""
        largest = max((step.sample_bytes for step in self.steps), default=0)
        if not self.field.takes_files:
            return largest
        shape = self.field.decoded_shape
        return None if shape is None or None in shape else max(largest, 4 * math.prod(shape))  # type: ignore[arg-type]

    def plan(self, source: LazyColumn, context: Context, draws: Draws, lap: Lap) -> Planned:
        if not isinstance(source, ImageColumn):
            return Planned(source, 0, {})
        canvas, taken = source.canvas(), 0
        lap(self.timer)
        while taken < len(self.steps) and self.steps[taken].can_plan(canvas, context):
            context.draws = draws.of(self.name, taken)
            canvas = self.steps[taken].apply(canvas, context)
            taken += 1
            lap(self.timer + taken)
        return Planned(canvas, taken, context.reports)

    def finish(self, value: Value, steps_taken: int, context: Context, draws: Draws, lap: Lap) -> Column:
        for position, step in enumerate(while_wanted(self.steps[steps_taken:]), steps_taken):
            if not step.native:
                value = decoded(value, context.output)
                lap(self.timer)
            context.stacked |= _is_stacked(value)
            context.draws = draws.of(self.name, position)
            value = step.apply(value, context)
            lap(self.timer + 1 + position)
        column = decoded(value, context.output)
        if context.stacked and isinstance(column, list):
            column = collated(column, self.name, self.field, context.ids)
        lap(self.timer)
        return column


def _is_stacked(value: Value) -> bool:
    return value.size is not None if isinstance(value, Canvas) else isinstance(value, torch.Tensor)
