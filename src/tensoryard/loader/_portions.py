"""Cutting a rank's epoch into portions: steps whose records are read ahead together."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle
from typing import NamedTuple

import numpy as np

from tensoryard.fields import Strip
from tensoryard.format import BLOCK_BYTES, Arena, Holding
from tensoryard.loader._batches import EpochPlan, Samples
from tensoryard.loader._order import RUNS_PER_LANE
from tensoryard.runtime import for_each, stop_check
from tensoryard.storage import Memory, S3Folder
from tensoryard.table import ids_of, ranges_of

_LEAST_BYTES = 32 << 20  # A smaller portion would not keep enough requests under way.
# Runs that are read in one go, which a stop has to wait for. On S3 each go costs three round trips.
_LOCAL_RUNS, _REMOTE_RUNS = 32, 128
_GOES_AT_ONCE = 3  # Some wait for storage while another checks its bytes.
_BYTES_FOR_AN_ID = 64  # In the arrays that find a scattered record.
_IDS_AT_ONCE = 1 << 16


class Portion(NamedTuple):
    steps: range
    read: Callable[[], Holding] | None


class _Need(NamedTuple):
    """Some steps, about how many bytes they need, and how to find the ranges of their records."""

    steps: range
    size: float
    ranges: Callable[[], np.ndarray]


class Portions:
    """What a loader reads ahead, so that two portions fit in `budget` bytes."""

    def __init__(
        self, samples: Samples, strips: Sequence[Strip], stored: float, memory: int, budget: int
    ) -> None:
        """`stored` is the mean bytes of a whole record, and `memory` what the process may use."""
        self._records, self._strips, self._room = samples.table._records, strips, budget // 2
        self._sources = list(dict.fromkeys(self._records.sources()))
        self.remote = any(isinstance(source.storage, S3Folder) for source in self._sources)
        self._record_bytes = sum(strip.cell_bytes or 0 for strip in strips)
        if varying := sum(strip.cell_bytes is None for strip in strips):
            fixed = sum(strip.cell_bytes or 0 for strip in self._records.strips)
            self._record_bytes += int(max(stored - fixed, 0) * 1.05) + 8 * varying  # Seek indexes, offsets.
        self._range_bytes = (len(strips) + varying) * BLOCK_BYTES  # Only whole blocks can be checked.
        on_disk = sum(s.parts.size for s in self._sources if not isinstance(s.storage, Memory))
        self._beyond_memory = min(len(samples) * self._record_bytes, on_disk) > memory
        self._arena_bytes = min(self._room, 2 * on_disk + _LEAST_BYTES)
        self._wanted = bool(budget and on_disk and strips)

    def of(self, plan: EpochPlan) -> Iterator[Portion]:
        steps, by_runs = range(plan.share.steps), plan.order.name == "quasi_random"
        # In other orders, and in later epochs, the page cache serves a table that fits in it well enough.
        cold = by_runs and not all(source.parts.all_checked for source in self._sources)
        if not self._wanted or not (self.remote or self._beyond_memory or cold):
            yield Portion(steps, None)
            return
        least = min(_LEAST_BYTES, self._room)
        needs = self._windows(plan) if by_runs else self._by_ids(plan, steps, self._step_bytes(plan), least)
        arenas = cycle([Arena(self._arena_bytes), Arena(self._arena_bytes)])
        for joined, arena in zip(_joined(needs, least, self._room), arenas):
            steps = range(joined[0].steps.start, joined[-1].steps.stop)
            yield Portion(steps, partial(self._read, joined, plan.order.run, arena))

    def _read(self, needs: list[_Need], run: int, arena: Arena) -> Holding:
        holding, check = Holding(arena, self._beyond_memory), stop_check()

        def read(ranges: np.ndarray) -> None:
            check()
            self._records.hold(self._strips, ranges, holding)

        ranges = np.concatenate([need.ranges() for need in needs], axis=1)
        ranges = ranges[:, np.argsort(ranges[0])]
        goes = np.cumsum(np.diff(ranges[0] // run, prepend=0) != 0) // (
            _REMOTE_RUNS if self.remote else _LOCAL_RUNS
        )
        for_each(read, np.split(ranges, np.flatnonzero(np.diff(goes)) + 1, axis=1), _GOES_AT_ONCE)
        return holding

    def _step_bytes(self, plan: EpochPlan) -> int:
        """The most that a step needs, if it shares no block with another."""
        adjacent = plan.order.name == "sequential" and plan.samples.indices is None
        ranges = 1 if adjacent else plan.share.batch_size
        return plan.share.batch_size * (self._record_bytes + _BYTES_FOR_AN_ID) + ranges * self._range_bytes

    def _by_ids(self, plan: EpochPlan, steps: range, step_bytes: float, most: int) -> Iterator[_Need]:
        count = max(1, int(most / step_bytes))
        for start in range(0, len(steps), count):
            some = steps[start : start + count]
            yield _Need(some, len(some) * step_bytes, partial(_ranges_of_steps, plan, some))

    def _windows(self, plan: EpochPlan) -> Iterator[_Need]:
        lanes, share, step = plan.order.lanes[-1], plan.share, 0
        before = share.taken - plan.order.starts[-1]  # Samples of this segment from before a resume.
        while step < share.steps:
            offset = before + step * lanes.lanes
            start, stop = map(int, lanes.window(np.array(offset)))
            steps = range(step, min(-(-(stop - before) // lanes.lanes), share.steps))
            step = steps.stop
            # Each record bears its part of the spare bytes in the blocks at the ends of its run.
            step_bytes = share.batch_size * (self._record_bytes + self._range_bytes / lanes.run)
            if start < max(offset, lanes.leftovers):  # What a resume has left is spread over whole windows.
                spread = (stop - start) / (stop - offset) * (_spread(plan) if start < lanes.leftovers else 1)
                step_bytes = step_bytes * spread + share.batch_size * _BYTES_FOR_AN_ID
                yield from self._by_ids(plan, steps, min(step_bytes, self._step_bytes(plan)), self._room)
            elif len(steps) * step_bytes <= self._room:
                yield _Need(steps, len(steps) * step_bytes, partial(_ranges_of_window, plan, start, stop))
            else:
                if self.remote or self._beyond_memory:
                    # The last window takes in a short rest.
                    longest = min(lanes.run * (RUNS_PER_LANE + 1), share.steps)
                    warnings.warn(
                        f"at this batch size, reading whole runs takes read_ahead="
                        f"{2 * int(longest * step_bytes + 1):_}, and the loader has less; it goes on in "
                        "smaller reads, which are slower and may fetch each byte several times",
                        stacklevel=1,
                    )
                yield from self._by_ids(plan, steps, self._step_bytes(plan), self._room)


def _joined(needs: Iterator[_Need], least: int, most: int) -> Iterator[list[_Need]]:
    joined, size = list[_Need](), 0.0
    for need in needs:
        if joined and (size >= least or size + need.size > most):
            yield joined
            joined, size = [], 0
        joined.append(need)
        size += need.size
    if joined:
        yield joined


def _spread(plan: EpochPlan) -> float:
    """How many records the window that the segment before left open had, for each one that remains."""
    *_, before, lanes = plan.order.lanes
    start, stop = before.window(np.array(before.size - lanes.size))
    return int(stop - start) / lanes.leftovers


def _ranges_of_steps(plan: EpochPlan, steps: range) -> np.ndarray:
    count = max(1, _IDS_AT_ONCE // plan.share.batch_size)
    positions = (plan.share.positions(steps[at : at + count])[0] for at in range(0, len(steps), count))
    return ranges_of(np.concatenate([plan.samples.at(plan.order.places(each))[1] for each in positions]))


def _ranges_of_window(plan: EpochPlan, start: int, stop: int) -> np.ndarray:
    """The same for a whole window, from the runs of this rank's lanes, without a look at each record."""
    order, share = plan.order, plan.share
    length, longer = divmod(stop - start, share.batch_size * share.world_size)
    lanes = np.array([share.rank, share.rank + 1]) * share.batch_size
    first, end = order.starts[-1] + start + lanes * length + np.minimum(lanes, longer)
    cuts = np.unique(np.clip(np.arange(first // order.run, end // order.run + 2) * order.run, first, end))
    starts = order._in_shuffled_runs(cuts[:-1])
    ranges = np.stack([starts, starts + np.diff(cuts)])
    wrapped = np.maximum(ranges[:, ranges[1] > order.size] - order.size, 0)
    ranges = np.concatenate([np.minimum(ranges, order.size), wrapped], axis=1)
    if plan.samples.indices is not None:
        ranges = ranges_of(plan.samples.at(ids_of(ranges))[1])
    if longer and share.steps > share.full_steps:  # The last step is dealt out anew, and padded.
        last = _ranges_of_steps(plan, range(share.full_steps, share.steps))
        ranges = np.concatenate([ranges, last], axis=1)
    return ranges
