"""Keeping the workers ahead of the training loop, and the reader ahead of the workers."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from tensoryard.format import Blocks
from tensoryard.loader._plan import EpochPlan, Prepared
from tensoryard.loader._read_ahead import Read
from tensoryard.runtime import Task, Threads


class _OpenRead(NamedTuple):
    steps: range
    blocks: Task[Blocks | None]
    chunks: Iterator[range]  # Those that no worker has yet.


class Prefetcher:
    """Makes an epoch's batches in order, from one read while the next is fetched.

    With no workers, all happens on the caller's thread.
    """

    def __init__(self, plan: EpochPlan, reads: Iterator[Read], workers: int) -> None:
        self._plan, self._reads, self._ahead = plan, reads, workers + 1 if workers else 0
        self._reader, self._workers = Threads(min(workers, 1)), Threads(workers)
        self._open: deque[_OpenRead] = deque()
        self._pending: deque[Task[list[Prepared]]] = deque()
        self._steps_made, self._process = 0, os.getpid()
        self._submit(self._ahead)

    def take(self) -> list[Prepared]:
        """The next chunk of batches. The caller knows that there is one."""
        if self._ahead and os.getpid() != self._process:
            raise RuntimeError("a loader's iterator cannot cross a fork; make a new one in the child")
        self._submit(1)
        batches = self._pending.popleft().result()
        self._steps_made += len(batches)
        self._submit(self._ahead)
        return batches

    def close(self) -> None:
        self._reader.close()  # First, since the workers may be waiting for it.
        self._workers.close()
        self._open.clear()
        self._pending.clear()

    def _submit(self, chunks: int) -> None:
        """Have this many chunks under way, as far as two reads allow."""
        while self._open and self._open[0].steps.stop <= self._steps_made:
            self._open.popleft()
        while len(self._open) < 2 and (read := next(self._reads, None)):
            self._open.append(
                _OpenRead(read.steps, self._reader.submit(read.fetch), self._plan.chunks(read.steps))
            )
        for _, blocks, unassigned in self._open:
            while len(self._pending) < chunks and (steps := next(unassigned, None)):
                self._pending.append(self._workers.submit(partial(_make, self._plan, steps, blocks)))


def _make(plan: EpochPlan, steps: range, blocks: Task[Blocks | None]) -> list[Prepared]:
    try:
        return plan.make(steps, blocks.result())
    finally:
        del blocks  # Its error would hold this frame, and only the collector could free the two.
