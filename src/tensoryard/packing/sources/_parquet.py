"""Parquet files, cut into pieces between row groups. Importing this needs pyarrow."""

from __future__ import annotations

import math
import posixpath
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import accumulate
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from tensoryard.errors import CorruptError, SchemaError
from tensoryard.fields import Array, Field, Schema
from tensoryard.packing.sources._arrow import BatchPacker, arrow_fields, class_metadata, features_of
from tensoryard.packing.sources._shards import Shard, ShardSource, check_fields, reading
from tensoryard.packing.sources._sink import Sink
from tensoryard.packing.sources._source import BATCH_BYTES, Choices, Source
from tensoryard.storage import File, joined

_MOST_ROWS_IN_A_BATCH = 1 << 16
_ROWS_TO_SAMPLE = 1024
_BUFFER_BYTES = 1 << 20  # Without a buffer, pyarrow reads a row group's whole column at once.
_PARTITION = re.compile(r"(?:^|(?<=/))([^/=]+)=([^/]*)/")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def parquet_source(files: Sequence[File], choices: Choices) -> Source:
    """Folders named like label=0 are Hive partitions: columns that the files themselves lack."""
    texts = {file.name: dict(_PARTITION.findall(file.name)) for file in files}
    cells = [cell for partition in texts.values() for cell in partition.items()]
    worded = {key for key, text in cells if text != _NULL_PARTITION and not _INTEGER.fullmatch(text)}

    def value(key: str, text: str) -> Any:
        plain = None if text == _NULL_PARTITION else unquote(text) if key in worded else int(text)
        return pa.scalar(plain, pa.string() if key in worded else pa.int64())

    def open_shard(file: File) -> Shard:
        return ParquetShard(file, {unquote(key): value(key, text) for key, text in texts[file.name].items()})

    return ShardSource(open_shard, files, choices)


class ParquetShard(Shard):
    def __init__(self, file: File, partition: Mapping[str, Any]) -> None:
        super().__init__(file)
        with self._opened(small_reads=True) as parquet:
            groups = [parquet.metadata.row_group(number) for number in range(parquet.num_row_groups)]
            self._names, self._features = parquet.schema_arrow.names, features_of(parquet.schema_arrow)
            self._first_rows = [0, *accumulate(group.num_rows for group in groups)]
            self._sizes = [_decoded_size(group) for group in groups]
        self.count = self._first_rows[-1]
        self._partition = {name: value for name, value in partition.items() if name not in self._names}
        self._names += self._partition
        if len(set(self._names)) < len(self._names):
            raise SchemaError(f"two of its columns have the same name: {self._names}")

    @contextmanager
    def _opened(self, small_reads: bool = False) -> Iterator[Any]:
        with self.file.open(small_reads) as stream:
            with reading("Parquet file"):
                parquet = pq.ParquetFile(
                    stream, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
                )
            yield parquet

    def _batches(
        self, parquet: Any, group: int, names: Sequence[str], most_rows: int = _MOST_ROWS_IN_A_BATCH
    ) -> Generator[Any, None, None]:
        count = self._first_rows[group + 1] - self._first_rows[group]
        rows = min(max(1, BATCH_BYTES * count // max(self._sizes[group], 1)), most_rows)
        stored = [name for name in names if name not in self._partition]
        with reading("Parquet file"):
            for batch in parquet.iter_batches(rows, [group], stored, use_threads=False) if count else ():
                yield self._with_partition(batch)

    def _with_partition(self, batch: Any) -> Any:
        added = [pa.repeat(value, len(batch)) for value in self._partition.values()]
        names = [*batch.schema.names, *self._partition]
        return type(batch).from_arrays([*batch.columns, *added], names) if added else batch

    def metadata(self) -> dict[str, Any]:
        return class_metadata(self._features)

    def fields(self, choices: Choices) -> Mapping[str, Field | None]:
        wanted = [name for name in self._names if name in (choices.wanted or self._names)]
        with self._opened(small_reads=True) as parquet:
            groups = (self._batches(parquet, n, wanted, _ROWS_TO_SAMPLE) for n in range(len(self._sizes)))
            empty = self._with_partition(pa.Table.from_batches([], parquet.schema_arrow))
            sample = next((batch for group in groups for batch in group), empty)
            fields = arrow_fields(sample.select(wanted), self._features)
            for name, field in fields.items():
                is_list = isinstance(field, Array) and field.shape and None not in field.shape
                if is_list and not hasattr(sample.column(name).type, "list_size"):
                    fields[name] = _checked_against_counts(field, name, parquet.metadata)  # type: ignore[arg-type]
        return dict.fromkeys(self._names) | fields

    def reads_columns(self, schema: Schema) -> bool:
        return all(
            isinstance(field, Array) and (None not in field.shape or field.shape == (None,))
            for field in schema.values()
        )

    def check(self, schema: Schema, all_fields: bool) -> None:
        check_fields(self._names, schema, all_fields)

    def spans(self, schema: Schema, piece_bytes: int) -> Iterator[range]:
        start = filled = 0
        for group, size in enumerate(self._sizes):
            if filled and filled + size > piece_bytes:
                yield range(start, group)
                start, filled = group, 0
            filled += size
        yield range(start, len(self._sizes))

    def read(self, span: range, sink: Sink, all_fields: bool) -> None:
        folder = posixpath.dirname(self.file.where)
        packer = BatchPacker(sink, f"{self.name}, row", [folder, joined(folder, "..")])  # Above data/.
        with self._opened() as parquet:
            for group in span:
                row, stop = self._first_rows[group : group + 2]
                try:
                    with closing(self._batches(parquet, group, list(sink.schema))) as batches:
                        for batch in batches:
                            packer.put(batch, row)
                            row += len(batch)
                    if row < stop:
                        raise CorruptError("the Parquet file is damaged: a row group ends early")
                except CorruptError as error:
                    sink.reject(f"{self.name}, rows {row} to {stop - 1}", error)


def _decoded_size(group: Any) -> int:
    """Repeated numbers take almost no room in the file, and their full width once read."""
    columns = map(group.column, range(group.num_columns))
    return sum(max(column.total_uncompressed_size, 4 * column.num_values) for column in columns)


def _checked_against_counts(field: Array, name: str, footer: Any) -> Array:
    """The sample's lists had one length. The footer's counts of values tell if that can hold for all."""
    paths = [footer.schema.column(number).path for number in range(footer.num_columns)]
    leaf = next(number for number, path in enumerate(paths) if path.startswith(name + "."))
    groups = map(footer.row_group, range(footer.num_row_groups))
    size = math.prod(field.shape)  # type: ignore[arg-type]
    if all(group.column(leaf).num_values == size * group.num_rows for group in groups):
        return field
    return Array(field.dtype, (None, *field.shape[1:]))
