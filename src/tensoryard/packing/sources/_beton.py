"""FFCV's .beton files, read without FFCV.

A header and a descriptor for each field are followed by one fixed-size entry for each sample, pages of data
that the entries point into, and a table of allocations, which alone knows the lengths of JPEGs.
"""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensoryard.errors import CorruptError, SchemaError
from tensoryard.fields import Array, Bytes, Field, Image, Json, Schema, naming
from tensoryard.packing.sources._shards import Shard, ShardSource, columns_to_read
from tensoryard.packing.sources._sink import Sink
from tensoryard.packing.sources._source import NO_CHOICES, Choices, Source, Wrapped, even_spans
from tensoryard.packing.sources._values import parsed_json
from tensoryard.storage import File, file_at

_VERSION = 2
_HEADER = struct.Struct("<HHIQQ")  # Version, fields, page size, samples, where the allocations start.
_DESCRIPTOR = struct.Struct("<B16s1024s")  # Type, name, arguments.
_ARRAY_ARGUMENTS = struct.Struct("<32QQ")  # Shape, and the length of the dtype's description, which follows.
_ALLOCATION = np.dtype([("sample", "<u8"), ("start", "<u8"), ("size", "<u8")])
_IMAGE_ENTRY = np.dtype([("mode", "u1"), ("width", "<u2"), ("height", "<u2"), ("start", "<u8")])
_BYTES_ENTRY = np.dtype([("start", "<u8"), ("size", "<u8")])
_JPEG_MODE, _RAW_MODE = 0, 1


class _Column(NamedTuple):
    field: Field
    entry: np.dtype
    elements: np.dtype | None = None  # Of an array that the entry points to.

    @property
    def is_scalar(self) -> bool:
        return isinstance(self.field, Array) and self.elements is None


_COLUMNS = {
    0: _Column(Array("float64"), np.dtype("<f8")),
    1: _Column(Array("int64"), np.dtype("<i8")),
    2: _Column(Image(), _IMAGE_ENTRY),
    3: _Column(Bytes(), _BYTES_ENTRY),
    5: _Column(Json(), _BYTES_ENTRY),
}
_ARRAY_TYPES = (4, 6)


def _column(kind: int, arguments: bytes, page_bytes: int) -> _Column:
    if kind in _COLUMNS:
        return _COLUMNS[kind]
    if kind not in _ARRAY_TYPES:
        raise SchemaError("only the code of this custom FFCV field can read it; pack the original dataset")
    *shape, length = _ARRAY_ARGUMENTS.unpack_from(arguments)
    try:
        ((_, code),) = json.loads(arguments[_ARRAY_ARGUMENTS.size :][:length])
        elements = np.dtype(code)
    except (ValueError, TypeError) as error:
        raise SchemaError(f"its dtype is not a plain NumPy dtype ({error})") from None
    while shape and not shape[-1]:
        shape.pop()
    if math.prod(filter(None, shape)) * elements.itemsize > page_bytes:  # FFCV writes no such array.
        raise CorruptError(
            f"the file is damaged: the shape {shape} does not fit a page of {page_bytes} bytes"
        )
    return _Column(Array(elements, shape), np.dtype("<u8"), elements)


