"""Records that are other records, rearranged. Nothing is copied."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np
from xxhash import xxh3_64

from tensoryard.fields import Strip
from tensoryard.format import Blocks, Spans
from tensoryard.table._ranges import cut_at, ids_of, ranges_of
from tensoryard.table._records import Records, Summary
from tensoryard.table._stored import Stored


class Selected(Records):
    def __init__(self, base: Records, ids: np.ndarray) -> None:
        # Folding keeps a selection of a selection of ... as quick as the first.
        self.base: Records = base.base if isinstance(base, Selected) else base
        self.ids: np.ndarray = base.ids[ids] if isinstance(base, Selected) else ids
        self.strips = base.strips

    def __len__(self) -> int:
        return len(self.ids)

    def find(self, strips: Sequence[Strip], ids: np.ndarray, blocks: Blocks | None = None) -> list[Spans]:
        return self.base.find(strips, self.ids[ids], blocks)

    def hold(self, strips: Sequence[Strip], ranges: np.ndarray, blocks: Blocks) -> None:
        self.base.hold(strips, ranges_of(self.ids[ids_of(ranges)]), blocks)

    def read(self, record_id: int) -> list[memoryview]:
        return self.base.read(self.ids.item(record_id))

    def summary(self) -> Summary:
        whole = self.base.summary()
        digest = xxh3_64(np.ascontiguousarray(self.ids).data, seed=whole.digest).intdigest()
        return Summary(len(self), whole.content_bytes * len(self) // max(whole.records, 1), digest)

    def sources(self) -> list[Stored]:
        return self.base.sources()


class Chained(Records):
    """One after the other. The pieces have the same strips, in any order."""

    def __init__(self, pieces: Sequence[Records]) -> None:
        self.strips = pieces[0].strips
        self.pieces: list[Records] = [
            inner for piece in pieces for inner in (piece.pieces if isinstance(piece, Chained) else [piece])
        ]
        self._first_ids = np.cumsum([0, *map(len, self.pieces)])

    def __len__(self) -> int:
        return int(self._first_ids[-1])

    def find(self, strips: Sequence[Strip], ids: np.ndarray, blocks: Blocks | None = None) -> list[Spans]:
        numbers = np.searchsorted(self._first_ids, ids, side="right") - 1
        by_piece = np.argsort(numbers, kind="stable")
        addresses, sizes = np.empty((2, len(strips), len(ids)), np.int64)
        owners: list[Spans] = []
        for rows in np.split(by_piece, np.flatnonzero(np.diff(numbers[by_piece])) + 1) if len(ids) else ():
            number = numbers[rows[0]]
            found = self.pieces[number].find(strips, ids[rows] - self._first_ids[number], blocks)
            for at, spans in enumerate(found):
                addresses[at, rows], sizes[at, rows] = spans.addresses, spans.sizes
            owners += found
        return [
            Spans(addresses[at], sizes[at] if strip.cell_bytes is None else strip.cell_bytes, owners)
            for at, strip in enumerate(strips)
        ]

    def hold(self, strips: Sequence[Strip], ranges: np.ndarray, blocks: Blocks) -> None:
        numbers, ranges = cut_at(self._first_ids, ranges)
        for number in set(numbers.tolist()):
            self.pieces[number].hold(strips, ranges[:, numbers == number], blocks)

    def read(self, record_id: int) -> list[memoryview]:
        number = int(self._first_ids.searchsorted(record_id, side="right")) - 1
        piece = self.pieces[number]
        cells = dict(zip(piece.strips, piece.read(record_id - self._first_ids.item(number))))
        return [cells[strip] for strip in self.strips]

    def summary(self) -> Summary:
        return reduce(Summary.followed_by, (piece.summary() for piece in self.pieces))

    def sources(self) -> list[Stored]:
        return [source for piece in self.pieces for source in piece.sources()]


class Joined(Records):
    """Side by side. Both have the same length, and no strip in common."""

    def __init__(self, left: Records, right: Records) -> None:
        self.left, self.right = left, right
        self.strips = left.strips + right.strips

    def __len__(self) -> int:
        return len(self.left)

    def find(self, strips: Sequence[Strip], ids: np.ndarray, blocks: Blocks | None = None) -> list[Spans]:
        found: dict[Strip, Spans] = {}
        for side, its_own in self._by_side(strips):
            found.update(zip(its_own, side.find(its_own, ids, blocks)))
        return [found[strip] for strip in strips]

    def hold(self, strips: Sequence[Strip], ranges: np.ndarray, blocks: Blocks) -> None:
        for side, its_own in self._by_side(strips):
            side.hold(its_own, ranges, blocks)

    def _by_side(self, strips: Sequence[Strip]) -> Iterator[tuple[Records, list[Strip]]]:
        for side in self.left, self.right:
            if its_own := [strip for strip in strips if strip in side.strips]:
                yield side, its_own

    def read(self, record_id: int) -> list[memoryview]:
        return self.left.read(record_id) + self.right.read(record_id)

    def summary(self) -> Summary:
        left, right = self.left.summary(), self.right.summary()
        return Summary(
            len(self), left.content_bytes + right.content_bytes, (left.digest + right.digest) % 2**64
        )

    def sources(self) -> list[Stored]:
        return self.left.sources() + self.right.sources()
