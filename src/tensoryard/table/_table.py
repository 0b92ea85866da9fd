"""Reading a table, and views of tables."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from tensoryard.errors import MismatchError
from tensoryard.fields import SAMPLE_IDS, Array, Field, Schema, chosen_fields, schema_difference
from tensoryard.format import Manifest, Output, PartEntry, read_manifest
from tensoryard.image import UnreadableSample
from tensoryard.storage import Location, Storage, open_storage
from tensoryard.table._catalog import stored_schema
from tensoryard.table._ids import Ids, checked_id, checked_ids
from tensoryard.table._reader import Reader
from tensoryard.table._records import RecordDecoder, Records
from tensoryard.table._stored import Stored
from tensoryard.table._views import Chained, Joined, Selected

_IDS_NAMED_IN_ERRORS = 10


class Table(torch.utils.data.Dataset[dict[str, Any]]):
    """An unchanging snapshot of records, made by `ty.open`, a writer or `ty.pack`.

    Every value that it returns is checked, and is the caller's to keep or change.
    """

    def __init__(
        self,
        records: Records,
        schema: Schema,
        metadata: dict[str, Any],
        sample_ids: np.ndarray | None = None,
        gathered: tuple[Stored, int] | None = None,
    ) -> None:
        self._records, self._schema, self._metadata = records, schema, metadata
        self._length, self._decoder = len(records), RecordDecoder(schema)
        self._reader, self._sample_ids = Reader(records, schema), sample_ids
        self._gathered = gathered  # The records as the ranks put them, and the number of ranks.

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"Table({self._length} records, {self._schema})"

    @property
    def schema(self) -> dict[str, Field]:
        return dict(self._schema)

    @property
    def metadata(self) -> dict[str, Any]:
        return self._metadata

    @property
    def ids(self) -> torch.Tensor | None:
        """Each record's sample id, if the table was gathered with ids; otherwise None."""
        return None if self._sample_ids is None else torch.from_numpy(self._sample_ids.copy())

    def __getitem__(self, record_id: int) -> dict[str, Any]:
        if type(record_id) is not int or not 0 <= record_id < self._length:
            record_id = checked_id(record_id, self._length)
        return self._decoder.decode(self._records.read(record_id), record_id)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(self._length))

    def take(self, ids: Ids, fields: Iterable[str] | None = None, decode: bool = True) -> dict[str, Any]:
        """The records `ids` as a dict of columns. With `decode=False`, images are their stored bytes."""
        rows, output = checked_ids(ids, self._length), Output(threads=torch.get_num_threads())
        columns = {}
        for name, lazy in self._reader.lazy_columns(chosen_fields(self._schema, fields), rows).items():
            try:
                columns[name] = lazy.decode(output) if decode else lazy.stored(output)
            except UnreadableSample as error:
                raise error.of_record(name, rows) from None
        return columns

    def select(self, ids: Ids) -> Table:
        """A view of the records `ids`, in that order; they may repeat."""
        rows = checked_ids(ids, self._length)
        sample_ids = None if self._sample_ids is None else self._sample_ids[rows]
        return Table(Selected(self._records, rows), self._schema, self._metadata, sample_ids)

    def with_columns(self, other: Table) -> Table:
        """A view with the fields of both. A gathered table's records are matched by their sample ids."""
        if shared := [name for name in other._schema if name in self._schema]:
            raise MismatchError(f"both tables have the fields {shared}; names must differ")
        records = other._records
        if other._sample_ids is not None and not np.array_equal(other._sample_ids, self._sample_ids):  # type: ignore[arg-type]
            wanted = np.arange(self._length) if self._sample_ids is None else self._sample_ids
            records = Selected(records, _rows_of_samples(other._sample_ids, wanted))
        elif other._sample_ids is None and self._sample_ids is not None:
            records = Selected(records, _checked_samples(self._sample_ids, len(other)))
        elif len(other) != self._length:
            raise MismatchError(
                f"the tables have {self._length} and {len(other)} records; they must be equal"
            )
        schema, metadata = {**self._schema, **other._schema}, {**other._metadata, **self._metadata}
        return Table(Joined(self._records, records), schema, metadata, self._sample_ids)

    def of_rank(self, rank: int) -> Table:
        """What one rank put into a gathered table, in its order."""
        if self._gathered is None:
            raise ValueError("only a table that a RankWriter gathered has ranks")
        stored, ranks = self._gathered
        if not 0 <= rank < ranks:
            raise IndexError(f"rank {rank} is out of range for {ranks} ranks")
        parts = [entry for entry in stored.entries if entry.get("rank") == rank]
        sample_ids = None if self._sample_ids is None else _stored_sample_ids(stored.storage, parts)
        return Table(Stored(stored.storage, self._schema, parts), self._schema, self._metadata, sample_ids)

    def verify(self) -> None:
        """Read every stored byte afresh; raise CorruptError, naming the file, if one has changed."""
        for source in self._reader.sources():
            source.verify()


