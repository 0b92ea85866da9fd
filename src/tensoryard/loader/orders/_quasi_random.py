"""Quasi-random order: runs of neighbouring records are shuffled, and each slot of a batch mixes a few."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tensoryard.loader.orders._order import Epoch, Order, Picks, Share, Window
from tensoryard.table import Table, ids_of, ranges_of, reader_of
from tensoryard.transforms import key_of, permuted

_RUNS_PER_LANE = 4  # How many runs a slot of the batch mixes at a time.
_LEAST_PARTNERS = 16  # A sample's partners come from its own stretch if that offers so many.


def run_length(records: int, content_bytes: int) -> int:
    """Records in a run: enough bytes for an efficient read, and enough runs for a small table to mix."""
    record_bytes = max(1, content_bytes // max(records, 1))
    run_bytes = min(max(content_bytes // 1024, 256 << 10), 512 << 10)
    for_large_records = min(8, (4 << 20) // record_bytes)
    return max(1, min(max(run_bytes // record_bytes, for_large_records), records // 32))


def run_of(table: Table, samples: int) -> int:
    """The run for so many samples of a table."""
    reader = reader_of(table)
    record_bytes = reader.summary().content_bytes // max(len(reader), 1)
    return max(run_length(samples, samples * record_bytes), reader.least_run)


@dataclass(frozen=True)
class Deal:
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
    leftover_spread: float  # How many samples that window had for each of them.

    def window(self, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The start and stop of the windows that hold `offsets`."""
        # Leftovers are scattered and dear to read, so they get a window of their own, which all ranks share.
        first = min(self.size, -(-self.leftovers // self.lanes) * self.lanes)
        full = self.lanes * self.run * _RUNS_PER_LANE
        # A rest of less than a run for each lane would mix badly, so it joins the window before.
        last = max(-1 if first else 0, (self.size - first - self.lanes * self.run) // full)
        number = np.clip((offsets - first) // full, -1, last)
        start = np.where(number < 0, 0, first + number * full)
        return start, np.where(number == last, self.size, first + (number + 1) * full)

    def window_at(self, offset: int) -> range:
        start, stop = self.window(np.array(offset))
        return range(int(start), int(stop))

    def stretch(self, start: Any, stop: Any, lane: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the stretch of `lane` begins in the window from `start` to `stop`, and its length."""
        length, longer = np.divmod(stop - start, self.lanes)
        return start + lane * length + np.minimum(lane, longer), length + (lane < longer)

    def dealt(self, offsets: np.ndarray) -> np.ndarray:
        """Which entries of the list are handed out at `offsets`."""
        start, stop = self.window(offsets)
        step, lane = np.divmod(offsets - start, self.lanes)
        first, length = self.stretch(start, stop, lane)
        return first + permuted(step, length, self.key, first)

    def unfinished(self, taken: int) -> int:
        """How many samples remain of the window that is open after `taken` samples."""
        window = self.window_at(taken)
        return window.stop - taken if window.start < taken else 0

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


@lru_cache(16)
def _deals(size: int, run: int, seed: int, epoch: Epoch) -> list[Deal]:
    """One for each segment. Each deals out what those before it have left."""
    deals, leftovers, spread = [], 0, 1.0
    for number, (global_batch, steps) in enumerate(epoch.segments):
        deal = Deal(size, global_batch, run, key_of(seed, epoch.number, "lanes", number), leftovers, spread)
        deals.append(deal)
        taken = global_batch * steps
        size, leftovers = size - taken, deal.unfinished(taken)
        spread = len(deal.window_at(taken)) / max(leftovers, 1)
    return deals


@dataclass(frozen=True, eq=False)
class QuasiRandom(Order):
    size: int
    seed: int
    run: int
    by_id: np.ndarray | None = None  # With `indices`: their places sorted by id, so that runs are neighbours.
    reads_runs = True

    def pick(self, epoch: Epoch, positions: np.ndarray) -> Picks:
        # From the last segment back, entries of each list are translated into those of the one before.
        entries, stop = np.zeros_like(positions), self.size
        for deal in reversed(_deals(self.size, self.run, self.seed, epoch)):
            start = self.size - deal.size
            later, ours = positions >= stop, (positions >= start) & (positions < stop)
            if later.any():
                entries[later] = deal.remaining(stop - start, entries[later])
            entries[ours] = deal.dealt(positions[ours] - start)
            stop = start
        places = self._in_shuffled_runs(epoch, entries)
        places = places if self.by_id is None else self.by_id[places]
        return Picks(places, places)

    def partners(self, epoch: Epoch, positions: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        """Other samples of the same lane and window, which the rank reads anyway."""
        deal = _deals(self.size, self.run, self.seed, epoch)[-1]
        first = self.size - deal.size
        offsets = np.maximum(positions[:, None] - first, 0)  # Padding may come from an earlier segment.
        start, stop = deal.window(offsets)
        step, lane = np.divmod(offsets - start, deal.lanes)
        _, length = deal.stretch(start, stop, lane)
        other_step = (step + 1 + (uniform * (length - 1)).astype(np.int64)) % length
        near = first + start + other_step * deal.lanes + lane
        chosen = np.where(length >= _LEAST_PARTNERS, near, (uniform * self.size).astype(np.int64))
        return self.pick(epoch, chosen.ravel()).places.reshape(uniform.shape)

    def identity(self) -> dict[str, Any]:
        return {"order": "quasi_random", "seed": self.seed}

    def windows(self, epoch: Epoch, share: Share) -> Iterator[Window]:
        deal = _deals(self.size, self.run, self.seed, epoch)[-1]
        steps_before = epoch.segments[-1].steps
        step = 0
        while step < share.steps:
            offset = (steps_before + step) * deal.lanes
            window = deal.window_at(offset)
            steps = range(step, min(-(-window.stop // deal.lanes) - steps_before, share.steps))
            # After a resume, what remains is spread over the runs of a whole window.
            spread = len(window) / (window.stop - offset)
            if window.start < deal.leftovers:
                spread *= deal.leftover_spread
            ranges = partial(self._ranges, epoch, share, deal, window) if spread == 1 else None
            holds_partners = spread == 1 and len(window) // deal.lanes >= _LEAST_PARTNERS
            yield Window(steps, self.run, spread, ranges, holds_partners)
            step = steps.stop

    def _in_shuffled_runs(self, epoch: Epoch, entries: np.ndarray) -> np.ndarray:
        key = key_of(self.seed, epoch.number, "order")
        runs, within = np.divmod(entries, self.run)
        whole = runs < self.size // self.run
        runs[whole] = permuted(runs[whole], self.size // self.run, key)
        # The shift moves the borders between runs, and the short last run, from epoch to epoch.
        return (runs * self.run + within + key % self.size) % self.size

    def _ranges(self, epoch: Epoch, share: Share, deal: Deal, window: range) -> np.ndarray:
        """The places that a rank takes from a whole window, found run by run."""
        lanes = np.array([share.rank, share.rank + 1]) * share.batch_size
        first, stop = deal.stretch(window.start, window.stop, lanes)[0] + self.size - deal.size
        borders = np.arange(first // self.run + 1, -(-stop // self.run)) * self.run
        cuts = np.unique([first, *borders, stop])
        starts = self._in_shuffled_runs(epoch, cuts[:-1])
        ranges = np.stack([starts, starts + np.diff(cuts)])
        wrapped = np.maximum(ranges[:, ranges[1] > self.size] - self.size, 0)  # A run may pass the end.
        ranges = np.concatenate([np.minimum(ranges, self.size), wrapped], axis=1)
        if self.by_id is not None:
            ranges = ranges_of(self.by_id[ids_of(ranges)])
        if window.stop == deal.size and share.steps > share.full_steps:  # That step is dealt out anew.
            positions, _ = share.positions(range(share.full_steps, share.steps))
            ranges = np.concatenate([ranges, ranges_of(self.pick(epoch, positions).places)], axis=1)
        return ranges
