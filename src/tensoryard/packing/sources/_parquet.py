"""Parquet files, cut into pieces between row groups. Importing this needs pyarrow."""

from __future__ import annotations

import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import accumulate
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tensoryard.errors import CorruptError, SchemaError
from tensoryard.fields import Array, Field, Optional, Schema, required
from tensoryard.packing.sources._arrow import BatchPacker, arrow_fields, class_metadata, features_of
from tensoryard.packing.sources._parquet_places import PlainValues
from tensoryard.packing.sources._shards import Shard, ShardSource, columns_to_read, reading
from tensoryard.packing.sources._sink import RewritingSink, Sink
from tensoryard.packing.sources._source import BATCH_BYTES, Choices, Source
from tensoryard.packing.sources._values import nullable
from tensoryard.storage import File, joined

_MOST_ROWS_IN_A_BATCH = 1 << 16
_ROWS_TO_SAMPLE = 1024
_GROUPS_TO_SEARCH = 4  # For null rows, where the footer cannot tell them from empty lists.
_MOST_MICROSECONDS = 2**63 // 1000 - 1  # That nanoseconds can hold.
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
        return ParquetShard(
            file, {unquote(key): value(key, text) for key, text in texts[file.name].items()}, choices.in_place
        )

    return ShardSource("Parquet files", open_shard, files, choices)


