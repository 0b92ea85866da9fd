"""Records one after the other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from tensoryard.fields import Strip
from tensoryard.format import Blocks, Spans
from tensoryard.table._locations import Locations
from tensoryard.table._ranges import cut_at
from tensoryard.table._records import Records, Summary
from tensoryard.table._stored import Stored


class _Groups(NamedTuple):
    """Pieces of one kind are merged, so that a batch costs no Python for each piece that it touches."""

    merged: list[Records]
    of_piece: np.ndarray
    starts: np.ndarray  # Of each piece in its group.


class _Share(NamedTuple):
    """The rows of a request that one group serves, and their ids in it."""

    group: Records
    rows: np.ndarray
    ids: np.ndarray


class Chained(Records):
    """The pieces have the same strips, in any order."""

    def __init__(self, pieces: Sequence[Records]) -> None:
        self.strips = pieces[0].strips
        self.pieces: list[Records] = [
            inner for piece in pieces for inner in (piece.pieces if isinstance(piece, Chained) else [piece])
        ]
        self.depth = max(piece.depth - isinstance(piece, Chained) for piece in pieces) + 1
        self._first_ids = np.cumsum([0, *map(len, self.pieces)])
        self._known_groups: _Groups | None = None
        self._byte_shifts: dict[Strip, np.ndarray] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Chained, (self.pieces,)

    def __len__(self) -> int:
        return int(self._first_ids[-1])

    @property
    def _groups(self) -> _Groups:
        if self._known_groups is None:
            self._known_groups = _grouped(self.pieces)
        return self._known_groups

    @property
    def least_run(self) -> int:
        return max(group.least_run for group in self._groups.merged)

    def _pieces_of(self, ids: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._first_ids[:-1], ids, side="right") - 1

    def _shares(self, ids: np.ndarray) -> list[_Share]:
        groups, numbers = self._groups, self._pieces_of(ids)
        ids = ids - self._first_ids[numbers] + groups.starts[numbers]
        if len(groups.merged) == 1:
            return [_Share(groups.merged[0], np.arange(len(ids)), ids)]
        return [_Share(group, rows, ids[rows]) for group, rows in self._rows_by_group(numbers)]

    def _rows_by_group(self, numbers: np.ndarray) -> Iterator[tuple[Records, np.ndarray]]:
        owners = self._groups.of_piece[numbers]
        for owner in np.flatnonzero(np.bincount(owners)).tolist():
            yield self._groups.merged[owner], np.flatnonzero(owners == owner)

    def find(self, strips: Sequence[Strip], ids: np.ndarray, blocks: Blocks | None = None) -> list[Spans]:
        shares = self._shares(ids)
        found = [share.group.find(strips, share.ids, blocks) for share in shares]
        if len(found) == 1:
            return found[0]
        addresses, sizes = np.empty((2, len(strips), len(ids)), np.int64)
        for share, its_spans in zip(shares, found):
            for at, spans in enumerate(its_spans):
                addresses[at, share.rows], sizes[at, share.rows] = spans.addresses, spans.sizes
        return [
            Spans(addresses[at], sizes[at] if strip.cell_bytes is None else strip.cell_bytes, found)
            for at, strip in enumerate(strips)
        ]

    def hold(self, strips: Sequence[Strip], ranges: np.ndarray, blocks: Blocks) -> None:
        numbers, ranges = cut_at(self._first_ids, ranges)
        ranges += self._groups.starts[numbers]
        for group, rows in self._rows_by_group(numbers):
            group.hold(strips, ranges[:, rows], blocks)

    def locations(self, strip: Strip, ids: np.ndarray, blocks: Blocks | None, ahead: bool) -> Locations:
        found = [(rows, group.locations(strip, own, blocks, ahead)) for group, rows, own in self._shares(ids)]
        return found[0][1] if len(found) == 1 else Locations.interleaved(found, len(ids))

    def bytes_before(self, strip: Strip, ids: np.ndarray) -> np.ndarray:
        if strip not in self._byte_shifts:  # From the count within a piece's group to the count here.
            groups = self._groups
            ends = np.stack([groups.starts, groups.starts + np.diff(self._first_ids)])
            for group, pieces in self._rows_by_group(np.arange(len(self.pieces))):
                ends[:, pieces] = group.bytes_before(strip, ends[:, pieces].ravel()).reshape(2, -1)
            self._byte_shifts[strip] = np.cumsum(ends[1] - ends[0]) - ends[1]
        before = self._byte_shifts[strip][self._pieces_of(ids)]
        for group, rows, own in self._shares(ids):
            before[rows] += group.bytes_before(strip, own)
        return before

    def cell_sizes(self, strip: Strip, first: int, stop: int) -> np.ndarray:
        number = int(self._pieces_of(np.array(first)))
        start = self._first_ids.item(number)
        if first < stop <= self._first_ids.item(number + 1):  # Within one piece, no id needs translating.
            return self.pieces[number].cell_sizes(strip, first - start, stop - start)
        return super().cell_sizes(strip, first, stop)

    def read(self, record_id: int) -> list[memoryview]:
        groups, number = self._groups, int(self._first_ids.searchsorted(record_id, side="right")) - 1
        group = groups.merged[groups.of_piece.item(number)]
        own_id = record_id - self._first_ids.item(number) + groups.starts.item(number)
        cells = dict(zip(group.strips, group.read(own_id)))
        return [cells[strip] for strip in self.strips]

    def summary(self) -> Summary:
        return reduce(Summary.followed_by, (piece.summary() for piece in self.pieces))

    def sources(self) -> list[Stored]:
        return [source for group in self._groups.merged for source in group.sources()]

    @property
    def kind(self) -> Hashable:
        return None

    @classmethod
    def merged(cls, pieces: Sequence[Records]) -> Records:
        return Chained(pieces)


def _grouped(pieces: Sequence[Records]) -> _Groups:
    kinds: dict[Hashable, list[Records]] = defaultdict(list)
    for piece in dict.fromkeys(pieces):
        kinds[type(piece), piece.kind].append(piece)
    merged, group_of, start_of = [], {}, {}
    for number, alike in enumerate(kinds.values()):
        merged.append(alike[0] if len(alike) == 1 else alike[0].merged(alike))
        start = 0
        for piece in alike:
            group_of[piece], start_of[piece] = number, start
            start += len(piece)
    return _Groups(merged, np.array([group_of[p] for p in pieces]), np.array([start_of[p] for p in pieces]))
