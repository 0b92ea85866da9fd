"""Steps made of other steps: in sequence, sometimes, or one of several."""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from tensoryard.fields import Field
from tensoryard.image import Canvas, Column
from tensoryard.transforms._arguments import checked_probability, finite_numbers
from tensoryard.transforms._mix import PairTransform, mixed
from tensoryard.transforms._python import PerBatch, PerSample, Step, as_transform
from tensoryard.transforms._random import Draws
from tensoryard.transforms._transform import (
    Context,
    ImageTransform,
    Moves,
    SampleTransform,
    Transform,
    decoded,
)


@dataclass(frozen=True)
class Compose(SampleTransform):
    """Apply `transforms` in order. In a loader it is the same as the list, draw for draw.

    Example:
        evaluation = T.Compose([T.Resize(256), T.CenterCrop(224), T.Normalize(mean, std)])
        evaluation(PIL.Image.open("cat.jpg"))
    """

    transforms: Sequence[Step]

    def __post_init__(self) -> None:
        flattened(self.transforms, "Compose")

    def __iter__(self) -> Iterator[Step]:
        return iter(self.transforms)

    def apply(self, value: Any, context: Context) -> Any:
        return _in_order(flattened(self.transforms, "Compose", for_batches=False), value, context)


def flattened(given: Iterable[Step] | Step, place: str, for_batches: bool | None = None) -> list[Transform]:
    """One step or several, as a flat list of transforms. `place` says in errors where they were given."""
    if isinstance(given, Compose | list | tuple | torch.nn.ModuleList):
        return [step for each in given for step in flattened(each, place, for_batches)]
    step = as_transform(given, place, PerBatch if for_batches else PerSample)  # type: ignore[arg-type]
    if None not in (for_batches, step.for_batches) and step.for_batches != for_batches:
        home = "batch_transforms=" if step.for_batches else "the chain of a column, in transforms="
        raise ValueError(f"{place} holds {step.name}, which belongs in {home}")
    return [step]


def _in_order(steps: Sequence[Transform], value: Any, context: Context) -> Any:
    draws = context.draws
    for position, step in enumerate(steps):
        context.draws = draws.of(position)
        value = step.apply(value, context)
    return value


class _Policy(ImageTransform):
    """Sends each sample, or each pair that is to be mixed, down one of several branches."""

    @property
    @abstractmethod
    def branches(self) -> list[list[Transform]]: ...

    @abstractmethod
    def choose(self, uniform: np.ndarray) -> np.ndarray:
        """The number of each sample's branch."""

    def __post_init__(self) -> None:
        if not self.leaves:
            raise ValueError(f"{self.name} needs at least one transform")
        self.choose(np.zeros(0))
        for step in self.leaves:
            if (
                step.added_columns
                or step.leader
                or not isinstance(step, SampleTransform | PerSample | PairTransform)
            ):
                raise ValueError(f"{step} has to run on every sample, so it cannot be inside {self.name}")
        columns = {step.columns if isinstance(step, PairTransform) else None for step in self.leaves}
        if len(columns) > 1 or (self.for_batches and max(map(len, self.branches)) > 1):
            raise ValueError(
                f"each choice of {self.name} must be one MixUp or CutMix, all with the same image, label, "
                f"num_classes and smoothing, if any is; got {self}"
            )

    @cached_property
    def leaves(self) -> list[Transform]:
        steps = [step for branch in self.branches for step in branch]
        return [leaf for step in steps for leaf in (step.leaves if isinstance(step, _Policy) else [step])]

    @cached_property
    def only_records(self) -> bool:
        return all(isinstance(step, ImageTransform) for step in self.leaves)

    def draw(self, canvas: Any, draws: Draws) -> None:
        """Record on a canvas, or on the pairs of a batch."""

        def record(number: int) -> None:
            for position, step in enumerate(self.branches[number]):
                step.draw(canvas, draws.of(number, position))  # type: ignore[attr-defined]

        functions = [partial(record, number) for number in range(len(self.branches))]
        canvas.branch(self.choose(draws.uniform(1)[0]), functions)

    def apply(self, value: Any, context: Context) -> Any:
        if isinstance(first := self.leaves[0], PairTransform):
            return mixed(value, first.columns, self.draw, context)
        return super().apply(value, context) if self.only_records else self._apply_in_turn(value, context)

    def _apply_in_turn(self, value: Any, context: Context) -> Column:
        """Run each branch on its own samples, with the same draws as `draw` would make."""
        if context.followed and self.moves:
            raise ValueError(
                f"another column follows {context.column!r}, so its {self.name} cannot hold both geometry "
                "and Python steps or Normalize; give those a policy of their own"
            )
        samples, draws = list(decoded(value, context.output)), context.draws
        choices = self.choose(draws.uniform(1)[0])
        for number, branch in enumerate(self.branches):
            rows = np.flatnonzero(choices == number)
            if branch and len(rows):
                own = dataclasses.replace(
                    context, ids=context.ids[rows], draws=draws[rows].of(number), stacked=False, canvases=[]
                )
                results = decoded(_in_order(branch, [samples[row] for row in rows], own), context.output)
                for row, result in zip(rows, results):
                    samples[row] = result
        return samples

    def can_plan(self, canvas: Canvas, context: Context) -> bool:
        return self.only_records

    @property
    def native(self) -> bool:
        return all(step.native for step in self.leaves)

    def is_native_after(self, field: Field, earlier: Sequence[Transform]) -> bool:
        return self.only_records and super().is_native_after(field, earlier)

    @property
    def makes_floats(self) -> bool:
        return any(step.makes_floats for step in self.leaves)

    @property
    def for_batches(self) -> bool:
        return isinstance(self.leaves[0], PairTransform)

    @property
    def moves(self) -> Moves:
        return Moves.AT_RANDOM if any(step.moves for step in self.leaves) else Moves.NEVER

    @property
    def sample_bytes(self) -> int:
        return max(step.sample_bytes for step in self.leaves)


@dataclass(frozen=True)
class RandomApply(_Policy):
    """Apply all of `transforms` with probability `p`, drawn for each sample, or for each pair that is mixed.

    Example:
        T.RandomApply([T.ColorJitter(0.8, 0.8, 0.8, 0.2)], p=0.8)
    """

    transforms: Sequence[Step]
    p: float = 0.5

    @cached_property
    def branches(self) -> list[list[Transform]]:
        return [flattened(self.transforms, self.name), []]

    def choose(self, uniform: np.ndarray) -> np.ndarray:
        return (uniform >= checked_probability(self.p)).astype(np.int64)


@dataclass(frozen=True)
class RandomChoice(_Policy):
    """Apply one of `transforms`, drawn for each sample, or for each pair that is mixed.

    `p` gives each a weight; by default they are equally likely.

    Example:
        T.RandomChoice([T.RandomGrayscale(1), T.RandomSolarize(128, p=1), T.GaussianBlur(9)])
    """

    transforms: Sequence[Step]
    p: Sequence[float] | None = None

    @cached_property
    def branches(self) -> list[list[Transform]]:
        return [flattened(each, self.name) for each in self.transforms]

    def choose(self, uniform: np.ndarray) -> np.ndarray:
        count = len(self.branches)
        weights = np.ones(count) if self.p is None else finite_numbers("p", self.p, count)
        if weights.min() < 0 or weights.sum() == 0:
            raise ValueError(f"p must hold weights from 0 up, not all 0; got {self.p!r}")
        totals = weights.cumsum()
        return np.searchsorted(totals / totals[-1], uniform, side="right")
