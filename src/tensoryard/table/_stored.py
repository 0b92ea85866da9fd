"""Records as they lie in parts."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensoryard.fields import Schema, Strip, strips_of
from tensoryard.format import (
    INT64,
    TINY_SPAN,
    Blocks,
    DType,
    Part,
    PartEntry,
    PartSet,
    SpanArrays,
    Spans,
    verify_manifests,
    verify_part,
)
from tensoryard.storage import Storage
from tensoryard.table._locations import Locations
from tensoryard.table._ranges import cut_at
from tensoryard.table._records import Records, Summary

_LONG_RANGE = 4096  # From so many neighbours on, their offsets are read in one piece.


class _Place(NamedTuple):
    """Where a strip lies in a part, in bytes."""

    start: int
    size: int
    offsets_start: int  # -1 if it has no offsets: its cells are of one size, or it is absent.


class Stored(Records):
    """The records of a list of parts, in that order. `storage` may be a list with one for each."""

    reads_files = False  # Whether `find` copies its cells out of other files, where a mapping costs nothing.

    def __init__(
        self, storage: Storage | list[Storage], schema: Schema, entries: Sequence[PartEntry]
    ) -> None:
        self._storages = list(dict.fromkeys(storage)) if isinstance(storage, list) else [storage]
        self.storage, self.schema, self.entries = self._storages[0], schema, entries
        self.strips = strips_of(schema)
        self.parts = PartSet(storage, entries)
        self.first_ids = np.cumsum([0, *(entry["records"] for entry in entries)])
        self._first_ids: list[int] = self.first_ids.tolist()
        self._places = {strip.name: np.zeros((3, len(entries)), np.int64) for strip in self.strips}
        self._readers: dict[int, tuple[Callable[[int, int], memoryview], list[Any]]] = {}  # For `read`.
        self._is_open = np.zeros(len(entries), np.bool_)

    def __reduce__(self) -> tuple[Any, ...]:
        return Stored, (self.parts.storages or self.storage, self.schema, self.entries)

    def __len__(self) -> int:
        return self._first_ids[-1]

    def sources(self) -> list[Stored]:
        return [self]

    def summary(self) -> Summary:
        summary = Summary(0, 0, 0)
        for entry in self.entries:
            summary = summary.followed_by(Summary(entry["records"], entry["bytes"], int(entry["digest"], 16)))
        return summary

    @property
    def kind(self) -> Hashable:
        return type(self.storage), bool(self.entries)

    @classmethod
    def merged(cls, pieces: Sequence[Stored]) -> Records:
        storages = [storage for piece in pieces for storage in piece.parts.storages]
        entries = [entry for piece in pieces for entry in piece.entries]
        return Stored(storages, pieces[0].schema, entries) if entries else pieces[0]

    def verify(self) -> None:
        for storage in self._storages:
            verify_manifests(storage)
        for storage, entry in zip(self.parts.storages, self.entries):
            verify_part(storage, entry)

    def find(self, strips: Sequence[Strip], ids: np.ndarray, blocks: Blocks | None = None) -> list[Spans]:
        numbers, rows = self._in_parts(ids, blocks)
        found = []
        for strip in strips:
            if (width := strip.cell_bytes) is None:
                found.append(self.parts.locate(*self._varying(strip, numbers, rows, blocks), blocks))
            else:
                starts = self._places[strip.name][0][numbers] + rows * width
                found.append(self.parts.locate(numbers, starts, width, blocks))
        return found

    def locations(self, strip: Strip, ids: np.ndarray, blocks: Blocks | None, ahead: bool) -> Locations:
        numbers, rows = self._in_parts(ids, blocks)
        part_starts, _, offsets_starts = self._places[strip.name]
        if (width := strip.cell_bytes) is not None:
            spans = SpanArrays(numbers, part_starts[numbers] + rows * width, np.full(len(ids), width))
            return Locations([self.parts], spans)
        if ahead and blocks is not None:
            pairs = SpanArrays(numbers, offsets_starts[numbers] + rows * 8, np.full(len(ids), 16))
            self.parts.hold([pairs], blocks)
        return Locations([self.parts], self._varying(strip, numbers, rows, blocks))

    def bytes_before(self, strip: Strip, ids: np.ndarray) -> np.ndarray:
        if strip.cell_bytes is not None or not len(self):
            return ids * (strip.cell_bytes or 0)
        if not self._is_open.all():
            self._open(np.arange(len(self.entries)))
        _, part_sizes, offsets_starts = self._places[strip.name]
        before_parts, width = np.cumsum(part_sizes) - part_sizes, strip.dtype.itemsize
        if len(ids) < _LONG_RANGE or (np.diff(ids) != 1).any():
            numbers = np.searchsorted(self.first_ids[:-1], ids, side="right") - 1
            offsets = self.parts.locate(
                numbers, offsets_starts[numbers] + (ids - self.first_ids[numbers]) * 8, 8
            )
            return before_parts[numbers] + offsets.gather(np.empty(len(ids), np.int64)) * width
        borders = np.append(self.first_ids[:-1], len(self) + 1)  # The last part also has the table's end.
        numbers, rows = cut_at(borders, np.array([[ids[0]], [ids[-1] + 1]]))
        offsets = self.parts.locate(numbers, offsets_starts[numbers] + rows[0] * 8, (rows[1] - rows[0]) * 8)
        in_parts = [np.frombuffer(view, np.int64) for view in offsets.views()]
        return np.concatenate(
            [each * width + before for each, before in zip(in_parts, before_parts[numbers])]
        )

    def _in_parts(self, ids: np.ndarray, blocks: Blocks | None) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of these records' parts, which are opened, and their rows there."""
        numbers = np.searchsorted(self.first_ids, ids, side="right") - 1
        self._open(numbers, blocks)
        return numbers, ids - self.first_ids[numbers]

    def _varying(
        self, strip: Strip, numbers: np.ndarray, rows: np.ndarray, blocks: Blocks | None
    ) -> SpanArrays:
        offsets_starts = self._places[strip.name][2][numbers]
        if strip.derived and not (present := offsets_starts >= 0).all():
            # Where the strip is absent, cells are empty.
            spans = SpanArrays(numbers, np.zeros_like(rows), np.zeros_like(rows))
            _, spans.starts[present], spans.sizes[present] = self._varying(
                strip, numbers[present], rows[present], blocks
            )
            return spans
        pairs = self.parts.locate(numbers, offsets_starts + rows * 8, 16, blocks)
        return self._between(strip, numbers, pairs.gather(np.empty((len(rows), 2), np.int64)).T)

    def hold(self, strips: Sequence[Strip], ranges: np.ndarray, blocks: Blocks) -> None:
        """In three rounds, however many strips: closed parts, offsets and tiny cells, and all the rest."""
        numbers, rows = cut_at(self.first_ids, ranges)
        self._open(numbers, blocks)
        small, large, varying = list[SpanArrays](), list[SpanArrays](), []
        for strip in strips:
            part_starts, _, offsets_starts = self._places[strip.name][:, numbers]
            if (width := strip.cell_bytes) is not None:
                spans = SpanArrays(numbers, part_starts + rows[0] * width, (rows[1] - rows[0]) * width)
                (small if width <= TINY_SPAN else large).append(spans)
            else:
                present = offsets_starts >= 0
                ends = (offsets_starts + rows * 8)[:, present]
                small.append(SpanArrays(numbers[present], ends[0], ends[1] + 8 - ends[0]))
                varying.append((strip, numbers[present], ends))
        self.parts.hold(small, blocks)
        for strip, its_numbers, ends in varying:
            offsets = self.parts.locate(np.tile(its_numbers, 2), ends.ravel(), 8, blocks)
            large.append(self._between(strip, its_numbers, offsets.gather(np.empty(ends.shape, np.int64))))
        self.parts.hold(large, blocks)

    def _between(self, strip: Strip, numbers: np.ndarray, offsets: np.ndarray) -> SpanArrays:
        """The spans between two rows of offsets."""
        (first, stop), (part_starts, part_sizes, _) = offsets, self._places[strip.name]
        width = strip.dtype.itemsize
        wrong = (first < 0) | (first > stop) | (stop > part_sizes[numbers] // width)
        if wrong.any():
            raise self._bad_offsets(int(numbers[wrong][0]), strip)
        return SpanArrays(numbers, part_starts[numbers] + first * width, (stop - first) * width)

    def read(self, record_id: int) -> list[memoryview]:
        number = bisect_right(self._first_ids, record_id) - 1
        if number not in self._readers:
            self._open(np.array([number]))
            places = [self._places[strip.name][:, number].tolist() for strip in self.strips]
            self._readers[number] = (
                self.parts.reader(number),
                [(s.cell_bytes, *p, s) for s, p in zip(self.strips, places)],
            )
        (read, layout), row, cells = self._readers[number], record_id - self._first_ids[number], []
        for cell_bytes, start, size, offsets_start, strip in layout:
            if cell_bytes is not None:
                start += row * cell_bytes
                cells.append(read(start, start + cell_bytes))
            elif offsets_start < 0:
                cells.append(memoryview(b""))
            else:
                width = strip.dtype.itemsize
                first, stop = read(offsets_start + row * 8, offsets_start + row * 8 + 16).cast("q")
                if not 0 <= first <= stop <= size // width:
                    raise self._bad_offsets(number, strip)
                cells.append(read(start + first * width, start + stop * width))
        return cells

    def _open(self, numbers: np.ndarray, blocks: Blocks | None = None) -> None:
        closed = sorted(set(numbers[~self._is_open[numbers]].tolist()))
        for number, part in zip(closed, self.parts.opened(closed, blocks)):
            for strip in self.strips:
                self._places[strip.name][:, number] = _place_of(strip, part)
            self._is_open[number] = True

    def _bad_offsets(self, number: int, strip: Strip) -> Exception:
        return self.parts.open([number])[0].damaged(f"the offsets of {strip.name!r} point outside it")


def _place_of(strip: Strip, part: Part) -> _Place:
    """Find a strip in a part's header, and check that it is what the manifest says."""

    def find(name: str, dtype: DType, shape: tuple[int, ...] | None) -> tuple[int, int]:
        tensor = part.tensors.get(name)
        if tensor is None:
            raise part.damaged(f"it lacks the tensor {name!r}")
        size = tensor.stop - tensor.start
        fits = shape is None or size == math.prod(shape) * dtype.itemsize
        if tensor.code != dtype.code or not fits:
            raise part.damaged(f"its tensor {name!r} is {tensor.code} {tensor.shape}, against the manifest")
        return tensor.start, size

    records = part.entry["records"]
    if strip.derived and strip.name not in part.tensors:
        return _Place(0, 0, -1)
    if strip.shape is not None:
        return _Place(*find(strip.name, strip.dtype, (records, *strip.shape)), -1)
    offsets_start, _ = find(strip.offsets_name, INT64, (records + 1,))
    return _Place(*find(strip.name, strip.dtype, None), offsets_start)
