"""One transfer as its stream's thread carries it out: directly where it can, or else through staging."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import cycle, pairwise

import torch

from tensoryard.runtime import BufferPool
from tensoryard.transfer._checks import dense
from tensoryard.transfer._queues import CpuQueue, Event
from tensoryard.transfer._selection import Action, Selection, move_rows

SLOTS = 3  # One for the kernels, one on the bus, and one that waits for whichever is slower.
PIECES = 16  # Nothing overlaps the first piece, so it should be a small part of the whole.
MIN_PIECE_BYTES, MAX_PIECE_BYTES = 4 << 20, 32 << 20
MIN_DIRECT_BYTES = 128 << 10  # Queueing a copy takes about as long as staging this much.

_buffer_locks: dict[tuple[int, int], threading.Lock] = {}


@dataclass
class Copy:
    queue: CpuQueue
    pool: BufferPool
    table: torch.Tensor
    local: torch.Tensor  # The tensor on the device's side, cut to the selection's length.
    selection: Selection
    action: Action
    staging: torch.Tensor | None  # The caller's buffer, or else the stream's once it is needed.
    threads: int
    in_memory: bool  # The table is known not to be a mapped file.
    ready: Event  # The caller's stream at the time of the call.

    def guard(self) -> AbstractContextManager[object]:
        """Keeps other streams out of the caller's buffer. Buffers share a fixed number of locks."""
        if self.staging is None:
            return nullcontext()
        key = os.getpid(), self.staging.untyped_storage().data_ptr() % 251
        return _buffer_locks.setdefault(key, threading.Lock())

    def issue(self) -> None:
        """Do the host's part and queue the rest on the queue. This object must live until that has ended."""
        if self.local.numel() == 0:
            return
        for tensor in self.table, self.local:
            dense("a tensor in transfer", tensor)  # Its storage may have been freed since the call.
        if self.local.is_cpu:
            self.ready.synchronize()
        if self.staging is None and self.queue.kernels_reach(self.local):
            return self._move(0, self.local)
        first = self._copy_ranges_directly()
        if first < len(self.local):
            self.ready.synchronize()  # The queue waits by itself, but the kernels are not on it.
            (self._read_staged if self.action is Action.READ else self._write_staged)(first)

    def _move(self, first: int, packed: torch.Tensor) -> None:
        move_rows(self.table, self.selection, first, packed, self.threads, self.action, self.in_memory)

    def _copy_ranges_directly(self) -> int:
        """Return how many rows that were: all those of the ranges, or none."""
        range_rows = self.selection.range_rows
        if range_rows == 0 or self.action is Action.ADD or not self.queue.copies_reach(self.table):
            return 0
        offsets, bounds = self.selection.runs
        if (len(offsets) - 1) * MIN_DIRECT_BYTES > self.local[:range_rows].nbytes:
            return 0
        for offset, (first, stop) in zip(offsets.tolist(), pairwise(bounds.tolist())):
            in_table, in_local = self.table[offset : offset + stop - first], self.local[first:stop]
            if self.action is Action.READ:
                self.queue.copy(in_local, in_table)
            else:
                self.queue.copy(in_table, in_local)
        return range_rows

    def _pieces(self, first: int) -> tuple[int, Iterator[tuple[int, torch.Tensor]]]:
        """Cut the rows from `first` on into pieces, which take turns in the slots of the staging.

        Returns the number of slots, and each piece's position and slot.
        """
        rest = self.local[first:]
        piece_bytes = min(max(rest.nbytes // PIECES, MIN_PIECE_BYTES), MAX_PIECE_BYTES)
        step = max(1, piece_bytes // rest[0].nbytes)
        if self.staging is None:
            self.staging = self.pool.take_tensor(rest[: SLOTS * step].shape, rest.dtype)
        if len(self.staging) < len(rest):
            step = max(1, min(step, len(self.staging) // SLOTS))
        slots = [self.staging[at : at + step] for at in range(0, min(len(self.staging), SLOTS * step), step)]
        starts = range(first, len(self.local), step)
        return len(slots), (
            (start, slot[: len(self.local) - start]) for start, slot in zip(starts, cycle(slots))
        )

    def _read_staged(self, first: int) -> None:
        slots, pieces = self._pieces(first)
        leaving: deque[Event] = deque()
        for start, slot in pieces:
            if len(leaving) == slots:
                leaving.popleft().synchronize()
            self._move(start, slot)
            self.queue.copy(self.local[start : start + len(slot)], slot)
            leaving.append(self.queue.record())

    def _write_staged(self, first: int) -> None:
        slots, pieces = self._pieces(first)
        arriving: deque[tuple[Event, int, torch.Tensor]] = deque()

        def scatter_oldest() -> None:
            arrived, start, slot = arriving.popleft()
            arrived.synchronize()
            self._move(start, slot)

        for start, slot in pieces:
            if len(arriving) == slots:
                scatter_oldest()
            self.queue.copy(slot, self.local[start : start + len(slot)])
            arriving.append((self.queue.record(), start, slot))
        while arriving:
            scatter_oldest()
