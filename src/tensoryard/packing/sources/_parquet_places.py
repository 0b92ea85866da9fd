"""Where the values of a Parquet file's binary columns lie in it, if they are stored plain."""

from __future__ import annotations

import mmap
import struct
from functools import partial
from typing import Any

from tensoryard.fields import Schema
from tensoryard.packing.sources._values import each_value
from tensoryard.storage import File
from tensoryard.table import Located, may_stay_in_place

_MOST_HEADER_BYTES = 1 << 20  # Between two values, if a page begins there.
_START_BYTES = 1024  # Of a value, by which it is searched for.


class PlainValues:
    """Arrow does not tell where a value came from. A plain one is its length and its bytes, so we search."""

    def __init__(self, file: File, schema: Schema) -> None:
        self._file = file
        self._fields = {name: field for name, field in schema.items() if may_stay_in_place(field)}
        self._group: Any = None
        self._chunks: dict[str, list[_Chunk]] = {}

    def enter(self, group: Any) -> None:
        """The next values are of the row group with this metadata."""
        self._group, self._chunks = group, {}

    def located(self, record: dict[str, Any]) -> dict[str, Any]:
        for name, field in self._fields.items():
            if name in record:
                record[name] = each_value(partial(self._located, name), record[name], field)
        return record

    def _located(self, name: str, value: Any) -> Any:
        if type(value) is not bytes:
            return value
        if name not in self._chunks:
            columns = map(self._group.column, range(self._group.num_columns))
            self._chunks[name] = [_Chunk(self._file, column) for column in columns if _may_hold(column, name)]
        for chunk in self._chunks[name]:
            if (start := chunk.find(value)) is not None:
                return Located.at(value, self._file.where, start, self._file.size)
        return value


def _may_hold(column: Any, name: str) -> bool:
    path = column.path_in_schema
    is_ours = path == name or (path.startswith(name + ".") and not path.endswith(".path"))
    is_plain = column.compression == "UNCOMPRESSED" and not any("DELTA" in one for one in column.encodings)
    return is_ours and is_plain and column.physical_type == "BYTE_ARRAY"


class _Chunk:
    """One column of one row group."""

    def __init__(self, file: File, column: Any) -> None:
        start = column.dictionary_page_offset if column.has_dictionary_page else column.data_page_offset
        size = min(column.total_compressed_size, file.size - start)
        self._data: bytes | mmap.mmap
        if file.storage.is_local:  # A row group may be larger than the memory.
            with file.open() as stream:
                self._data, self._base = mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ), 0
        else:
            self._data, self._base = file.read(start, size).tobytes(), start
        self._first = self._next = start - self._base
        self._stop = self._first + size

    def find(self, value: bytes) -> int | None:
        """Values come in their order, except that a dictionary at the start has each repeated one once."""
        mark = struct.pack("<I", len(value)) + value[:_START_BYTES]
        nearby = self._next + len(mark) + _MOST_HEADER_BYTES
        for first, stop in (self._next, nearby), (self._first, self._stop):
            while (at := self._data.find(mark, first, min(stop, self._stop))) >= 0:
                if self._data[at + 4 : at + 4 + len(value)] == value:
                    self._next = max(self._next, at + 4 + len(value))
                    return self._base + at + 4
                first = at + 1
        return None
