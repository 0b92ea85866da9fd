"""Steps made of other steps: in sequence, sometimes, or one of several."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import PIL.Image
import torch

from tensoryard.fields import Field
from tensoryard.transforms._arguments import checked_probability, finite_numbers
from tensoryard.transforms._boxes import ConvertBoundingBoxFormat
from tensoryard.transforms._buckets import GroupedRecording
from tensoryard.transforms._draft import Draft
from tensoryard.transforms._fields import refuse_whole_video
from tensoryard.transforms._handover import Handover
from tensoryard.transforms._mix import Pairs, PairTransform, mixed
from tensoryard.transforms._python import PerBatch, PerSample, Step, as_transform
from tensoryard.transforms._random import Draws
from tensoryard.transforms._transform import (
    BatchTransform,
    Collation,
    ColumnTransform,
    Context,
    Follower,
    Moves,
    Recording,
    Transform,
    applied_to_one,
)

_FOR_ALL_SAMPLES = Follower | Collation | GroupedRecording | Handover | ConvertBoundingBoxFormat


@dataclass(frozen=True)
class Compose(Transform):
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

    def __call__(self, image: torch.Tensor | PIL.Image.Image) -> Any:
        return applied_to_one(partial(_in_order, column_steps(self, "Compose")), image)


def flattened(given: Iterable[Step] | Step, place: str, for_batches: bool = False) -> list[Transform]:
    """One step or several, as a flat list of transforms. `place` says in errors where they were given."""
    if isinstance(given, Compose | list | tuple | torch.nn.ModuleList):
        return [step for each in given for step in flattened(each, place, for_batches)]
    step = as_transform(given, place, PerBatch if for_batches else PerSample)  # type: ignore[arg-type]
    return [step.runner if isinstance(step, _Policy) else step]


def column_steps(given: Iterable[Step] | Step, place: str) -> list[ColumnTransform]:
    steps: list[Any] = flattened(given, place)
    for step in steps:
        if not isinstance(step, ColumnTransform):
            raise ValueError(f"{place} holds {step.name}, which belongs in batch_transforms=")
    return steps


def batch_steps(given: Iterable[Step] | Step, place: str) -> list[BatchTransform]:
    steps: list[Any] = flattened(given, place, for_batches=True)
    for step in steps:
        if isinstance(step, ColumnTransform):
            raise ValueError(
                f"{place} holds {step.name}, which belongs in the chain of a column, in transforms="
            )
    return steps


def leaves_of(steps: Iterable[Transform]) -> list[Any]:
    """The steps, with those of all its branches in the place of each policy."""
    return [leaf for step in steps for leaf in (step.policy.leaves if isinstance(step, _Runner) else [step])]


def _in_order(steps: Sequence[ColumnTransform], draft: Draft, context: Context) -> None:
    for position, step in enumerate(steps):
        step.apply(draft, context.of(position))


def apply_to_rows(steps: Sequence[ColumnTransform], rows: np.ndarray, draft: Draft, context: Context) -> None:
    """Take `steps` on these samples alone, which leaves the draft's values as a list."""
    samples = list(draft.decoded(context.output))
    if len(steps) and len(rows):
        own = Draft(draft.name, draft.field, [samples[row] for row in rows])
        _in_order(steps, own, context.at(rows))
        for row, result in zip(rows, own.decoded(context.output)):
            samples[row] = result
    draft.values = samples


