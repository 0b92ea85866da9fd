"""Ranges of ids: an int64 array of two rows, their starts and their stops."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensoryard.format import counted_from, sorted_set


def in_chunks(length: int, most: int = 1 << 20) -> Iterator[slice]:
    """All ids below `length`, few enough at a time for arrays of them to be small."""
    return (slice(start, min(start + most, length)) for start in range(0, length, most))


def ids_of(ranges: np.ndarray) -> np.ndarray:
    return counted_from(ranges[0], ranges[1] - ranges[0])


def ranges_of(ids: np.ndarray) -> np.ndarray:
    """The fewest ranges that hold exactly these ids, in order."""
    ids = sorted_set(ids)
    return np.stack([ids[np.diff(ids, prepend=-2) != 1], ids[np.diff(ids, append=-2) != 1] + 1])


def cut_at(borders: np.ndarray, ranges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cut ranges into the pieces that lie between `borders`: their numbers, and ranges counted in each."""
    first, last = np.searchsorted(borders, [ranges[0], ranges[1] - 1], side="right") - 1
    numbers = counted_from(first, last - first + 1)
    cut = np.clip(np.repeat(ranges, last - first + 1, axis=1), borders[numbers], borders[numbers + 1])
    filled = cut[0] < cut[1]
    return numbers[filled], (cut - borders[numbers])[:, filled]
