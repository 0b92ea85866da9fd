"""`loader.sampler`, for code that was written for a DataLoader."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tensoryard.loader._arguments import integer
from tensoryard.loader._plan import EpochPlan
from tensoryard.loader._progress import Progress, Tracker

_STEPS_AT_ONCE = 64


class Sampler:
    """What a DistributedSampler is to a DataLoader. Iterating gives this rank's ids in the next epoch."""

    def __init__(self, tracker: Tracker, plan: Callable[[Progress], EpochPlan]) -> None:
        self._tracker, self._plan = tracker, plan

    def set_epoch(self, epoch: int) -> None:
        """As `Loader.set_epoch`, but it also moves an iterator that has handed out no batch yet."""
        self._tracker.set_epoch_of_all(integer("epoch", epoch, least=0))

    def __len__(self) -> int:
        return self._tracker.upcoming().share.count()

    def __iter__(self) -> Iterator[int]:
        plan = self._plan(self._tracker.upcoming())
        steps = range(plan.share.steps)
        pieces = (steps[start : start + _STEPS_AT_ONCE] for start in steps[::_STEPS_AT_ONCE])
        return (record_id for piece in pieces for record_id in plan.samples(piece).labels["ids"].tolist())
