"""A table as one Parquet or .npz file."""

from __future__ import annotations

import io
import json
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np
import PIL.Image
import torch

from tensoryard.errors import SchemaError
from tensoryard.fields import Bytes, Field, Json, Text
from tensoryard.storage import Repeatable, Storage
from tensoryard.table import Table

_BATCH_BYTES, _MOST_RECORDS = 16 << 20, 1 << 16
_COPY_BYTES = 8 << 20
_IDS = "ids"  # The column for a gathered table's sample ids.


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


def _batches(table: Table, convert: Callable[[np.ndarray], Any]) -> Iterator[Any]:
    """Convert the records in order, in batches that grow or shrink to about _BATCH_BYTES."""
    start, count = 0, 1
    while start < len(table):
        batch = convert(np.arange(start, min(start + count, len(table))))
        yield batch
        start += count
        count = max(min(count * _BATCH_BYTES // max(batch.nbytes, 1), 4 * count, _MOST_RECORDS), 1)


def _in_numpy(values: torch.Tensor) -> np.ndarray:
    """bfloat16 and float8, which NumPy and Parquet lack, become float32, which holds them exactly."""
    is_foreign = values.is_floating_point() and values.itemsize < 4 and values.dtype != torch.float16
    return (values.float() if is_foreign else values).numpy()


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
                for batch in _batches(table, read):
                    member.write(batch.tobytes())


def _npy_column(table: Table, name: str, field: Field) -> _NpyColumn:
    def read(rows: np.ndarray) -> Any:
        return table.take(rows, [name])[name]

    if isinstance(field, Text):  # NumPy's text has one width, which takes a pass to find.
        batches = _batches(table, lambda rows: np.array(read(rows)))
        text = max(
            (batch.dtype for batch in batches), key=lambda dtype: dtype.itemsize, default=np.dtype("U1")
        )
        return _NpyColumn(text, (), lambda rows: np.array(read(rows), text))
    shape = field.decoded_shape
    if shape is None or None in shape:
        raise SchemaError(
            f"{name!r} is {field!r}, and .npz holds only text and arrays of one shape; "
            f"export to .parquet, or export table.drop([{name!r}])"
        )
    dtype = _in_numpy(torch.empty(0, dtype=getattr(field, "dtype", torch.uint8))).dtype
    return _NpyColumn(dtype, shape, lambda rows: _in_numpy(read(rows)))


def _write_parquet(table: Table, file: IO[bytes]) -> None:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError as error:
        raise ImportError("exporting to Parquet needs pyarrow: pip install pyarrow") from error
    ids = table.ids

    def record_batch(rows: np.ndarray) -> Any:
        columns = {} if ids is None else {_IDS: pa.array(ids.numpy()[rows])}
        for name, field in table.schema.items():
            try:
                columns[name] = _arrow_column(pa, table, name, field, rows)
            except (pa.ArrowNotImplementedError, UnicodeError) as error:
                raise SchemaError(f"Parquet cannot hold {name!r} ({error}); export to .npz") from None
        return pa.table(columns)

    with pq.ParquetWriter(file, record_batch(np.arange(0)).schema) as writer:
        for batch in _batches(table, record_batch):
            writer.write_table(batch)


def _arrow_column(pa: Any, table: Table, name: str, field: Field, rows: np.ndarray) -> Any:
    if field.is_picture:  # As Hugging Face's datasets store one.
        stored = table.take(rows, [name], decode=False)[name]
        files = [{"bytes": _image_file(data, table, name, row)} for data, row in zip(stored, rows)]
        return pa.array(files, pa.struct({"bytes": pa.binary(), "path": pa.string()}))
    values = table.take(rows, [name])[name]
    if isinstance(field, Text | Json):
        return pa.array(values if isinstance(field, Text) else [*map(json.dumps, values)], pa.string())
    if isinstance(field, Bytes):
        return pa.array(values, pa.binary())
    shape = field.decoded_shape or ()
    if isinstance(values, torch.Tensor):
        flat, shapes = values.reshape(-1), np.tile(np.array(values.shape[1:], np.int64), (len(rows), 1))
    else:
        empty = torch.empty(0, dtype=getattr(field, "dtype", torch.uint8))
        flat = torch.cat([empty, *(value.reshape(-1) for value in values)])
        shapes = np.array([value.shape for value in values], np.int64).reshape(len(rows), len(shape))
    column = pa.array(_in_numpy(flat))
    for dim in reversed(range(len(shape))):  # Lists of lists, from the innermost on.
        lengths = np.repeat(shapes[:, dim], shapes[:, :dim].prod(1))
        if shape[dim]:
            column = pa.FixedSizeListArray.from_arrays(column, shape[dim])
        else:
            column = pa.ListArray.from_arrays(
                np.concatenate([[0], lengths.cumsum()]).astype(np.int32), column
            )
    return column


def _image_file(stored: bytes, table: Table, name: str, row: int) -> bytes:
    """A JPEG goes as it is. Anything else, raw pixels included, becomes a PNG of what the table gives."""
    if stored.startswith(b"\xff\xd8\xff") and stored.endswith(b"\xff\xd9"):
        return stored
    pixels = table.take([row], [name])[name][0].permute(1, 2, 0).numpy()
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


TABLE_WRITERS = {".parquet": _write_parquet, ".npz": _write_npz}
