"""Host memory: aligned, on huge pages, and recycled."""

from __future__ import annotations

import math
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from tensoryard._native import memory

ALIGNMENT = 64
PAGE = 4096  # What the offset, size and memory of a direct read are aligned to.
HUGE_PAGE = 2 << 20
SPARE_BYTES, _SPARE_BLOCKS = 256 << 20, 64  # What a pool may keep idle that nobody has claimed.
_MOST_HEADROOM = 32 << 20


def aligned(nbytes: int, alignment: int = PAGE) -> np.ndarray:
    """Uninitialised bytes from the heap."""
    block = np.empty(nbytes + alignment, np.uint8)
    return block[-block.ctypes.data % alignment :][:nbytes]


def zeroed_pages(nbytes: int, *, shared: bool = False) -> np.ndarray:
    """Fresh bytes that go back to the system with their last view. A fork does not copy `shared` ones."""
    alignment = HUGE_PAGE if nbytes >= HUGE_PAGE else mmap.PAGESIZE
    try:
        pages = mmap.mmap(-1, nbytes + alignment, flags=mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {nbytes:,} bytes of host memory: {error}") from None
    start = -np.frombuffer(pages, np.uint8).ctypes.data % alignment
    if nbytes >= HUGE_PAGE:
        with suppress(AttributeError, OSError):  # Only Linux has huge pages, and not every build of it.
            pages.madvise(mmap.MADV_HUGEPAGE, start, nbytes)
    return np.frombuffer(pages, np.uint8, nbytes, start)


def as_tensor(data: np.ndarray, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor over these bytes, which keeps them alive."""
    if len(data) == 0:  # torch cannot view no bytes as another dtype.
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(data).view(dtype).view(shape).detach()


def _ordinary_memory(nbytes: int) -> np.ndarray:
    if nbytes >= HUGE_PAGE:
        return zeroed_pages(nbytes)
    # A caller may keep a million small batches, but a process cannot have as many mappings.
    return aligned(nbytes, PAGE if nbytes >= 16 * PAGE else ALIGNMENT)


class _IdleBlocks(dict[int, np.ndarray]):
    """By address, oldest first. Unlike a plain dict, it can be weakly referenced."""


class BufferPool:
    """Recycles buffers, since a copy into fresh pages is several times slower than one into used pages.

    `allocate(nbytes)` makes a new block; transfer/ passes one that pins it. A block serves requests of half
    its size or more. In a `growing` pool it has headroom and serves all smaller ones, so that few are ever
    made. Idle blocks are freed, the oldest first, beyond a little spare room and what `keep_idle` asked for.
    The pool takes no lock (whoever pops a block owns it), so threads, the collector and fork cannot jam it.
    """

    def __init__(self, allocate: Callable[[int], np.ndarray] | None = None, *, growing: bool = False) -> None:
        self._allocate, self._growing = allocate or _ordinary_memory, growing
        self._idle, self._process = _IdleBlocks(), os.getpid()
        # The bytes and blocks that may lie idle, by owner. `Loan` in memory.cpp adds them up too.
        self._rooms: dict[object, tuple[int, int]] = {None: (SPARE_BYTES, _SPARE_BLOCKS)}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty, or it would lend the addresses of this pool's blocks."""
        return partial(BufferPool, growing=self._growing), (self._allocate,)

    def take(self, nbytes: int) -> np.ndarray:
        """Uninitialised, aligned bytes, which return to the pool when their last view is gone."""
        if nbytes == 0:
            return np.empty(0, np.uint8)
        if self._process != os.getpid():  # The blocks may be shared with the parent.
            self._idle, self._process = _IdleBlocks(), os.getpid()
        most = sys.maxsize if self._growing else 2 * nbytes
        address, block = memory.pop_smallest(self._idle, nbytes, most) or self._new_block(nbytes)
        return memory.lend(address, nbytes, block, self._idle, self._rooms)

    def take_tensor(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return as_tensor(self.take(math.prod(shape) * dtype.itemsize), shape, dtype)

    def keep_idle(self, owner: object, nbytes: int, blocks: int) -> None:
        """Let so much more lie idle while `owner` lives. This replaces its earlier numbers."""
        self._rooms[weakref.ref(owner, self._rooms.pop)] = nbytes, blocks  # A callback in C, as in `Worker`.

    def free_spare(self) -> None:
        """Free the idle blocks beyond what `keep_idle` asked for."""
        self._trim(self._idle_room() - SPARE_BYTES)

    def _idle_room(self) -> int:
        return sum(nbytes for nbytes, _ in self._rooms.copy().values())

    def _new_block(self, nbytes: int) -> tuple[int, np.ndarray]:
        self._trim(0 if self._growing else self._idle_room())
        block = self._allocate(nbytes + min(nbytes, _MOST_HEADROOM) if self._growing else nbytes)
        return block.ctypes.data, block

    def _trim(self, room: int) -> None:
        """Free idle blocks, but for the newest that fit in `room` bytes."""
        for address, block in reversed(self._idle.copy().items()):
            if len(block) <= room:
                room -= len(block)
            else:
                self._idle.pop(address, None)


class Claim:
    """Takes buffers from a pool for a stream of jobs. While it lives, the pool keeps what those need at once.

    That follows from what a job takes, and not from how much was ever in use: a caller may keep the results
    of a million jobs, and expects the memory back when it drops them.
    """

    def __init__(self, pool: BufferPool) -> None:
        self.pool = pool
        self._jobs = self._bytes = self._blocks = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Claim, (self.pool,)

    def take(self, nbytes: int) -> np.ndarray:
        self._bytes += nbytes
        self._blocks += 1
        return self.pool.take(nbytes)

    def count_jobs(self, begun: int, at_once: int) -> None:
        """Call it as jobs end. So many more have `begun`, and up to `at_once` hold buffers at a time."""
        self._jobs += begun
        share = 2 * min(1, at_once / self._jobs)  # Twice the mean, since jobs may differ in size.
        self.pool.keep_idle(self, int(share * self._bytes), int(share * self._blocks))