class _Policy(Transform, ABC):
    """Sends each sample, or each pair that is to be mixed, down one of several branches."""

    @property
    @abstractmethod
    def branches(self) -> list[list[Any]]: ...

    @abstractmethod
    def choose(self, uniform: np.ndarray) -> np.ndarray:
        """The number of each sample's branch."""

    def __post_init__(self) -> None:
        if not self.leaves:
            raise ValueError(f"{self.name} needs at least one transform")
        self.choose(np.zeros(0))
        for step in self.leaves:
            is_for_some = isinstance(step, ColumnTransform) and not step.added_columns and step.tiles == 1
            if isinstance(step, _FOR_ALL_SAMPLES) or not (is_for_some or isinstance(step, PairTransform)):
                raise ValueError(f"{step} has to run on every sample, so it cannot be inside {self.name}")
        columns = {step.columns if isinstance(step, PairTransform) else None for step in self.leaves}
        if len(columns) > 1 or (columns != {None} and max(map(len, self.branches)) > 1):
            raise ValueError(
                f"each choice of {self.name} must be one MixUp or CutMix, all with the same image, label, "
                f"num_classes and smoothing, if any is; got {self}"
            )

    @cached_property
    def leaves(self) -> list[Any]:
        return leaves_of(step for branch in self.branches for step in branch)

    @property
    def runner(self) -> Transform:
        """The step of the kind that the branches call for."""
        if isinstance(self.leaves[0], PairTransform):
            return _MixingPolicy(self)
        only_records = all(isinstance(step, Recording) and not step.makes_floats for step in self.leaves)
        return _RecordingPolicy(self) if only_records else PolicyInTurn(self)

    def __call__(self, image: torch.Tensor | PIL.Image.Image) -> Any:
        if not isinstance(runner := self.runner, ColumnTransform):
            raise TypeError(f"{self.name} needs a whole batch; put it in a loader's batch_transforms")
        return applied_to_one(runner.apply, image)


@dataclass(frozen=True)
class _Runner(Transform):
    policy: _Policy

    @property
    def name(self) -> str:
        return self.policy.name

    @property
    def runs_python(self) -> bool:
        return any(step.runs_python for step in self.policy.leaves)

    def _branch(self, target: Any, draws: Draws, take: Callable[[Any, int, int], None]) -> None:
        """On a canvas or on pairs, call `take` with each step, its branch's number and its position there."""

        def record(number: int) -> None:
            for position, step in enumerate(self.policy.branches[number]):
                take(step, number, position)

        functions = [partial(record, number) for number in range(len(self.policy.branches))]
        target.branch(self.policy.choose(draws.uniform(1)[0]), functions)


class _MixingPolicy(_Runner, BatchTransform):
    def draw(self, pairs: Pairs, draws: Draws) -> None:
        self._branch(pairs, draws, lambda step, *place: step.draw(pairs, draws.of(*place)))

    def apply(self, batch: Any, context: Context) -> Mapping[str, Any]:
        return mixed(batch, self.policy.leaves[0].columns, self.draw, context)


class _ColumnPolicy(_Runner, ColumnTransform):
    def check(self, field: Field, earlier: Sequence[ColumnTransform]) -> None:
        if not earlier:
            refuse_whole_video(field, self.name)
        for branch in self.policy.branches:
            for at, step in enumerate(branch):
                step.check(field, [*earlier, *branch[:at]])

    @property
    def makes_floats(self) -> bool:
        return any(step.makes_floats for step in self.policy.leaves)

    @property
    def moves(self) -> Moves:
        most: Moves = max(step.moves for step in self.policy.leaves)
        return max(most, Moves.AT_RANDOM) if most else most


class _RecordingPolicy(_ColumnPolicy, Recording):
    def record(self, draft: Draft, context: Context) -> None:
        canvas = draft.canvas(context.ids)
        self._branch(canvas, context.draws, lambda step, *place: step.record(draft, context.of(*place)))


class PolicyInTurn(_ColumnPolicy):
    """Runs each branch on its own decoded samples, with the draws that a recording would make."""

    def is_native(self, field: Field, earlier: Sequence[ColumnTransform]) -> bool:
        return False

    def apply(self, draft: Draft, context: Context) -> None:
        choices = self.policy.choose(context.draws.uniform(1)[0])
        for number, branch in enumerate(self.policy.branches):
            apply_to_rows(branch, np.flatnonzero(choices == number), draft, context.of(number))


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
