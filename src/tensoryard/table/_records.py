"""Where the cells of a table's records are. `Stored` finds them in parts; views rearrange those."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np

from tensoryard._native import mixing
from tensoryard.errors import DecodeError
from tensoryard.fields import Schema, Strip, strips_of
from tensoryard.format import (
    INT64,
    TINY_SPAN,
    DType,
    Holding,
    Part,
    PartEntry,
    PartSet,
    SpanArrays,
    Spans,
    verify_manifests,
    verify_part,
)
from tensoryard.storage import Storage
from tensoryard.table._ranges import cut_at


class Summary(NamedTuple):
    """What records hold, however they are cut into parts and wherever those are."""

    records: int
    content_bytes: int
    digest: int

    def followed_by(self, other: Summary) -> Summary:
        digest = self.digest + pow(mixing.GOLDEN, self.records, 2**64) * other.digest
        return Summary(self.records + other.records, self.content_bytes + other.content_bytes, digest % 2**64)


class Records(Protocol):
    """Ids passed to these methods have been checked."""

    strips: list[Strip]

    def __len__(self) -> int: ...

    def locate(self, strip: Strip, ids: np.ndarray) -> Spans:
        """The cells of one strip, checked and in memory."""

    def hold(self, strips: Sequence[Strip], ranges: np.ndarray, holding: Holding) -> None:
        """Read ranges of records ahead, so that `locate` finds them in memory while `holding` lives."""

    def read(self, record_id: int) -> list[memoryview]:
        """One record's cells, in the order of `strips`."""

    def summary(self) -> Summary: ...

    def sources(self) -> list[Stored]: ...


class RecordDecoder:
    """Turns the cells of one record into its values."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        firsts = accumulate((len(field._strips(name)) for name, field in schema.items()), initial=0)
        self._decoders = [
            (name, field._decoder(first)) for (name, field), first in zip(schema.items(), firsts)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordDecoder, (self._schema,)

    def decode(self, cells: list[memoryview], record_id: int) -> dict[str, Any]:
        record = {}
        for name, decode in self._decoders:
            try:
                record[name] = decode(cells)
            except DecodeError as error:
                raise DecodeError(f"record {record_id}, field {name!r}: {error}") from None
        return record


class _Place(NamedTuple):
    """Where a strip lies in a part, in bytes."""

    start: int
    size: int
    offsets_start: int  # -1 if it has no offsets: its cells are of one size, or it is absent.


class Stored:
    """The records of a list of parts, in that order."""

    def __init__(self, storage: Storage, schema: Schema, entries: Sequence[PartEntry]) -> None:
        self.storage, self.schema, self.entries = storage, schema, entries
        self.strips = strips_of(schema)
        self.parts = PartSet(storage, entries)
        self.first_ids = np.cumsum([0, *(entry["records"] for entry in entries)])
        self._first_ids: list[int] = self.first_ids.tolist()
        self._places = {strip.name: np.zeros((3, len(entries)), np.int64) for strip in self.strips}
        self._readers: dict[int, tuple[Callable[[int, int], memoryview], list[Any]]] = {}  # For `read`.
        self._is_open = np.zeros(len(entries), np.bool_)

    def __reduce__(self) -> tuple[Any, ...]:
        return Stored, (self.storage, self.schema, self.entries)

    def __len__(self) -> int:
        return self._first_ids[-1]

    def sources(self) -> list[Stored]:
        return [self]

    def summary(self) -> Summary:
        summary = Summary(0, 0, 0)
        for entry in self.entries:
            summary = summary.followed_by(Summary(entry["records"], entry["bytes"], int(entry["digest"], 16)))
        return summary

    def verify(self) -> None:
        verify_manifests(self.storage)
        for entry in self.entries:
            verify_part(self.storage, entry)

    def locate(self, strip: Strip, ids: np.ndarray) -> Spans:
        numbers = np.searchsorted(self.first_ids, ids, side="right") - 1
        if not self._is_open[numbers].all():
            self._open(np.unique(numbers[~self._is_open[numbers]]).tolist())
        rows = ids - self.first_ids[numbers]
        part_starts, _, offsets_starts = self._places[strip.name]
        if (cell_bytes := strip.cell_bytes) is not None:
            return self.parts.locate(numbers, part_starts[numbers] + rows * cell_bytes, cell_bytes)
        present = offsets_starts[numbers] >= 0
        pairs = self.parts.locate(numbers[present], (offsets_starts[numbers] + rows * 8)[present], 16)
        offsets = np.zeros((len(ids), 2), np.int64)
        offsets[present] = pairs.gather(np.empty((len(pairs), 2), np.int64))
        return self.parts.locate(*self._between(strip, numbers, offsets.T))

    def hold(self, strips: Sequence[Strip], ranges: np.ndarray, holding: Holding) -> None:
        """In three rounds, however many strips: closed parts, offsets and tiny cells, and all the rest."""
        numbers, rows = cut_at(self.first_ids, ranges)
        self._open(np.unique(numbers[~self._is_open[numbers]]).tolist(), holding)
        small, large, varying = list[SpanArrays](), list[SpanArrays](), []
        for strip in strips:
            part_starts, _, offsets_starts = self._places[strip.name][:, numbers]
            if (width := strip.cell_bytes) is not None:
                spans = numbers, part_starts + rows[0] * width, (rows[1] - rows[0]) * width
                (small if width <= TINY_SPAN else large).append(spans)
            else:
                present = offsets_starts >= 0
                ends = (offsets_starts + rows * 8)[:, present]
                small.append((numbers[present], ends[0], ends[1] + 8 - ends[0]))
                varying.append((strip, numbers[present], ends))
        self.parts.hold(small, holding)
        for strip, its_numbers, ends in varying:
            offsets = self.parts.locate(np.tile(its_numbers, 2), ends.ravel(), 8)
            large.append(self._between(strip, its_numbers, offsets.gather(np.empty(ends.shape, np.int64))))
        self.parts.hold(large, holding)

    def _between(self, strip: Strip, numbers: np.ndarray, offsets: np.ndarray) -> SpanArrays:
        """The spans between two rows of offsets."""
        (first, stop), (part_starts, part_sizes, _) = offsets, self._places[strip.name]
        width = strip.dtype.itemsize
        wrong = (first < 0) | (first > stop) | (stop > part_sizes[numbers] // width)
        if wrong.any():
            raise self._bad_offsets(int(numbers[wrong][0]), strip)
        return numbers, part_starts[numbers] + first * width, (stop - first) * width

    def read(self, record_id: int) -> list[memoryview]:
        number = bisect_right(self._first_ids, record_id) - 1
        if number not in self._readers:
            self._open([number])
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

    def _open(self, numbers: list[int], holding: Holding | None = None) -> None:
        for number, part in zip(numbers, self.parts.opened(numbers, holding)):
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
