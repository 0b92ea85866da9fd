"""The steps that a canvas has recorded, and how they become the kernels' programs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensoryard.image._batch import ImageBatch
from tensoryard.image._files import MAX_PIXELS
from tensoryard.image._render import Allocate, Column, Lookup, Program, Statistics, UnreadableSample
from tensoryard.image._steps import Step, StepKind
from tensoryard.image._tensors import batch_of_tensors

_FUSED_WITH_LOOKUP = (StepKind.ERASE_OUTPUT, StepKind.NOISE, StepKind.PAD_OUTPUT)


class Recording(NamedTuple):
    """It never changes, so a slice of a canvas can share it: cutting the steps waits until it is needed."""

    length: int  # How many rows it has...
    first_row: int = 0  # ...which start here in those of the steps.
    steps: tuple[Step, ...] = ()
    numbers: Lookup | Statistics | None = None
    later_steps: tuple[Step, ...] = ()  # For a second pass, over the numbers of a lookup.

    def of_rows(self, start: int, stop: int) -> Recording:
        return Recording(stop - start, self.first_row + start, self.steps, self.numbers, self.later_steps)

    def cut(self) -> Recording:
        """With steps that have only its own rows."""
        if all(len(step.rows) == self.length for step in self.steps[:1] + self.later_steps[:1]):
            return self
        own = slice(self.first_row, self.first_row + self.length)
        steps, later = (
            tuple(Step(kind, rows[own]) for kind, rows in each) for each in (self.steps, self.later_steps)
        )
        return Recording(self.length, 0, steps, self.numbers, later)

    def fuses(self, kind: StepKind) -> bool:
        """Whether such a step would be taken in the first pass."""
        if not isinstance(self.numbers, Lookup):
            return True
        return self.numbers.is_float and not self.later_steps and kind in _FUSED_WITH_LOOKUP

    def then(self, step: Step) -> Recording:
        length, _, steps, numbers, later_steps = self.cut()
        if self.fuses(step.kind):
            return Recording(length, 0, (*steps, step), numbers)
        return Recording(length, 0, steps, numbers, (*later_steps, step))

    def moves(self) -> tuple[Step, ...]:
        own = self.cut()
        return tuple(step for step in own.steps + own.later_steps if step.moves_pixels)


class Work(NamedTuple):
    """A finished recording, and what it is to give."""

    recording: Recording
    ids: np.ndarray
    first_sizes: np.ndarray
    sizes: np.ndarray
    size: tuple[int, int] | None  # (height, width), if the results are to be stacked.
    planar: bool

    def first_pass(self) -> Program:
        if self.size is None or self.size[0] * self.size[1] > MAX_PIXELS:
            _check_pixel_counts(self.sizes, self.ids)
        _, first_row, steps, numbers, later_steps = self.recording
        if not later_steps:
            return Program(steps, self.sizes, self.size, numbers, first_row, self.planar)
        own = self.recording.cut().steps
        sizes = [self.first_sizes] + [step.rows["size"] for step in own if step.moves_pixels]
        return Program(own, sizes[-1], None, numbers, planar=True)

    def second_pass(self, column: Column, allocate: Allocate | None) -> Column:
        if not self.recording.later_steps:
            return column
        program = Program(self.recording.cut().later_steps, self.sizes, self.size)
        return batch_of_tensors(column, self.ids).run([program], allocate)[0]


def run_together(source: ImageBatch, works: Sequence[Work], allocate: Allocate | None) -> list[Column]:
    try:
        columns = source.run([work.first_pass() for work in works], allocate)
    except UnreadableSample as error:
        error.row //= source.copies
        raise
    return [work.second_pass(column, allocate) for work, column in zip(works, columns)]


def _check_pixel_counts(sizes: np.ndarray, ids: np.ndarray) -> None:
    for row in np.flatnonzero(sizes.prod(1, np.float64) > MAX_PIXELS):
        width, height = sizes[row]
        raise ValueError(f"record {ids[row]} would be {width} x {height}, over {MAX_PIXELS:,} pixels")
