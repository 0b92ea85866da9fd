"""Checked blocks that were copied into memory: those read ahead for some batches, and a small cache."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensoryard.format._spans import address_of
from tensoryard.runtime import PAGE, aligned


class Extents(NamedTuple):
    """Sorted stretches of one PartSet, in memory. Starts and stops count bytes through all of its parts."""

    starts: np.ndarray
    stops: np.ndarray
    addresses: np.ndarray
    owner: Any  # Keeps the memory alive.

    def find(self, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Each span's address, or 0 where no extent holds all of it."""
        at = np.searchsorted(self.starts, starts, side="right") - 1
        held = (at >= 0) & (starts + sizes <= self.stops[at])
        return np.where(held, self.addresses[at] + starts - self.starts[at], 0)

    def merged(self, other: Extents | None) -> Extents:
        if other is None:
            return self
        starts = np.concatenate([self.starts, other.starts])
        stops = np.concatenate([self.stops, other.stops])
        addresses = np.concatenate([self.addresses, other.addresses])
        kept = np.argsort(starts, kind="stable")
        # An extent that lies inside an earlier one would hide that one's end from `find`.
        kept = kept[stops[kept] == np.maximum.accumulate(stops[kept])]
        return Extents(starts[kept], stops[kept], addresses[kept], (self.owner, other.owner))


class Blocks:
    """What `PartSet.hold` has read ahead, to be passed to `PartSet.locate`. Several threads may fill it.

    It takes up to `limit` bytes, in one buffer from `take`. `uncached` is for tables larger than memory:
    files are then read past the page cache, and not mapped.
    """

    def __init__(self, limit: int, take: Callable[[int], np.ndarray], uncached: bool) -> None:
        self.uncached = uncached
        self.extents: dict[object, Extents] = {}  # By PartSet.
        self._limit, self._take, self._lock = limit, take, threading.Lock()
        self._reserved = 0
        self._free: np.ndarray | None = None

    def add(self, key: object, extents: Extents) -> None:
        with self._lock:
            self.extents[key] = extents.merged(self.extents.get(key))

    def reserve(self, sizes: np.ndarray) -> int:
        """Take room for as many of `sizes` as fit, and tell how many do."""
        with self._lock:
            count = int(np.searchsorted(np.cumsum(sizes), self._limit - self._reserved, side="right"))
            self._reserved += int(sizes[:count].sum())
        return count

    def allocate(self, size: int) -> np.ndarray:
        """Bytes that start on a page. The gaps that align reads are not reserved, and may overflow."""
        with self._lock:
            free = self._take(self._limit) if self._free is None else self._free
            free = free[-address_of(free) % PAGE :]
            self._free = free[size:]
        return free[:size] if size <= len(free) else aligned(size)


class BlockCache:
    """Blocks that are wanted again and again. It starts afresh when it is full.

    It takes no lock, so that a fork cannot catch one held; a race only loses an entry.
    """

    def __init__(self, limit: int) -> None:
        self.extents: dict[object, Extents] = {}  # By PartSet.
        self._limit, self._size = limit, 0

    def add(self, key: object, extents: Extents) -> None:
        size = int((extents.stops - extents.starts + PAGE).sum())
        if size > self._limit // 4:
            return
        if self._size + size > self._limit:
            self.extents, self._size = {}, 0
        self.extents[key] = extents.merged(self.extents.get(key))
        self._size += size
