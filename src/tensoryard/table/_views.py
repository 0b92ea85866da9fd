"""Records that are other records, rearranged. Nothing is copied."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import chain

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from tensoryard.fields import Strip
from tensoryard.format import Blocks, Spans, address_of
from tensoryard.table._chained import Chained
from tensoryard.table._locations import Locations
from tensoryard.table._ranges import ids_of, in_chunks, ranges_of
from tensoryard.table._records import Records, Summary
from tensoryard.table._stored import Stored


class Selected(Records):
    """The records `ids` of `base`."""

    def __init__(self, base: Records, ids: np.ndarray) -> None:
        # Folding keeps a selection of a selection of ... as quick as the first.
        self.base: Records = base.base if isinstance(base, Selected) else base
        self._ids = base.ids[ids] if isinstance(base, Selected) else ids
        self.strips, self.depth = base.strips, self.base.depth + 1
        self._bytes_before: dict[Strip, np.ndarray] = {}

    @property
    def ids(self) -> np.ndarray:
        return self._ids

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def least_run(self) -> int:
        return self.base.least_run

    def find(self, strips: Sequence[Strip], ids: np.ndarray, blocks: Blocks | None = None) -> list[Spans]:
        return self.base.find(strips, self.ids[ids], blocks)

    def hold(self, strips: Sequence[Strip], ranges: np.ndarray, blocks: Blocks) -> None:
        self.base.hold(strips, ranges_of(self.ids[ids_of(ranges)]), blocks)

    def locations(self, strip: Strip, ids: np.ndarray, blocks: Blocks | None, ahead: bool) -> Locations:
        return self.base.locations(strip, self.ids[ids], blocks, ahead)

    def bytes_before(self, strip: Strip, ids: np.ndarray) -> np.ndarray:
        if strip not in self._bytes_before:
            sums = np.zeros(len(self) + 1, np.int64)
            for rows in in_chunks(len(self)):
                sums[1:][rows] = self._sizes(strip, self.ids[rows])
            self._bytes_before[strip] = np.cumsum(sums, out=sums)
        return self._bytes_before[strip][ids]

    def _sizes(self, strip: Strip, ids: np.ndarray) -> np.ndarray:
        first, stop = int(ids.min()), int(ids.max()) + 1
        if stop - first > 16 * len(ids):
            return self.base.locations(strip, ids, None, ahead=False).sizes
        return self.base.cell_sizes(strip, first, stop)[ids - first]  # Reading all between is quicker.

    def read(self, record_id: int) -> list[memoryview]:
        return self.base.read(self.ids.item(record_id))

    def summary(self) -> Summary:
        whole = self.base.summary()
        digest = xxh3_64(np.ascontiguousarray(self.ids).data, seed=whole.digest).intdigest()
        return Summary(len(self), whole.content_bytes * len(self) // max(whole.records, 1), digest)

    def sources(self) -> list[Stored]:
        return self.base.sources()

    @property
    def kind(self) -> Hashable:
        return None

    @classmethod
    def merged(cls, pieces: Sequence[Selected]) -> Records:
        starts = np.cumsum([0, *(len(piece.base) for piece in pieces)])
        ids = np.concatenate([piece.ids + start for piece, start in zip(pieces, starts)])
        return Selected(Chained([piece.base for piece in pieces]), ids)


class Joined(Records):
    """Side by side. All have the same length, and no strip in common."""

    def __init__(self, *sides: Records) -> None:
        self.sides: list[Records] = []
        self.strips = []
        for side in sides:
            self.sides += side.sides if isinstance(side, Joined) else [side]
            self.strips += side.strips
        self.depth = max(side.depth - isinstance(side, Joined) for side in sides) + 1
        self._owners: dict[Strip, Records] = {}

    def __len__(self) -> int:
        return len(self.sides[0])

    @property
    def least_run(self) -> int:
        return max(side.least_run for side in self.sides)

    def _side_of(self, strip: Strip) -> Records:
        if not self._owners:  # On first use, since a table may be joined with one column after another.
            self._owners = {strip: side for side in self.sides for strip in side.strips}
        return self._owners[strip]

    def _by_side(self, strips: Sequence[Strip]) -> dict[Records, list[Strip]]:
        by_side = defaultdict(list)
        for strip in strips:
            by_side[self._side_of(strip)].append(strip)
        return by_side

    def find(self, strips: Sequence[Strip], ids: np.ndarray, blocks: Blocks | None = None) -> list[Spans]:
        found: dict[Strip, Spans] = {}
        for side, its_own in self._by_side(strips).items():
            found.update(zip(its_own, side.find(its_own, ids, blocks)))
        return [found[strip] for strip in strips]

    def hold(self, strips: Sequence[Strip], ranges: np.ndarray, blocks: Blocks) -> None:
        for side, its_own in self._by_side(strips).items():
            side.hold(its_own, ranges, blocks)

    def locations(self, strip: Strip, ids: np.ndarray, blocks: Blocks | None, ahead: bool) -> Locations:
        return self._side_of(strip).locations(strip, ids, blocks, ahead)

    def bytes_before(self, strip: Strip, ids: np.ndarray) -> np.ndarray:
        return self._side_of(strip).bytes_before(strip, ids)

    def read(self, record_id: int) -> list[memoryview]:
        return list(chain.from_iterable(side.read(record_id) for side in self.sides))

    def summary(self) -> Summary:
        summaries = [side.summary() for side in self.sides]
        content_bytes = sum(summary.content_bytes for summary in summaries)
        return Summary(len(self), content_bytes, sum(summary.digest for summary in summaries) % 2**64)

    def sources(self) -> list[Stored]:
        return [source for side in self.sides for source in side.sources()]

    @property
    def kind(self) -> Hashable:
        return tuple(frozenset(side.strips) for side in self.sides)

    @classmethod
    def merged(cls, pieces: Sequence[Joined]) -> Records:
        return Joined(*map(Chained, zip(*(piece.sides for piece in pieces))))


class Projected(Records):
    """Some strips of `base`, under other names. One that maps to bytes has those in every cell."""

    def __init__(self, base: Records, origins: Mapping[Strip, Strip | bytes]) -> None:
        if isinstance(base, Projected):
            origins = {
                new: base.origins[old] if isinstance(old, Strip) else old for new, old in origins.items()
            }
            base = base.base
        self.base: Records = base
        self.origins: Mapping[Strip, Strip | bytes] = origins
        self.strips, self.depth = list(origins), base.depth + 1
        self._reads_all = len(self._stored(self.strips)) == len(base.strips)

    def __len__(self) -> int:
        return len(self.base)

    @property
    def least_run(self) -> int:
        return self.base.least_run

    def _stored(self, strips: Sequence[Strip]) -> list[Strip]:
        return [origin for strip in strips if isinstance(origin := self.origins[strip], Strip)]

    def find(self, strips: Sequence[Strip], ids: np.ndarray, blocks: Blocks | None = None) -> list[Spans]:
        found = iter(self.base.find(self._stored(strips), ids, blocks))
        origins = [self.origins[strip] for strip in strips]
        return [
            next(found) if isinstance(origin, Strip) else _repeated(origin, len(ids)) for origin in origins
        ]

    def hold(self, strips: Sequence[Strip], ranges: np.ndarray, blocks: Blocks) -> None:
        self.base.hold(self._stored(strips), ranges, blocks)

    def locations(self, strip: Strip, ids: np.ndarray, blocks: Blocks | None, ahead: bool) -> Locations:
        return self.base.locations(self._stored([strip])[0], ids, blocks, ahead)

    def bytes_before(self, strip: Strip, ids: np.ndarray) -> np.ndarray:
        return self.base.bytes_before(self._stored([strip])[0], ids)

    def read(self, record_id: int) -> list[memoryview]:
        if not self._reads_all:  # What was dropped may be large, and far away.
            return super().read(record_id)
        cells = dict(zip(self.base.strips, self.base.read(record_id)))
        return [cells[old] if isinstance(old, Strip) else memoryview(old) for old in self.origins.values()]

    def summary(self) -> Summary:
        whole = self.base.summary()
        names = sorted((new.name, old.name) for new, old in self.origins.items() if isinstance(old, Strip))
        return whole._replace(digest=xxh3_64_intdigest(json.dumps(names).encode(), seed=whole.digest))

    def sources(self) -> list[Stored]:
        return self.base.sources()

    @property
    def kind(self) -> Hashable:
        return frozenset(self.origins.items()), frozenset(self.base.strips)

    @classmethod
    def merged(cls, pieces: Sequence[Projected]) -> Records:
        return Projected(Chained([piece.base for piece in pieces]), pieces[0].origins)


def _repeated(cell: bytes, count: int) -> Spans:
    return Spans(np.full(count, address_of(np.frombuffer(cell, np.uint8))), len(cell), [cell])
