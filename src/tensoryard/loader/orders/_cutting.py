"""Cutting one pool of samples into steps: one key for each step, and each rank's batch within its limits.

Saved states depend on every detail here.
"""

from __future__ import annotations

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np


class Limits(NamedTuple):
    """What a step may hold. 0 is no limit."""

    world_size: int
    batch_size: int
    budget: float


class Row(NamedTuple):
    """Batches of `size` samples, but for a short last one, among which the samples may be shuffled."""

    samples: int
    size: int


class Steps(NamedTuple):
    """A pool's batches. That of a step and rank has `sizes[step, rank]` members from `starts[step, rank]`."""

    members: np.ndarray  # Offsets in the pool.
    starts: np.ndarray
    sizes: np.ndarray  # 0 stands for one sample of padding, at `starts`.


class _Piece(NamedTuple):
    """The samples of one key that one rank takes, or that all ranks share."""

    members: np.ndarray
    rows: list[Row]

    @property
    def batches(self) -> int:
        return sum(-(-row.samples // row.size) for row in self.rows)


class Cutter:
    """With `is_local`, a rank takes a key's samples from one stretch of the pool, which it reads alone."""

    def __init__(self, limits: Limits, is_local: bool, drop_last: bool) -> None:
        self._limits, self._is_local, self._drop_last = limits, is_local, drop_last

    def count(self, size: int, keys: np.ndarray | None, values: np.ndarray | None) -> tuple[int, int, bool]:
        """The steps and samples that `cut` will give, and whether it has to pad."""
        steps = samples = 0
        pads = False
        for members in self._by_key(size, keys, None):
            own_steps, _ = self._pieces(members, values)
            steps, samples = steps + own_steps, samples + len(members)
            pads |= len(members) < own_steps * self._limits.world_size
        return steps, samples, pads

    def cut(
        self, size: int, keys: np.ndarray | None, values: np.ndarray | None, chance: np.ndarray | None
    ) -> Steps:
        """`chance` has two rows of a random number for each sample. Without it, ties keep their order."""
        ranks, members, sizes, starts, used = self._limits.world_size, [], [], [], 0
        for of_key in self._by_key(size, keys, chance):
            steps, pieces = self._pieces(of_key, values)
            key_sizes, key_starts = [], []
            for piece in pieces:
                own = _split(_sizes(piece.rows), steps, ranks // len(pieces))
                key_sizes.append(own.reshape(steps, -1))
                key_starts.append((used + np.where(own, np.cumsum(own) - own, 0)).reshape(steps, -1))
                members.append(self._ordered(piece, values, chance))
                used += len(piece.members)
            sizes.append(np.hstack(key_sizes))
            starts.append(np.hstack(key_starts))
        return Steps(np.concatenate(members), np.concatenate(starts), np.concatenate(sizes))

    def _by_key(self, size: int, keys: np.ndarray | None, chance: np.ndarray | None) -> Iterator[np.ndarray]:
        if keys is None:
            groups = [np.arange(size)]
        else:
            by_key = np.argsort(keys, kind="stable")
            groups = np.split(by_key, np.flatnonzero(np.diff(keys[by_key])) + 1)
        for members in groups:
            if self._drop_last:
                kept = len(members) - len(members) % (self._limits.batch_size * self._limits.world_size)
                by_chance = members if chance is None else members[np.argsort(chance[1, members])]
                members = np.sort(by_chance[:kept])
            if len(members):
                yield members

    def _pieces(self, members: np.ndarray, values: np.ndarray | None) -> tuple[int, list[_Piece]]:
        """One key's steps, and a piece for each rank, or else one for all."""
        ranks, budget = self._limits.world_size, self._limits.budget
        if self._is_local and 1 < ranks <= len(members):
            parts = np.array_split(members, ranks)
            if budget and values is not None:  # Equal sums need about equal numbers of batches.
                sums = np.cumsum(_of(values, members), dtype=np.float64)
                parts = np.split(members, np.searchsorted(sums, sums[-1] * np.arange(1, ranks) / ranks))
            pieces = [self._piece(part, values) for part in parts]
            steps = max(piece.batches for piece in pieces)
            if all(len(part) >= steps for part in parts):
                return steps, pieces
        piece = self._piece(members, values)
        return -(-piece.batches // ranks), [piece]

    def _piece(self, members: np.ndarray, values: np.ndarray | None) -> _Piece:
        """From the longest sample down, each batch takes as many as fit."""
        _, batch_size, budget = self._limits
        if values is None or not budget:
            return _Piece(members, [Row(len(members), batch_size)] if len(members) else [])
        lengths, below = _histogram(_of(values, members))
        rows, left = [], len(members)
        while left:
            longest = lengths[bisect_left(below, left) - 1]
            fitting = int(min(budget // longest, len(members))) if longest else len(members)
            size = min(fitting, batch_size or fitting)
            # Up to the first sample beside which one more would fit.
            alike = left - below[bisect_right(lengths, budget / (fitting + 1))]
            samples = min(-(-max(alike, 1) // size) * size, left)
            rows.append(Row(samples, size))
            left -= samples
        return _Piece(members, rows)

    def _ordered(self, piece: _Piece, values: np.ndarray | None, chance: np.ndarray | None) -> np.ndarray:
        members = piece.members
        if chance is not None:
            members = members[_by_chance(chance[0, members])]
        if values is None:
            return members
        # Narrow integers stay narrow, which NumPy sorts by radix.
        descending = ~values[members] if values.dtype.kind == "u" else -values[members]
        shuffled_rank = np.argsort(descending, kind="stable")
        if chance is not None and self._limits.budget:  # Or the same samples would meet in every epoch.
            ends = np.cumsum([row.samples for row in piece.rows])
            shuffled_rank = np.concatenate([np.sort(row) for row in np.split(shuffled_rank, ends[:-1])])
        return members[shuffled_rank]


def _by_chance(numbers: np.ndarray) -> np.ndarray:
    """A stable argsort. The unstable one is several times as fast, and the same unless two are equal."""
    order = np.argsort(numbers)
    return order if np.diff(numbers[order]).all() else np.argsort(numbers, kind="stable")


def _of(values: np.ndarray, members: np.ndarray) -> np.ndarray:
    """The values of ascending `members`, without a copy if those are neighbours."""
    if len(members) and members[-1] - members[0] == len(members) - 1:
        return values[members[0] : members[-1] + 1]
    return values[members]


def _histogram(values: np.ndarray) -> tuple[list[float], list[int]]:
    """The distinct values, ascending, and how many values lie below each; then their number."""
    if values.itemsize > 2:
        distinct, counts = np.unique(values, return_counts=True)
    else:
        counts = np.bincount(values)
        distinct, counts = np.flatnonzero(counts), counts[counts > 0]
    return distinct.tolist(), [0, *np.cumsum(counts).tolist()]


def _sizes(rows: list[Row]) -> list[int]:
    sizes = []
    for row in rows:
        full, rest = divmod(row.samples, row.size)
        sizes += [row.size] * full
        if rest:
            sizes.append(rest)
    return sizes


def _split(sizes: list[int], steps: int, each: int) -> np.ndarray:
    """Split the last batches until there are `each` for each of `steps`. If samples run out, some are 0."""
    extra = steps * each - len(sizes)
    if not extra:
        return np.array(sizes)
    count = min(len(sizes) % each or extra, len(sizes))
    samples = sum(sizes[-count:])
    while samples < count + extra and count < len(sizes):
        count += 1
        samples += sizes[-count]
    pieces = [1] * count
    largest = [(-float(size), number) for number, size in enumerate(sizes[-count:])]
    heapq.heapify(largest)
    for _ in range(min(extra, samples - count)):
        _, number = heapq.heappop(largest)
        pieces[number] += 1
        heapq.heappush(largest, (-sizes[number - count] / pieces[number], number))
    tail = [(size + at) // parts for size, parts in zip(sizes[-count:], pieces) for at in range(parts)]
    return np.array(sizes[:-count] + tail + [0] * (count + extra - len(tail)))
