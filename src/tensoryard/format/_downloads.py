"""Checked blocks that were read into memory. They serve later reads for as long as anybody keeps them.

Nothing that outlives a call takes a lock, so a fork cannot catch one held.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensoryard.storage import PAGE, aligned


@dataclass(eq=False)
class Download:
    """Sorted stretches of blocks. Their starts and stops count bytes through all parts of a set."""

    starts: np.ndarray
    stops: np.ndarray
    shifts: np.ndarray  # From such a position to its address.
    buffer: np.ndarray

    def addresses(self, starts: np.ndarray) -> np.ndarray:
        return starts + self.shifts[np.searchsorted(self.starts, starts, side="right") - 1]


class _Index(NamedTuple):
    """The stretches of many downloads by their starts. Each stands for the one so far that goes furthest."""

    members: list[weakref.ref[Download]]
    starts: np.ndarray
    stops: np.ndarray
    shifts: np.ndarray
    owners: np.ndarray


def _index_of(downloads: list[Download]) -> _Index:
    stretches = [(d.starts, d.stops, d.shifts, np.full(len(d.starts), n)) for n, d in enumerate(downloads)]
    before_all = np.full((4, 1), -1)
    table = np.concatenate([before_all, *map(np.array, stretches)], axis=1)
    table = table[:, np.argsort(table[0], kind="stable")]
    leads = table[1] == np.maximum.accumulate(table[1])
    return _Index([weakref.ref(download) for download in downloads], *table[:, leads])


class Downloads:
    """Finds spans in the downloads that are still alive."""

    def __init__(self) -> None:
        self._members: dict[weakref.ref[Download], None] = {}
        self._index: _Index | None = None

    def __bool__(self) -> bool:
        return bool(self._members)

    def add(self, download: Download) -> None:
        self._members[weakref.ref(download, self._members.pop)] = None

    def find(self, starts: np.ndarray, stops: np.ndarray, owners: list[Any]) -> np.ndarray:
        """Each span's address, or 0. The downloads that hold them are added to `owners`."""
        members, index = list(self._members), self._index
        downloads = [download for member in members if (download := member()) is not None]
        if index is None or index.members != members or len(downloads) < len(members):
            index = self._index = _index_of(downloads)
        places = np.searchsorted(index.starts, starts, side="right") - 1
        found = stops <= index.stops[places]
        owners += [downloads[n] for n in np.flatnonzero(np.bincount(index.owners[places[found]])).tolist()]
        return np.where(found, starts + index.shifts[places], 0)


class Recent:
    """Keeps the newest things alive, up to `limit` bytes of them."""

    def __init__(self, limit: int) -> None:
        self.limit, self._total = limit, 0
        self._things: deque[tuple[int, Any]] = deque()

    def keep(self, thing: Any, size: int) -> None:
        self._things.append((self._total, thing))
        self._total += size
        with suppress(IndexError):
            while self._total - self._things[0][0] > self.limit:
                self._things.popleft()


class Arena:
    """Memory that one holding after another uses. Fresh pages would cost more than reading into them does."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._pages: np.ndarray | None = None
        self._lent: weakref.ref[np.ndarray] | None = None

    def take(self) -> np.ndarray:
        if self._pages is None or (self._lent is not None and self._lent() is not None):
            self._pages = aligned(self.size)
        view = np.frombuffer(
            self._pages.data, np.uint8
        )  # Through a memoryview, so that slices keep it alive.
        self._lent = weakref.ref(view)
        return view


class Holding:
    """Keeps what was read ahead alive, as much of it as `arena` has room for."""

    def __init__(self, arena: Arena, beyond_memory: bool) -> None:
        self.beyond_memory = beyond_memory  # Whether the page cache is too small to be of use.
        self.kept: list[Any] = []
        self._arena, self._room, self._lock = arena, arena.size, threading.Lock()
        self._free: np.ndarray | None = None

    def reserve(self, sizes: np.ndarray) -> int:
        """Take room for as many of `sizes` as fit, and tell how many do."""
        with self._lock:
            count = int(np.searchsorted(np.cumsum(sizes), self._room, side="right"))
            self._room -= int(sizes[:count].sum())
        return count

    def allocate(self, size: int) -> np.ndarray:
        with self._lock:
            free = self._arena.take() if self._free is None else self._free
            self._free = free[-(-size // PAGE) * PAGE :]
        return free[:size] if size <= len(free) else aligned(size)


Blocks = Holding
