"""Keeping the workers ahead of the training loop, and the reader ahead of the workers."""

from __future__ import annotations

import os
import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from tensoryard.format import Blocks
from tensoryard.loader._batch import Batch
from tensoryard.loader._device import Staged
from tensoryard.loader._plan import EpochPlan, Group
from tensoryard.loader._processes import Processes
from tensoryard.loader._read_ahead import Read
from tensoryard.loader._stats import Stats
from tensoryard.runtime import Task, Threads

# Makes batches of some rows of a group, whose records are in memory.
_Maker = Callable[[slice], list[Batch]]
_Chunk = Task[list[Staged]]
_CHUNKS_IN_THE_LOOP = 2  # The one that it is handed, and the one before, which its variable still holds.


class _OpenRead(NamedTuple):
    steps: range
    chunks: Iterator[_Chunk]  # Taking one from here gives it to the workers.


class Prefetcher:
    """Makes an epoch's batches in order, from one read while the next is fetched.

    With no `threads`, all happens on the caller's thread. With `processes`, each thread feeds a channel.
    """

    def __init__(
        self, plan: EpochPlan, reads: Iterator[Read], threads: int, processes: Processes | None, stats: Stats
    ) -> None:
        self._plan, self._reads, self._processes, self._stats = plan, reads, processes, stats
        self._ahead = threads + 1 if threads else 0
        self._reader, self._workers = Threads(min(threads, 1)), Threads(threads)
        self._open: deque[_OpenRead] = deque()
        self._pending: deque[_Chunk] = deque()
        self._steps_made, self._process = 0, os.getpid()
        self._begun = 0  # Chunks since the last one was taken.
        self._seeds_here = not threads and plan.pipeline.runs_python and plan.pipeline.seed_globals

    def start(self) -> None:
        if self._processes is not None:
            self._processes.acquire()
        self._submit(self._ahead)

    def take(self) -> list[Staged]:
        """The next chunk of batches. The caller knows that there is one."""
        if self._ahead and os.getpid() != self._process:
            raise RuntimeError("a loader's iterator cannot cross a fork; make a new one in the child")
        if not self._pending:
            with _generators_kept() if self._seeds_here else nullcontext():
                self._submit(1)
        batches = self._pending.popleft().result()
        self._steps_made += len(batches)
        self._plan.buffers.count_jobs(self._begun, self._ahead + _CHUNKS_IN_THE_LOOP)
        self._begun = 0
        if self._steps_made == self._plan.share.steps:
            self.close()
            self._plan.buffers.pool.free_spare()  # Such as the buffers of batches that were once all kept.
        else:
            self._submit(self._ahead)
        return batches

    def can_take(self) -> bool:
        """Whether `take` would give batches at once."""
        try:
            return bool(self._pending and self._pending[0].done() and self._pending[0].result())
        except Exception:  # It is raised when that batch is due.
            return False

    def close(self) -> None:
        processes, self._processes = self._processes, None
        if processes is not None:
            processes.release(idle=self._steps_made == self._plan.share.steps)
        self._reader.close()  # Before the workers, which may be waiting for it.
        self._workers.close()
        self._open.clear()
        self._pending.clear()

    def _submit(self, count: int) -> None:
        """Have `count` chunks under way, as far as two reads allow."""
        while self._open and self._open[0].steps.stop <= self._steps_made:
            self._open.popleft()
        while len(self._open) < 2 and (read := next(self._reads, None)):
            blocks = None if read.fetch is None else self._reader.submit(read.fetch)
            self._open.append(_OpenRead(read.steps, self._chunks(read, blocks)))
        for _, chunks in self._open:
            while len(self._pending) < count and (chunk := next(chunks, None)):
                self._pending.append(chunk)
                self._begun += 1

    def _chunks(self, read: Read, blocks: Task[Blocks] | None) -> Iterator[_Chunk]:
        """Jobs begin in order, so a chunk never waits for a group that no worker has taken."""
        plan, size = self._plan, self._plan.share.batch_size

        def prepared(group: range) -> Callable[[], _Maker]:
            job = partial(_prepare, plan, blocks, self._processes, self._stats, group)
            # A group of one chunk is prepared by the worker that makes it, which saves a switch of threads.
            return job if next(plan.chunks(group)) == group else self._workers.submit(job).result

        groups = ((group, prepared(group)) for group in plan.groups(read.steps, read.group_bytes, read.warm))
        upcoming, lead = deque(islice(groups, 1)), plan.groups_ahead(read.group_bytes)
        while upcoming:
            group, maker = upcoming.popleft()
            for chunk in plan.chunks(group):
                rows = slice((chunk.start - group.start) * size, (chunk.stop - group.start) * size)
                yield self._workers.submit(partial(_make, plan, [maker], rows))
                upcoming += islice(groups, lead - len(upcoming))  # Early, to be ready when their turn comes.


def _prepare(
    plan: EpochPlan, reading: Task[Blocks] | None, processes: Processes | None, stats: Stats, steps: range
) -> _Maker:
    """Find the records of some steps, check them, and make their draws."""
    began, size, pipeline = time.perf_counter(), plan.share.batch_size, plan.pipeline
    try:
        blocks = None if reading is None else reading.result()
    finally:
        del reading  # Its error would hold this frame, and only the collector could free the two.
    samples = plan.samples(steps)
    sources = plan.reader.lazy_columns(pipeline.fields, samples.records.ravel(), blocks)
    reading_seconds = time.perf_counter() - began
    stats.read_seconds += reading_seconds
    seconds = stats.step_seconds
    if processes is not None:
        return partial(processes.make_batches, sources, samples, output=plan.output, seconds=seconds)
    planned = pipeline.plan(sources, samples.ids, samples.draws, size, plan.output, seconds)
    return Group(planned, samples, seconds).make_batches


def _make(plan: EpochPlan, group: list[Callable[[], _Maker]], rows: slice) -> list[Staged]:
    make = group.pop()()  # Popped, since its error would hold this frame.
    return [Staged(batch, plan.device) for batch in make(rows)]


@contextmanager
def _generators_kept() -> Iterator[None]:
    """For steps that run on the caller's thread: seeding them must not seed the training."""
    of_python, of_numpy, of_torch = (
        random.getstate(),
        np.random.get_state(legacy=False),
        torch.get_rng_state(),
    )
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        torch.set_rng_state(of_torch)