class BetonShard(Shard):
    count: int

    def __init__(self, file: File, types: Mapping[str, int] | None = None) -> None:
        super().__init__(file)
        version, fields, page, self.count, self._data_end = _HEADER.unpack(file.read(0, _HEADER.size).data)
        if version != _VERSION or not fields or page.bit_count() != 1:
            raise CorruptError(f"this is not a .beton file of version {_VERSION}")
        self._columns: dict[str, _Column] = {}
        descriptors = file.read(_HEADER.size, fields * _DESCRIPTOR.size).data
        for kind, padded_name, arguments in _DESCRIPTOR.iter_unpack(descriptors):
            name = padded_name.partition(b"\0")[0].decode(errors="replace")
            if name in self._columns:
                raise SchemaError(f"two fields are called {name!r}, as FFCV cuts names to 16 characters")
            with naming(f"field {name!r}"):
                self._columns[name] = _column((types or {}).get(name, kind), arguments, page)
        self.columns = list(self._columns)
        self._entry = np.dtype([(name, column.entry) for name, column in self._columns.items()], align=True)
        self._entries_start = _HEADER.size + len(descriptors)
        if self._data_end == 0:
            raise CorruptError("FFCV did not finish writing the file")
        end = max(self._data_end, self._entries_start + self.count * self._entry.itemsize)
        allocations = self.count * sum(not column.is_scalar for column in self._columns.values())
        if (end := end + allocations * _ALLOCATION.itemsize) > file.size:
            raise CorruptError(f"the file is cut: it has {file.size} bytes, and needs {end}")
        has_images = Image() in self.fields(NO_CHOICES).values()
        table = file.read(self._data_end, allocations * _ALLOCATION.itemsize * has_images).view(_ALLOCATION)
        table = table[table["size"] > 0]  # An empty allocation starts where the next one does.
        order = np.argsort(table["start"])
        self._starts, self._sizes = table["start"][order], table["size"][order]

    def fields(self, choices: Choices) -> Schema:
        return {name: column.field for name, column in self._columns.items()}

    def spans(self, schema: Schema, piece_bytes: int) -> Iterator[range]:
        return even_spans(self.count, self._data_end, piece_bytes)

    def read(self, span: range, sink: Sink) -> None:
        names, width = columns_to_read(self._columns, sink), self._entry.itemsize
        entries = self.file.read(self._entries_start + span.start * width, len(span) * width).view(
            self._entry
        )
        if all(self._columns[name].is_scalar for name in names):
            columns = {name: entries[name] for name in names}
            return sink.put_columns(f"{self.name}, sample", span, columns)
        data = {name: self._data(name, entries[name]) for name in names}

        def record(row: int) -> dict[str, Any]:
            return {name: self._value(name, entries[name][row], data[name][row]) for name in names}

        for row, sample in enumerate(span):
            sink.put(f"{self.name}, sample {sample}", partial(record, row))

    def _data(self, name: str, entries: np.ndarray) -> list[np.ndarray | None]:
        """The bytes that each entry points to; None where it points nowhere."""
        column = self._columns[name]
        if column.is_scalar:
            return [None] * len(entries)
        if column.elements is not None:
            starts = entries.tolist()
            sizes = [math.prod(column.field.shape) * column.elements.itemsize] * len(starts)  # type: ignore[attr-defined]
        else:
            starts = entries["start"].tolist()
            sizes = self._image_sizes(entries) if column.field == Image() else entries["size"].tolist()
        rows = [row for row, start in enumerate(starts) if 0 <= sizes[row] <= self._data_end - start]
        found = dict(zip(rows, self.file.read_spans([starts[r] for r in rows], [sizes[r] for r in rows])))
        return [found.get(row) for row in range(len(entries))]

    def _image_sizes(self, entries: np.ndarray) -> list[int]:
        """-1 for an entry that makes no sense."""
        sizes = np.where(
            entries["mode"] == _RAW_MODE, entries["height"].astype(int) * entries["width"] * 3, -1
        )
        if len(self._starts):
            at = np.searchsorted(self._starts, entries["start"]).clip(max=len(self._starts) - 1)
            allocated = (entries["mode"] == _JPEG_MODE) & (self._starts[at] == entries["start"])
            sizes[allocated] = self._sizes[at[allocated]]
        return sizes.tolist()

    def _value(self, name: str, entry: Any, data: np.ndarray | None) -> Any:
        column = self._columns[name]
        if column.is_scalar:
            return entry
        if data is None:
            raise CorruptError(f"field {name!r} points at no data of the file")
        match column.field:
            case Array(shape=shape):
                return data.view(column.elements).reshape(shape)  # type: ignore[arg-type]
            case Image() if entry["mode"] == _RAW_MODE:
                return data.reshape(entry["height"], entry["width"], 3)
            case Json():
                return parsed_json(data.tobytes().rstrip(b"\0"))
        return data.data


def beton_source(path: str, types: Mapping[str, int] | None = None) -> Source:
    """An FFCV file, whatever its name. `types` gives custom fields the built-in type of their layout."""
    source = ShardSource("an FFCV file", partial(BetonShard, types=types), [file_at(path)], NO_CHOICES)
    return Wrapped(source, can_resume=False)  # The adapter has no such mode for an error to suggest.
