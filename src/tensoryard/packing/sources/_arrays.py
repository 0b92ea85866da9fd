"""Files of arrays whose first dimension counts the records: .npy, .npz and .safetensors."""

from __future__ import annotations

import io
import math
import os
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np

from tensoryard.errors import CorruptError, SchemaError
from tensoryard.fields import Array, Bytes, Field, Schema, Text, naming
from tensoryard.format import DType, dtype_of_code, read_header
from tensoryard.packing.sources._shards import ChecksumError, Shard, ShardSource, columns_to_read, reading
from tensoryard.packing.sources._sink import Sink
from tensoryard.packing.sources._source import BATCH_BYTES, PIECE_BYTES, Choices, Source, even_spans
from tensoryard.storage import File

MOST_FORTRAN_NPZ_BYTES = 1 << 30
_MANY_ARRAYS = 50


class _ArrayLayout(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype
    start: int  # Of the data.

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, data: Any, count: int) -> np.ndarray:
        return np.ndarray((count, *self.shape[1:]), self.dtype, data, order="F" if self.is_fortran else "C")


def npy_layout(stream: IO[bytes], size: int) -> _ArrayLayout:
    with reading(".npy file"):
        major, _ = np.lib.format.read_magic(stream)
        read_header = (
            np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        )
        layout = _ArrayLayout(*read_header(stream), stream.tell())
        if major >= 3 and layout.dtype.names:  # That version's header is UTF-8, and was read as Latin-1.
            layout.dtype.names = tuple(name.encode("latin-1").decode() for name in layout.dtype.names)
    end = layout.start + layout.size
    if layout.dtype.hasobject:  # Its pickle has any size. It is refused only if it is asked for.
        return layout
    if min(layout.shape, default=0) < 0 or end > size:
        raise CorruptError(f"the file is cut: it has {size} bytes, and needs {end}")
    if end < size:  # np.save was called on one open file again.
        raise CorruptError(f"{size - end} bytes follow the array; save one in a file")
    return layout


def _refuse_objects(dtype: np.dtype) -> None:
    if dtype.hasobject:
        raise SchemaError("it holds Python objects, and tensoryard never unpickles; save numbers or strings")


def parsed_npy(data: bytes) -> np.ndarray:
    layout = npy_layout(io.BytesIO(data), len(data))
    _refuse_objects(layout.dtype)
    return np.ndarray(layout.shape, layout.dtype, data, layout.start, order="F" if layout.is_fortran else "C")


class _Column(NamedTuple):
    file: File
    layout: _ArrayLayout
    member: str = ""  # Of a zip.
    part: str | None = None  # Of a structured array.
    torch_only: DType | None = None  # If NumPy has no such dtype.

    def field(self) -> Field:
        _refuse_objects(self.layout.dtype)
        if not self.layout.shape:
            raise SchemaError("it is one value, not one for each record; leave it out with fields=")
        dtype = self.layout.dtype[self.part] if self.part else self.layout.dtype
        shape = self.layout.shape[1:] + dtype.shape
        if dtype.kind in "US" and not shape:
            return Text() if dtype.kind == "U" else Bytes()
        return Array(self.torch_only.name if self.torch_only else dtype.base, shape)

    def values(self, rows: np.ndarray) -> Any:
        rows = rows[self.part] if self.part else rows
        rows = rows.astype(rows.dtype.newbyteorder("="), copy=False)
        return self.torch_only.tensor(rows) if self.torch_only else rows


def _columns(name: str, column: _Column) -> dict[str, _Column]:
    parts = column.layout.dtype.names
    return {name: column} if not parts else {part: column._replace(part=part) for part in parts}