def reader_of(table: Table) -> Reader:
    return table._reader


def with_schema(table: Table, schema: Schema) -> Table:
    """The same stored bytes under fields that differ only in what they promise, such as an image's size."""
    return Table(table._records, schema, table._metadata, table._sample_ids)


def _rows_of_samples(present: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    samples, rows, counts = np.unique(present, return_index=True, return_counts=True)
    faults = {
        "missing": np.setdiff1d(wanted, samples),
        "repeated": samples[counts > 1],
        "not in the first table": np.setdiff1d(samples, wanted),
    }
    named = [
        f"{len(ids)} {fault}: {ids[:_IDS_NAMED_IN_ERRORS].tolist()}"
        for fault, ids in faults.items()
        if len(ids)
    ]
    if named:
        raise MismatchError(f"each sample needs exactly one record, but of the sample ids {'; '.join(named)}")
    return rows[np.searchsorted(samples, wanted)]


def _checked_samples(sample_ids: np.ndarray, length: int) -> np.ndarray:
    if len(outside := np.unique(sample_ids[(sample_ids < 0) | (sample_ids >= length)])):
        raise MismatchError(
            f"each record is paired with the sample that its id names, but {len(outside)} ids are out of "
            f"range for {length} samples: {outside[:_IDS_NAMED_IN_ERRORS].tolist()}; pass the whole dataset"
        )
    return sample_ids


def _stored_sample_ids(storage: Storage, parts: Sequence[PartEntry]) -> np.ndarray:
    stored = Stored(storage, {SAMPLE_IDS.name: Array("int64")}, parts)
    return stored.find([SAMPLE_IDS], np.arange(len(stored)))[0].gather(np.empty(len(stored), np.int64))


def table_of(storage: Storage, manifest: Manifest) -> Table:
    schema, content = stored_schema(storage, manifest), manifest.content
    stored, metadata = Stored(storage, schema, manifest.parts), copy.deepcopy(content["metadata"])
    gathered = (stored, content["ranks"]) if "ranks" in content else None
    if not content.get("ids"):
        return Table(stored, schema, metadata, gathered=gathered)
    sample_ids = _stored_sample_ids(storage, manifest.parts)
    rows = np.argsort(sample_ids, kind="stable")
    return Table(Selected(stored, rows), schema, metadata, sample_ids[rows], gathered)


def open(path: Location) -> Table:
    """The table at `path` as of its newest commit. Later commits do not change the result."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"expected a table's path, got {type(path).__name__}; ty.pack makes a table of a dataset"
        )
    storage = open_storage(path)
    return table_of(storage, read_manifest(storage))


def concat(tables: Iterable[Table]) -> Table:
    """A view of tables with one schema, one after the other."""
    tables = list(tables)
    if not tables:
        raise ValueError("concat needs at least one table")
    first, metadata = tables[0], {}
    for number, table in reversed(list(enumerate(tables))):
        if difference := schema_difference(first._schema, table._schema):
            raise MismatchError(f"tables 0 and {number} have different schemas: {difference}")
        classes = [each._metadata.get("classes") for each in (first, table)]
        if None not in classes and classes[0] != classes[1]:
            raise MismatchError(
                f"tables 0 and {number} have different classes, so their labels would be mixed up"
            )
        metadata.update(table._metadata)
    with_ids = [table._sample_ids for table in tables if table._sample_ids is not None]
    sample_ids = np.concatenate(with_ids) if len(with_ids) == len(tables) else None
    return Table(Chained([table._records for table in tables]), first._schema, metadata, sample_ids)
