"""Cutting a rank's epoch into reads: steps whose records are fetched together, ahead of their batches."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from tensoryard.format import BLOCK_BYTES, Blocks
from tensoryard.loader._plan import EpochPlan
from tensoryard.loader.orders import Window, run_length
from tensoryard.runtime import BufferPool, for_each, stop_check
from tensoryard.table import ids_of, ranges_of

_LEAST_BYTES = 32 << 20  # A smaller read would not keep enough requests under way.
# Runs that are fetched in one go, which a stop has to wait for. On S3 each go costs three round trips.
_LOCAL_RUNS, _REMOTE_RUNS = 32, 128
_GOES_AT_ONCE = 3  # Some wait for storage while another checks its bytes.
_BYTES_FOR_AN_ID = 64  # In the arrays that find a scattered record.
_IDS_AT_ONCE = 1 << 16


class Read(NamedTuple):
    steps: range
    fetch: Callable[[], Blocks] | None
    group_bytes: int  # How many bytes of its records may be found at once.
    warm: bool = False  # Whether all records are mapped and checked already.


class ReadAhead:
    """Plans an epoch's reads, so that two fit in `budget` bytes. `memory` is what the process may use."""

    def __init__(self, plan: EpochPlan, budget: int, memory: int, threads: int) -> None:
        self._plan, self._room = plan, budget // 2
        strips = plan.reader.strips(plan.pipeline.fields)
        varying = sum(strip.cell_bytes is None for strip in strips)
        self._record_bytes = sum(strip.cell_bytes or 0 for strip in strips)
        if varying:
            fixed = sum(strip.cell_bytes or 0 for strip in plan.reader.records.strips)
            # With seek indexes and offsets.
            self._record_bytes += int(max(plan.record_bytes - fixed, 0) * 1.05) + 8 * varying
        else:  # The cells of a computed view, such as sequences, are larger than what it stores.
            self._record_bytes = min(self._record_bytes, max(plan.record_bytes, 1))
        self._spare_bytes = (len(strips) + varying) * BLOCK_BYTES  # For each run, as blocks are read whole.
        # Workers can only take steps of the two open reads, and one of those may be nearly used up.
        for_all_threads = threads * plan.worker_samples * self._record_bytes
        self._least = min(max(_LEAST_BYTES, for_all_threads), self._room)

        part_sets = [source.parts for source in plan.reader.sources()]
        stored = sum(parts.size for parts in part_sets if not parts.in_ram)
        self._remote = any(parts.remote for parts in part_sets)
        self._beyond_memory = min(plan.order.size * self._record_bytes, stored) > memory
        # In other orders, and in later epochs, the page cache serves a table that fits in it well enough.
        warm = self._warm = all(parts.all_checked for parts in part_sets)
        cold = plan.order.reads_runs and not warm
        self._wanted = bool(budget and stored and strips) and (self._remote or self._beyond_memory or cold)
        reads_files = any(source.reads_files for source in plan.reader.sources())
        on_demand = not self._wanted and (self._remote or self._beyond_memory or reads_files)
        self._group_bytes = 0 if on_demand else plan.group_bytes(warm)
        self._buffer_bytes = min(self._room, 2 * stored + _LEAST_BYTES)
        self._buffers = BufferPool()  # Fresh pages would cost more than reading into them does.

    def reads(self) -> Iterator[Read]:
        """Windows, joined until they are worth a read."""
        if not self._wanted:
            yield Read(range(self._plan.share.steps), None, self._group_bytes, self._warm)
            return
        joined, size = list[Window](), 0.0
        for window in self._windows():
            if joined and (size >= self._least or size + self._size(window) > self._room):
                yield self._read_of(joined)
                joined, size = [], 0
            joined.append(window)
            size += self._size(window)
        if joined:
            yield self._read_of(joined)

    def _windows(self) -> Iterator[Window]:
        """The order's windows, cut where they must or may be."""
        warned = False
        for window in self._plan.order.windows(self._plan.epoch, self._plan.share):
            if window.ranges is None:  # Each piece of a spread window fetches many of the same blocks.
                yield from self._pieces(window, self._room if window.spread > 1 else self._least)
            elif self._size(window) <= self._room:
                yield window
            else:
                if not warned and (self._remote or self._beyond_memory):
                    # The last window may be a quarter longer.
                    enough = int(2 * 1.25 * self._size(window)) + 2
                    warnings.warn(
                        f"at this batch size, reading whole runs takes read_ahead={enough:_}, and the loader "
                        "has less; it goes on in smaller reads, which are slower and may fetch each byte "
                        "several times",
                        stacklevel=1,
                    )
                    warned = True
                yield from self._pieces(Window(window.steps), self._room)

    def _pieces(self, window: Window, most_bytes: int) -> Iterator[Window]:
        count = max(1, int(most_bytes * len(window.steps) / max(self._size(window), 1)))
        for start in range(0, len(window.steps), count):
            yield window._replace(steps=window.steps[start : start + count])

    def _size(self, window: Window) -> float:
        """About how many bytes a window needs."""
        in_runs = (self._record_bytes + self._spare_bytes / window.run) * window.spread
        sample_bytes = min(in_runs, self._record_bytes + self._spare_bytes)
        if window.ranges is None:
            sample_bytes += _BYTES_FOR_AN_ID
        if not window.holds_partners:
            scattered_bytes = self._record_bytes + self._spare_bytes + _BYTES_FOR_AN_ID
            sample_bytes += self._plan.pipeline.partners * scattered_bytes
        return len(window.steps) * self._plan.share.mean_batch_size * sample_bytes

    def _read_of(self, windows: list[Window]) -> Read:
        steps = range(windows[0].steps.start, windows[-1].steps.stop)
        return Read(steps, partial(self._fetch, windows), self._group_bytes)

    def _fetch(self, windows: Iterable[Window]) -> Blocks:
        plan, check = self._plan, stop_check()
        blocks = Blocks(self._buffer_bytes, self._buffers.take, uncached=self._beyond_memory)

        def fetch(ranges: np.ndarray) -> None:
            check()
            plan.reader.hold(plan.pipeline.fields, ranges, blocks)

        ranges = np.concatenate([self._ranges(window) for window in windows], axis=1)
        ranges = ranges[:, np.argsort(ranges[0])]
        run = max(run_length(plan.order.size, plan.order.size * plan.record_bytes), plan.reader.least_run)
        runs_so_far = np.cumsum(np.diff(ranges[0] // run, prepend=0) != 0)
        go = runs_so_far // (_REMOTE_RUNS if self._remote else _LOCAL_RUNS)
        for_each(fetch, np.split(ranges, np.flatnonzero(np.diff(go)) + 1, axis=1), _GOES_AT_ONCE)
        return blocks

    def _ranges(self, window: Window) -> np.ndarray:
        """The ranges of the ids of a window's records."""
        plan = self._plan
        if window.ranges is not None and not plan.pipeline.partners:
            return (
                window.ranges() if plan.indices is None else ranges_of(plan.indices[ids_of(window.ranges())])
            )
        count = max(1, _IDS_AT_ONCE // plan.share.mean_batch_size)
        pieces = (window.steps[start : start + count] for start in range(0, len(window.steps), count))
        return ranges_of(np.concatenate([plan.samples(piece).records.ravel() for piece in pieces]))