class _ArraysShard(Shard):
    def __init__(self, file: File, columns: Mapping[str, _Column]) -> None:
        super().__init__(file)
        self.columns = self._columns = columns
        lengths = {column.layout.shape[:1] for column in columns.values()}
        self.count = next(iter(lengths.pop()), None) if len(lengths) == 1 else None

    def _fields(self, names: Sequence[str]) -> Schema:
        fields = {}
        for name in names:
            with naming(f"array {name!r}"):
                fields[name] = self._columns[name].field()
        lengths = {name: self._columns[name].layout.shape[0] for name in names}
        if len(set(lengths.values())) > 1:
            raise SchemaError(
                f"the arrays differ in their first dimension: {lengths!r:.300}; choose some with fields="
            )
        return fields

    def fields(self, choices: Choices) -> Mapping[str, Field | None]:
        wanted = [name for name in self._columns if name in (choices.wanted or self._columns)]
        if not choices.wanted and len(wanted) >= _MANY_ARRAYS and len(wanted) > (self.count or len(wanted)):
            raise SchemaError(
                f"it would give {self.count} records of {len(wanted)} fields; if each array is a sample, "
                "pass an iterable of the arrays, and else name the fields with fields="
            )
        return dict.fromkeys(self._columns) | self._fields(wanted)

    def check(self, schema: Schema) -> None:
        super().check(schema)
        self._fields(self._among(schema))

    def _among(self, names: Iterable[str]) -> list[str]:
        """Those that the file has. If it has none, all of its own, since something must count the records."""
        return [name for name in names if name in self._columns] or list(self._columns)

    def _extent(self, names: Iterable[str]) -> tuple[int, int]:
        layouts = [self._columns[name].layout for name in self._among(names)]
        return layouts[0].shape[0], sum(layout.size for layout in layouts)

    def spans(self, schema: Schema, piece_bytes: int) -> Iterator[range]:
        scattered = any(self._columns[name].layout.is_fortran for name in self._among(schema))
        return even_spans(*self._extent(schema), PIECE_BYTES if scattered else piece_bytes)

    def read(self, span: range, sink: Sink) -> None:
        columns = {name: self._columns[name] for name in columns_to_read(self._columns, sink)}
        scattered = any(column.layout.is_fortran for column in columns.values())
        size = len(span) * sum(column.layout.row_bytes for column in columns.values())
        for batch in even_spans(len(span), size, size if scattered else BATCH_BYTES):
            rows = span[batch.start : batch.stop]
            values = {name: column.values(_read_rows(column, rows)) for name, column in columns.items()}
            sink.put_columns(f"{self.name}, row", rows, values)


def _read_rows(column: _Column, span: range) -> np.ndarray:
    file, layout = column.file, column.layout
    if not layout.is_fortran or not layout.size:
        data = file.read(layout.start + span.start * layout.row_bytes, len(span) * layout.row_bytes)
    else:  # Each element of a row lies in a run of its own.
        width = layout.dtype.itemsize
        starts = range(layout.start + span.start * width, layout.start + layout.size, layout.shape[0] * width)
        data = np.concatenate(file.read_spans(starts, [len(span) * width] * len(starts)))
    return layout.rows(data, len(span))


def npy_source(files: Sequence[File], choices: Choices) -> Source:
    """Files with different names are fields; those that differ in a number or a folder are shards."""
    shards: dict[Any, dict[str, File]] = defaultdict(dict)
    for file in files:
        stem = os.path.splitext(os.path.basename(file.name))[0]
        numbers = tuple(re.findall(r"\d+", stem))
        shards[os.path.dirname(file.name), numbers][re.sub(r"[-_.]?\d+", "", stem).strip("-_.")] = file
    names = {frozenset(shard) for shard in shards.values()}
    uses = Counter(name for shard in shards.values() for name in shard)
    has_gaps = len(names) > 1 and any(uses[name] > 1 for shard in names if len(shard) > 1 for name in shard)
    if len(names) > 1 and not has_gaps:
        shards = {None: {os.path.splitext(file.name)[0]: file for file in files}}
    elif len(uses) == 1:
        shards = {file.name: {"data": file} for file in files}
    if sum(map(len, shards.values())) != len(files):
        raise _unclear(files[0])
    if has_gaps:
        _add_missing(shards)
    # A shard goes by the name of its missing or empty file, if it has one.
    by_first = {min(shard.values(), key=lambda file: file.size > 0): shard for shard in shards.values()}
    return ShardSource(".npy files", partial(_npy_shard, by_first), list(by_first), choices, files)


