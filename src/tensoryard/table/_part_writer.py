"""Records into parts. Nothing here commits: that is the job of whoever owns the writer."""

from __future__ import annotations

import os
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tensoryard.errors import DecodeError, Error, SchemaError
from tensoryard.fields import Cells, Ragged, Schema, in_context, naming, strips_of
from tensoryard.format import PART_BYTES, PartEntry, part_name
from tensoryard.storage import Buffer, Storage
from tensoryard.table._part_buffer import PartBuffer
from tensoryard.table._records import RecordDecoder
from tensoryard.table._stored import Stored

Record = Mapping[str, Any] | Sequence[Any]
_OFFSET_BYTES = 8


class PartWriter:
    """Checks and buffers records, and writes a part whenever one is full.

    A call that raises leaves the writer as it was. Parts are named after `writer` and `numbers`, which
    together must be unique. Ids count from `first_id`.
    """

    def __init__(
        self, storage: Storage, schema: Schema, writer: str, *numbers: int, first_id: int = 0
    ) -> None:
        self.storage, self.schema = storage, schema
        self.parts: list[PartEntry] = []
        self._part_name = partial(part_name, writer, *numbers)
        self._names_used = 0
        self._process = os.getpid()
        self._first_ids = [first_id]  # Of each part, then of the buffer.
        self._strips = strips_of(schema)
        self._decoder = RecordDecoder(schema)
        self._encoders = [(name, field.encoder()) for name, field in schema.items()]
        self._buffer = PartBuffer(self._strips)
        self._offset_bytes = _OFFSET_BYTES * sum(strip.shape is None for strip in self._strips)
        self._reader_of = lru_cache(64)(
            lambda number, parts=self.parts: Stored(storage, schema, [parts[number]])
        )

    @property
    def next_id(self) -> int:
        return self._first_ids[-1] + self._buffer.count

    def put(self, record: Record) -> int:
        return self.add(self.encode(record))

    def encode(self, record: Record, place: str | None = None) -> list[Buffer]:
        """A record's cells. This raises only for a bad record, where `add` raises only for a bad disk."""
        cells: list[Buffer] = []
        if type(record) is not dict or record.keys() != self.schema.keys():
            record = self.by_name(record, place)
        for name, encode in self._encoders:
            try:
                cells += encode(record[name])
            except (SchemaError, DecodeError) as error:
                raise in_context(error, f"{self._place(place)}, field {name!r}") from None
        return cells

    def add(self, cells: Sequence[Buffer]) -> int:
        size = sum(map(len, cells)) + self._offset_bytes
        if self._buffer.size + size > PART_BYTES:
            self.spill()
        self._buffer.append(cells, size)
        return self._first_ids[-1] + self._buffer.count - 1

    def put_batch(self, batch: Record) -> range:
        count, columns = self._encode_batch(batch)
        # Prefix sums only where sizes vary: a batch may hold a billion one-byte records.
        equal_bytes = self._offset_bytes + sum(c.shape[1] for c in columns if isinstance(c, np.ndarray))
        varying = [_offsets_of(c) for c in columns if not isinstance(c, np.ndarray)]

        def bytes_before(row: int) -> int:
            return row * equal_bytes + sum(sums.item(row) for sums in varying)

        first_id, part_count, buffer = self.next_id, len(self.parts), self._buffer
        buffered = buffer.count, buffer.size
        try:
            first = 0
            while first < count:
                limit = bytes_before(first) + PART_BYTES - self._buffer.size
                stop = count
                if bytes_before(count) > limit:
                    stop = bisect_right(range(count), limit, first, key=bytes_before) - 1
                stop = max(stop, first + (self._buffer.count == 0))
                self._buffer.extend(columns, first, stop, bytes_before(stop) - bytes_before(first))
                if (first := stop) < count:
                    self.spill()
        except BaseException:
            self._buffer = buffer.head(*buffered)
            self._drop_parts(part_count)
            raise
        return range(first_id, first_id + count)

    def get(self, record_id: int) -> dict[str, Any]:
        """A record that was put, by an id that the caller has checked."""
        number = bisect_right(self._first_ids, record_id) - 1
        row = record_id - self._first_ids[number]
        if number == len(self.parts):
            return self._decoder.decode(self._buffer.read(row), record_id)
        return self._decoder.decode(self._reader_of(number).read(row), record_id)

    def spill(self) -> None:
        """Write what is buffered as a part."""
        buffer = self._buffer
        if buffer.count == 0:
            return
        if os.getpid() != self._process:
            raise Error("a writer cannot be used after a fork; give each process its own, with mode='append'")
        self._names_used += 1
        try:
            entry = buffer.write(self.storage, self._part_name(self._names_used - 1))
        except BaseException:
            self._buffer = buffer.head(buffer.count, buffer.size)
            raise
        self._first_ids.append(self.next_id)
        self.parts.append(entry)
        self._buffer = PartBuffer(self._strips)

    def discard(self, keep: int = 0) -> None:
        """Forget the buffer and delete all parts but the first `keep`, which no commit may have named."""
        self._buffer = PartBuffer(self._strips)
        self._drop_parts(keep)

    def _drop_parts(self, keep: int) -> None:
        dropped = self.parts[keep:]
        del self.parts[keep:], self._first_ids[keep + 1 :]
        for entry in dropped:
            with suppress(OSError):  # The error that brought us here matters more; `clean` gets the rest.
                self.storage.delete(entry["name"])

    def _place(self, place: str | None) -> str:
        return place or f"record {self.next_id}"  # Spelled only for an error: it costs as much as a field.

    def by_name(self, record: Record, place: str | None) -> Mapping[str, Any]:
        """A record or batch as a mapping with exactly the schema's fields."""
        if isinstance(record, tuple | list):
            if len(record) == len(self.schema):
                return dict(zip(self.schema, record))
            fault = f"got {len(record)} values for the fields {list(self.schema)}"
        elif isinstance(record, Mapping):
            if record.keys() == self.schema.keys():
                return record
            missing = [f"field {name!r} is missing" for name in self.schema if name not in record]
            extra = [f"field {name!r} is not in the schema" for name in record if name not in self.schema]
            fault = ", ".join(missing + extra)
        else:
            fault = f"expected a dict or a tuple, got {type(record).__name__}"
        raise SchemaError(f"{self._place(place)}: {fault}")

    def columns_of(self, batch: Record) -> tuple[int, list[Any]]:
        """The number of records in a batch, and its columns in schema order."""
        batch = self.by_name(batch, "the batch")
        lengths = {name: _column_length(name, batch[name]) for name in self.schema}
        if len(set(lengths.values())) > 1:
            raise SchemaError(f"the batch's columns differ in length: {lengths}")
        return max(lengths.values()), [batch[name] for name in self.schema]

    def _encode_batch(self, batch: Record) -> tuple[int, list[Cells]]:
        count, values = self.columns_of(batch)
        columns: list[Cells] = []
        for (name, field), column in zip(self.schema.items(), values if count else ()):
            with naming(f"the batch, field {name!r}"):
                columns += field.encode_column(column)
        return count, columns


def _offsets_of(cells: Cells) -> np.ndarray:
    if isinstance(cells, Ragged):
        return cells.offsets - cells.offsets[0]
    return np.cumsum([0, *map(len, cells)])


def _column_length(name: str, column: Any) -> int:
    if not isinstance(column, str | bytes | Mapping):
        with suppress(TypeError):
            return len(column)
    raise SchemaError(f"the batch, field {name!r}: expected a value for each record, got {column!r:.60}")
