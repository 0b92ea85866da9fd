"""A table as one Parquet or .npz file."""

from __future__ import annotations

import io
import math
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from tensoryard.errors import SchemaError
from tensoryard.fields import Field, Text, import_pyarrow, in_numpy
from tensoryard.storage import Repeatable, Storage
from tensoryard.table import Table, in_chunks, reader_of

_BATCH_BYTES, _MOST_RECORDS = 16 << 20, 1 << 16
_COPY_BYTES = 8 << 20
_IDS = "ids"  # The column for a gathered table's sample ids.
# A member's name that an unzip would take out of its folder, or that the archive would change.
_LEAVES_FOLDER = re.compile(r"^/|^[A-Za-z]:|(^|/)\.\./|[\\\0]")


class ExportedTable(NamedTuple):
    records: int
    columns: list[str]
    bytes: int


class _NpyColumn(NamedTuple):
    dtype: np.dtype
    shape: tuple[Any, ...]  # Of one record's value.
    read: Callable[[np.ndarray], np.ndarray]


def export_table(table: Table, storage: Storage, name: str) -> ExportedTable:
    columns = [*([_IDS] if table.ids is not None else []), *table.schema]
    if columns.count(_IDS) > 1:
        raise SchemaError(f"the table has sample ids, and a field named {_IDS!r} too; rename the field")
    # Both formats need to seek or have no size in advance, and the file must appear whole or not at all.
    with tempfile.TemporaryFile() as file:
        TABLE_WRITERS[name[name.rindex(".") :]](table, file)
        size = file.seek(0, io.SEEK_END)

        def pieces() -> Iterator[bytes]:
            file.seek(0)
            return iter(partial(file.read, _COPY_BYTES), b"")

        storage.write(name, Repeatable(pieces), size)
    return ExportedTable(len(table), columns, size)


def _batches(table: Table, names: Iterable[str]) -> Iterator[np.ndarray]:
    """The ids in order, cut so that these fields take about _BATCH_BYTES, or hold one record."""
    reader, schema = reader_of(table), table.schema
    for rows in in_chunks(len(table), _MOST_RECORDS):
        sizes = np.zeros(rows.stop - rows.start, np.int64)
        for name in names:
            sizes += schema[name].value_bytes(reader.outline(name, rows))
        firsts = np.flatnonzero(np.diff(sizes.cumsum() // _BATCH_BYTES, prepend=-1))
        for start, stop in pairwise([*(firsts + rows.start).tolist(), rows.stop]):
            yield np.arange(start, stop)


def _write_npz(table: Table, file: IO[bytes]) -> None:
    arrays = {}
    if (ids := table.ids) is not None:
        arrays[_IDS] = _NpyColumn(np.dtype(np.int64), (), ids.numpy().__getitem__)
    for name, field in table.schema.items():
        arrays[name] = _npy_column(table, name, field)
    with zipfile.ZipFile(file, "w") as archive:
        for name, (dtype, shape, read) in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = {"descr": dtype.str, "fortran_order": False, "shape": (len(table), *shape)}
                np.lib.format.write_array_header_1_0(member, header)
                at_a_time = _BATCH_BYTES // max(math.prod(shape) * dtype.itemsize, 1)
                for rows in in_chunks(len(table), min(max(at_a_time, 1), _MOST_RECORDS)):
                    member.write(read(np.arange(rows.start, rows.stop)).tobytes())


def _npy_column(table: Table, name: str, field: Field) -> _NpyColumn:
    def read(rows: np.ndarray) -> Any:
        return table.take(rows, [name])[name]

    if _LEAVES_FOLDER.search(name):
        raise SchemaError(
            f"the field {name!r} would be a path in the .npz archive; export to .parquet, or export "
            f"table.rename({{{name!r}: ...}})"
        )
    if isinstance(field, Text):  # NumPy's text has one width, which takes a pass to find.
        width = max((max(map(len, read(rows))) for rows in _batches(table, [name])), default=1)
        text = np.dtype(f"U{max(width, 1)}")
        return _NpyColumn(text, (), lambda rows: np.array(read(rows), text))
    shape, dtype = field.decoded_shape, field.decoded_dtype
    if shape is None or dtype is None or None in shape:
        raise SchemaError(
            f"{name!r} is {field!r}, and .npz holds only text and arrays of one shape; "
            f"export to .parquet, or export table.drop([{name!r}])"
        )
    stored = in_numpy(torch.empty(0, dtype=dtype.in_torch)).dtype
    return _NpyColumn(stored, shape, lambda rows: in_numpy(read(rows)))


def _write_parquet(table: Table, file: IO[bytes]) -> None:
    pa, reader, ids = import_pyarrow(), reader_of(table), table.ids
    import pyarrow.parquet as pq

    def record_batch(rows: np.ndarray) -> Any:
        columns = {} if ids is None else {_IDS: pa.array(ids.numpy()[rows])}
        for name, column in reader.lazy_columns(reader.schema, rows).items():
            try:
                columns[name] = column.field.to_arrow(column)
            except (pa.ArrowNotImplementedError, UnicodeError) as error:
                raise SchemaError(f"Parquet cannot hold {name!r} ({error}); export to .npz") from None
        return pa.table(columns)

    with pq.ParquetWriter(file, record_batch(np.arange(0)).schema) as writer:
        for rows in _batches(table, reader.schema):
            writer.write_table(record_batch(rows))


TABLE_WRITERS = {".parquet": _write_parquet, ".npz": _write_npz}
