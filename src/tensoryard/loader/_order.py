"""The order of an epoch: which sample stands at each position, computed from the position alone.

Saved loader states depend on every detail here. A change needs a new ORDER_VERSION, beside the old order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from tensoryard.transforms import key_of, permuted

ORDER_VERSION = 1
OrderName = Literal["sequential", "random", "quasi_random"]
RUNS_PER_LANE = 4  # How many runs a slot of the batch mixes at a time.


class Segment(NamedTuple):
    """Steps of an epoch that were taken with one global batch size."""

    global_batch: int
    steps: int


def run_length(records: int, content_bytes: int) -> int:
    """Records in a run: enough bytes for an efficient read, and enough runs for a small table to mix."""
    record_bytes = max(1, content_bytes // max(records, 1))
    run_bytes = min(max(content_bytes // 1024, 256 << 10), 512 << 10)
    for_large_records = min(8, (4 << 20) // record_bytes)
    return max(1, min(max(run_bytes // record_bytes, for_large_records), records // 32))


@dataclass(frozen=True)
class Lanes:
    """How one segment deals out a list of `size` samples, in which neighbours are near on disk.

    The list is cut into windows, and a window into one stretch for each lane (a slot of the global batch),
    which takes its stretch in shuffled order. A rank's lanes are adjacent, so within a window it reads one
    piece of the list, which no other rank reads.
    """

    size: int
    lanes: int
    run: int
    key: int
    leftovers: int  # The list starts with these, from a window that the segment before did not finish.

    def window(self, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The start and stop of the windows that hold `offsets`."""
        # Leftovers are scattered and dear to read, so they get a window of their own, which all ranks share.
        first = min(self.size, -(-self.leftovers // self.lanes) * self.lanes)
        full = self.lanes * self.run * RUNS_PER_LANE
        # A rest of less than a run for each lane would mix badly, so it joins the window before.
        last = max(-1 if first else 0, (self.size - first - self.lanes * self.run) // full)
        number = np.clip((offsets - first) // full, -1, last)
        start = np.where(number < 0, 0, first + number * full)
        return start, np.where(number == last, self.size, first + (number + 1) * full)

    def dealt(self, offsets: np.ndarray) -> np.ndarray:
        """Which entries of the list are handed out at `offsets`."""
        start, stop = self.window(offsets)
        step, lane = np.divmod(offsets - start, self.lanes)
        length, longer = np.divmod(stop - start, self.lanes)
        stretch = start + lane * length + np.minimum(lane, longer)
        return stretch + permuted(step, length + (lane < longer), self.key, stretch)

    def unfinished(self, taken: int) -> int:
        """How many samples remain of the window that is open after `taken` samples."""
        start, stop = self.window(np.array(taken))
        return int(stop) - taken if start < taken else 0

    def remaining(self, taken: int, entries: np.ndarray) -> np.ndarray:
        """Translate entries of the next segment's list: what is left of ours, lane by lane, then the rest."""
        unfinished = self.unfinished(taken)
        result, left_over = taken + entries, entries < unfinished
        length, longer = divmod(unfinished, self.lanes)
        rest = entries[left_over]
        lane = np.maximum(rest // (length + 1), (rest - longer) // max(length, 1))
        step = rest - lane * length - np.minimum(lane, longer)
        result[left_over] = self.dealt(taken + step * self.lanes + lane)
        return result


class EpochOrder:
    """Maps positions, counted as global batches hand them out, to places from 0 to `size` - 1.

    `segments` are the steps taken so far; the last one goes on to the end of the epoch.
    """

    def __init__(
        self, name: OrderName, size: int, run: int, seed: int, epoch: int, segments: Sequence[Segment]
    ) -> None:
        self.name, self.size, self.run = name, size, run
        self._key = key_of(seed, epoch, "order")
        self.starts: list[int] = []
        self.lanes: list[Lanes] = []
        start = leftovers = 0
        for number, (global_batch, steps) in enumerate(segments):
            lanes = Lanes(size - start, global_batch, run, key_of(seed, epoch, "lanes", number), leftovers)
            self.starts.append(start)
            self.lanes.append(lanes)
            start, leftovers = start + global_batch * steps, lanes.unfinished(global_batch * steps)

    def places(self, positions: np.ndarray) -> np.ndarray:
        if self.name == "sequential":
            return positions
        if self.name == "random":
            return permuted(positions, self.size, self._key)
        entries = np.zeros_like(positions)
        stop = self.size
        for start, lanes in zip(self.starts[::-1], self.lanes[::-1]):
            later, ours = positions >= stop, (positions >= start) & (positions < stop)
            if later.any():
                entries[later] = lanes.remaining(stop - start, entries[later])
            entries[ours] = lanes.dealt(positions[ours] - start)
            stop = start
        return self._in_shuffled_runs(entries)

    def _in_shuffled_runs(self, entries: np.ndarray) -> np.ndarray:
        runs, within = np.divmod(entries, self.run)
        whole = runs < self.size // self.run
        runs[whole] = permuted(runs[whole], self.size // self.run, self._key)
        # The shift moves the borders between runs, and the short last run, from epoch to epoch.
        return (runs * self.run + within + self._key % self.size) % self.size


@dataclass(frozen=True)
class Share:
    """One rank's part of the steps that remain of an epoch after `taken` samples."""

    size: int
    taken: int
    batch_size: int
    rank: int
    world_size: int
    drop_last: bool

    @property
    def full_steps(self) -> int:
        return (self.size - self.taken) // (self.batch_size * self.world_size)

    @property
    def steps(self) -> int:
        has_rest = (self.size - self.taken) % (self.batch_size * self.world_size) > 0
        return self.full_steps + (has_rest and not self.drop_last)

    def positions(self, steps: range) -> tuple[np.ndarray, np.ndarray]:
        """This rank's positions in `steps`, and which of them are not padding."""
        global_batch = self.batch_size * self.world_size
        full = np.arange(steps.start, min(steps.stop, self.full_steps))[:, None] * global_batch
        positions = (self.taken + self.rank * self.batch_size + full + np.arange(self.batch_size)).ravel()
        if steps.stop <= self.full_steps:
            return positions, np.ones(len(positions), np.bool_)
        start = self.taken + self.full_steps * global_batch
        each = -(-(self.size - start) // self.world_size)
        positions = np.concatenate([positions, start + self.rank * each + np.arange(each)])
        return positions % self.size, positions < self.size