def _unclear(file: File) -> ValueError:
    return ValueError(f"cannot tell the fields from names like {file.name}; pass a narrower glob")


def _add_missing(shards: Mapping[tuple[str, tuple[str, ...]], dict[str, File]]) -> None:
    """Give each shard the files that it lacks, named like those of the fullest one."""
    (_, its_numbers), fullest = max(shards.items(), key=lambda item: len(item[1]))
    for (folder, numbers), shard in shards.items():
        if len(numbers) != len(its_numbers) or not shard.keys() <= fullest.keys():
            raise _unclear(next(iter(shard.values())))
        for name in sorted(fullest.keys() - shard.keys()):
            words = re.split(r"(\d+)", os.path.basename(fullest[name].name))
            words[1::2] = numbers
            shard[name] = File(fullest[name].storage, os.path.join(folder, "".join(words)), 0)


def _npy_shard(shards: Mapping[File, Mapping[str, File]], first: File) -> Shard:
    columns: dict[str, _Column] = {}
    for name, file in shards[first].items():
        with file.open(small_reads=True) as stream:
            try:
                columns |= _columns(name, _Column(file, npy_layout(stream, file.size)))
            except CorruptError as error:
                raise error if file is first else CorruptError(f"beside it, {file.name}: {error}") from None
    return _ArraysShard(first, columns)


class NpzShard(_ArraysShard):
    """Read from start to end in one piece, which its checksums and its compression need."""

    def __init__(self, file: File) -> None:
        columns = {}
        with file.open(small_reads=True) as stream, reading(".npz file"), zipfile.ZipFile(stream) as archive:
            for entry in archive.infolist():
                with archive.open(entry) as member:
                    column = _Column(file, npy_layout(member, entry.file_size), entry.filename)
                columns[entry.filename.removesuffix(".npy")] = column
        super().__init__(file, _columns(*columns.popitem()) if len(columns) == 1 else columns)

    def check(self, schema: Schema) -> None:
        super().check(schema)
        for name in self._among(schema):
            if (layout := self._columns[name].layout).is_fortran and layout.size > MOST_FORTRAN_NPZ_BYTES:
                raise SchemaError(
                    f"array {name!r} is in Fortran order and over 1 GiB; save it as a .npy file"
                )

    def spans(self, schema: Schema, piece_bytes: int) -> Iterator[range]:
        yield range(self._extent(schema)[0])

    def read(self, span: range, sink: Sink) -> None:
        with ExitStack() as stack:
            names = columns_to_read(self._columns, sink)
            readers = {name: self._batches(self._columns[name], sink.schema) for name in names}
            for reader in readers.values():
                stack.callback(reader.close)
            for rows in even_spans(*self._extent(sink.schema), BATCH_BYTES):
                sink.put_columns(f"{self.name}, row", rows, {name: next(readers[name]) for name in readers})

    def _batches(self, column: _Column, schema: Schema) -> Generator[Any, None, None]:
        """Each array has a handle of its own, or they would undo each other's buffering."""
        layout = column.layout
        with self.file.open() as file, reading(".npz file", ChecksumError), zipfile.ZipFile(file) as archive:
            member = archive.open(column.member)
            member.read(layout.start)
            whole = layout.rows(member.read(), layout.shape[0]) if layout.is_fortran else None
            for rows in even_spans(*self._extent(schema), BATCH_BYTES):
                if whole is None:
                    yield column.values(layout.rows(member.read(len(rows) * layout.row_bytes), len(rows)))
                else:
                    yield column.values(whole[rows.start : rows.stop])


def safetensors_shard(file: File) -> Shard:
    header, columns = read_header(file), {}
    for name, tensor in header.tensors.items():
        if (dtype := dtype_of_code(tensor.code)) is None:
            raise SchemaError(f"array {name!r} has the dtype {tensor.code}, which cannot be stored")
        layout = _ArrayLayout(tuple(tensor.shape), False, dtype.carrier, header.size + tensor.start)
        columns[name] = _Column(file, layout, torch_only=None if dtype.in_numpy else dtype)
    return _ArraysShard(file, columns)