class ParquetShard(Shard):
    def __init__(self, file: File, partition: Mapping[str, Any], in_place: bool) -> None:
        super().__init__(file)
        self._in_place = in_place
        with self._opened(small_reads=True) as parquet:
            groups = [parquet.metadata.row_group(number) for number in range(parquet.num_row_groups)]
            self._names, self._features = parquet.schema_arrow.names, features_of(parquet.schema_arrow)
            self._first_rows = [0, *accumulate(group.num_rows for group in groups)]
            self._sizes = [_decoded_size(group) for group in groups]
            self._int96 = [leaf.path for leaf in _leaves(parquet.metadata) if leaf.physical_type == "INT96"]
        self.count = self._first_rows[-1]
        self._partition = {name: value for name, value in partition.items() if name not in self._names}
        self._names += self._partition
        self.columns = self._names
        if len(set(self._names)) < len(self._names):
            raise SchemaError(f"two of its columns have the same name: {self._names}")

    @contextmanager
    def _opened(self, small_reads: bool = False, int96_unit: str = "us") -> Iterator[Any]:
        with self.file.open(small_reads) as stream:
            with reading("Parquet file"):
                parquet = pq.ParquetFile(
                    stream,
                    buffer_size=_BUFFER_BYTES,
                    pre_buffer=False,
                    page_checksum_verification=True,
                    coerce_int96_timestamp_unit=int96_unit,
                )
            yield parquet

    def _batches(
        self, parquet: Any, group: int, names: Sequence[str], most_rows: int = _MOST_ROWS_IN_A_BATCH
    ) -> Generator[Any, None, None]:
        count = self._first_rows[group + 1] - self._first_rows[group]
        rows = min(max(1, BATCH_BYTES * count // max(self._sizes[group], 1)), most_rows)
        rows = math.ceil(count / math.ceil(count / rows)) if count else rows  # No small batch at the end.
        stored = [name for name in names if name not in self._partition]
        with reading("Parquet file"):
            batches = parquet.iter_batches(rows, [group], stored, use_threads=False) if count else ()
            if dates := [name for name in stored if name in self._int96]:
                batches = self._with_exact_dates(batches, group, dates)
            for batch in batches:
                added = {name: value for name, value in self._partition.items() if name in names}
                yield _with_constants(batch, added)

    def _with_exact_dates(self, batches: Iterable[Any], group: int, names: Sequence[str]) -> Iterator[Any]:
        """As text. INT96 has nanoseconds, in which Arrow wraps around outside the years 1677 to 2262."""
        with self._opened(int96_unit="ns") as parquet:
            exact, start = parquet.read_row_group(group, names, use_threads=False), 0
        for batch in batches:
            columns = dict(zip(batch.schema.names, batch.columns))
            for name in names:
                fits = pc.less(pc.abs(columns[name].cast(pa.int64())), _MOST_MICROSECONDS)
                fine = exact.column(name).slice(start, len(batch)).combine_chunks()
                columns[name] = pc.if_else(fits, fine.cast(pa.string()), columns[name].cast(pa.string()))
            start += len(batch)
            yield pa.RecordBatch.from_pydict(columns)

    def metadata(self) -> dict[str, Any]:
        return class_metadata(self._features)

    def fields(self, choices: Choices) -> Mapping[str, Field | None]:
        wanted = [name for name in self._names if name in (choices.wanted or self._names)]
        with self._opened(small_reads=True) as parquet:
            groups = (self._batches(parquet, n, wanted, _ROWS_TO_SAMPLE) for n in range(len(self._sizes)))
            empty = _with_constants(pa.Table.from_batches([], parquet.schema_arrow), self._partition)
            sample = next((batch for group in groups for batch in group), empty)
            fields = arrow_fields(sample.select(wanted), self._features, choices.has_map)
            leaves: dict[str, dict[int, str]] = defaultdict(dict)
            for number, leaf in enumerate(_leaves(parquet.metadata)):
                leaves[_column_of(leaf.path, fields)][number] = leaf.path
            for name, inferred in fields.items():
                field = required(inferred)
                has_fixed_size = hasattr(sample.column(name).type, "list_size")
                if (
                    isinstance(field, Array)
                    and field.shape
                    and None not in field.shape
                    and not has_fixed_size
                ):
                    field = _checked_against_counts(field, min(leaves[name]), parquet.metadata)
                has_nulls = isinstance(inferred, Optional) or _has_null_rows(parquet, name, leaves[name])
                fields[name] = nullable(field) if has_nulls else field
        return dict.fromkeys(self._names) | fields

    def reads_columns(self, schema: Schema) -> bool:
        return all(
            isinstance(field, Array) and (None not in field.shape or field.shape == (None,))
            for field in schema.values()
        )

    def spans(self, schema: Schema, piece_bytes: int) -> Iterator[range]:
        start = filled = 0
        for group, size in enumerate(self._sizes):
            if filled and filled + size > piece_bytes:
                yield range(start, group)
                start, filled = group, 0
            filled += size
        yield range(start, len(self._sizes))

    def read(self, span: range, sink: Sink) -> None:
        folder = posixpath.dirname(self.file.where)
        places = PlainValues(self.file, sink.schema)
        target = RewritingSink(sink, sink.reading, places.located) if self._in_place else sink
        packer = BatchPacker(target, f"{self.name}, row", [folder, joined(folder, "..")])  # Above data/.
        with self._opened() as parquet:
            for group in span:
                places.enter(parquet.metadata.row_group(group))
                row, stop = self._first_rows[group : group + 2]
                try:
                    with closing(
                        self._batches(parquet, group, columns_to_read(self._names, sink))
                    ) as batches:
                        for batch in batches:
                            packer.put(batch, row)
                            row += len(batch)
                    if row < stop:
                        raise CorruptError("the Parquet file is damaged: a row group ends early")
                except CorruptError as error:
                    sink.reject(f"{self.name}, rows {row} to {stop - 1}", error)


def _with_constants(batch: Any, constants: Mapping[str, Any]) -> Any:
    added = [pa.repeat(value, len(batch)) for value in constants.values()]
    names = [*batch.schema.names, *constants]
    return type(batch).from_arrays([*batch.columns, *added], names) if added else batch


def _leaves(footer: Any) -> list[Any]:
    return [footer.schema.column(number) for number in range(footer.num_columns)]


def _column_of(path: str, names: Collection[str]) -> str:
    """A leaf's path begins with its column's name, which may have dots too."""
    while path and path not in names:
        path = path.rpartition(".")[0]
    return path


def _has_null_rows(parquet: Any, name: str, leaves: Mapping[int, str]) -> bool:
    """As far as the footer shows, which counts a null row in each of the column's `leaves`."""
    footer, searched = parquet.metadata, 0
    for group in range(footer.num_row_groups):
        chunks = {path: footer.row_group(group).column(number) for number, path in leaves.items()}
        counts = [chunk.statistics.null_count for chunk in chunks.values() if chunk.is_stats_set]
        if not chunks or 0 in counts:
            continue
        if counts and name in chunks:
            return True
        smallest = min(chunks, key=lambda path: chunks[path].total_compressed_size)
        if not counts and chunks[smallest].total_compressed_size > _BUFFER_BYTES:
            break  # Nothing speaks of nulls, and to look would take long.
        with reading("Parquet file"):
            batches = parquet.iter_batches(_ROWS_TO_SAMPLE, [group], [smallest], use_threads=False)
            if any(batch.column(0).null_count for batch in batches if batch.num_columns):
                return True
        if (searched := searched + 1) == _GROUPS_TO_SEARCH:
            break
    return False


def _decoded_size(group: Any) -> int:
    """Repeated numbers take almost no room in the file, and their full width once read."""
    columns = map(group.column, range(group.num_columns))
    return sum(max(column.total_uncompressed_size, 4 * column.num_values) for column in columns)


def _checked_against_counts(field: Array, leaf: int, footer: Any) -> Array:
    """The sample's lists had one length. The footer's counts of values tell if that can hold for all."""
    groups = map(footer.row_group, range(footer.num_row_groups))
    size = math.prod(field.shape)  # type: ignore[arg-type]
    if all(group.column(leaf).num_values == size * group.num_rows for group in groups):
        return field
    return Array(field.dtype, (None, *field.shape[1:]))
