"""Reading a table, and views of tables."""

from __future__ import annotations

import copy
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tensoryard.errors import MismatchError
from tensoryard.fields import (
    Field,
    Image,
    Schema,
    Strip,
    checked_schema,
    chosen_fields,
    common_schema,
    renamed,
    schema_difference,
    strips_as,
)
from tensoryard.format import Manifest, Output, read_manifest
from tensoryard.image import UnreadableSample
from tensoryard.storage import Location, Storage, open_storage, storage_opener
from tensoryard.table._by_rank import ByRank, by_rank_of, check_lined_up
from tensoryard.table._catalog import stored_schema
from tensoryard.table._chained import Chained
from tensoryard.table._ids import Ids, checked_id, checked_ids
from tensoryard.table._in_place import records_of
from tensoryard.table._notebook import RECORDS_SHOWN, as_html
from tensoryard.table._ranges import in_chunks
from tensoryard.table._reader import Reader
from tensoryard.table._records import RecordDecoder, Records
from tensoryard.table._sample_ids import BySampleId, checked_samples, rows_of_samples, stored_sample_ids
from tensoryard.table._split import split_ids
from tensoryard.table._stored import Stored
from tensoryard.table._views import Joined, Projected, Selected

PACKED_SEQUENCES = "packed_sequences"  # A key of the metadata, which every view and copy keeps.
MAX_VIEW_DEPTH = 100  # Reading and pickling recurse through the views.


class Table(torch.utils.data.Dataset[dict[str, Any]]):
    """An unchanging snapshot of records, made by `ty.open`, a writer or `ty.pack`.

    Every value that it returns is checked, and is the caller's to keep or change. Views, which `select`,
    `split`, `rename`, `drop` and `with_columns` return, are tables that copy no data.

        table = ty.open("animals")
        record = table[0]                    # A dict of values.
        columns = table.take([5, 2, 7])      # A dict of columns.
        train, val = table.split([0.9, 0.1])
    """

    def __init__(
        self,
        records: Records,
        schema: Schema,
        metadata: dict[str, Any],
        sample_ids: np.ndarray | Callable[[], np.ndarray] | None = None,
        gathered: tuple[Stored, int] | None = None,
        by_rank: ByRank = (),
    ) -> None:
        if records.depth > MAX_VIEW_DEPTH:
            raise ValueError(
                f"views may lie at most {MAX_VIEW_DEPTH} deep on one another; concat all tables in one call "
                "and select once, or store a view with ty.pack(view, path) and go on from that table"
            )
        self._by_rank = by_rank
        self._records, self._schema, self._metadata = records, schema, metadata
        self._length, self._reader = len(records), Reader(records, schema)
        self._decoder: RecordDecoder | None = None  # Made on first use, which most views never see.
        self._given_ids = sample_ids
        self._gathered = gathered  # The records as the ranks put them, and the number of ranks.

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"Table({self._length} records, {self._schema})"

    def _repr_html_(self) -> str:
        return as_html(self._length, self._schema, [self[i] for i in range(min(self._length, RECORDS_SHOWN))])

    @property
    def _sample_ids(self) -> np.ndarray | None:
        return self._given_ids() if callable(self._given_ids) else self._given_ids

    @property
    def schema(self) -> dict[str, Field]:
        """The fields, by name."""
        return dict(self._schema)

    @property
    def metadata(self) -> dict[str, Any]:
        """The JSON object that was stored with the table, such as {"classes": [...]}."""
        return self._metadata

    @property
    def ids(self) -> torch.Tensor | None:
        """Each record's sample id, if the table was gathered with ids; otherwise None."""
        return None if self._sample_ids is None else torch.from_numpy(self._sample_ids.copy())

    def __getitem__(self, record_id: int) -> dict[str, Any]:
        if type(record_id) is not int or not 0 <= record_id < self._length:
            record_id = checked_id(record_id, self._length)
        if self._decoder is None:
            self._decoder = RecordDecoder(self._schema)
        return self._decoder.decode(self._records.read(record_id), record_id)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(self._length))

    def take(self, ids: Ids, fields: Iterable[str] | None = None, decode: bool = True) -> dict[str, Any]:
        """The records `ids` as a dict of columns: `table.take([5, 2, 7], ["label"])["label"]`.

        Values of one shape are stacked, and others come as lists. `fields` are all by default. With
        `decode=False`, images are their stored bytes.
        """
        rows, output = checked_ids(ids, self._length), Output(threads=torch.get_num_threads())
        columns = {}
        for name, lazy in self._reader.lazy_columns(chosen_fields(self._schema, fields), rows).items():
            try:
                columns[name] = lazy.decode(output) if decode else lazy.stored(output)
            except UnreadableSample as error:
                raise error.of_record(name, rows) from None
        return columns

    def lengths(self, field: str) -> torch.Tensor:
        """Each record's length in `field`, as int64, without reading the values.

        That is an array's first variable dimension, the values of a list, or the bytes of text; for None it
        is 0. For example, `table.select(table.lengths("tokens") <= 4096)` leaves out long documents.
        """
        (name,) = chosen_fields(self._schema, [field])
        return torch.from_numpy(self._reader.lengths(name))

    def sizes(self, field: str) -> torch.Tensor:
        """The upright (height, width) of each image or mask, as int64 (records, 2), without reading pixels.

        For None it is (0, 0).
        """
        (name,) = chosen_fields(self._schema, [field])
        return torch.from_numpy(self._reader.sizes(name))

    def select(self, ids: Ids) -> Table:
        """A view of the records `ids`, in that order; they may repeat.

        `ids` may also be a slice, or a mask of one boolean for each record: `table.select(labels == 3)`.
        """
        rows = checked_ids(ids, self._length, masks=True)
        sample_ids = None if self._sample_ids is None else self._sample_ids[rows]
        return Table(Selected(self._records, rows), self._schema, self._metadata, sample_ids)

    def split(self, sizes: Sequence[float], seed: int = 0, stratify: str | None = None) -> list[Table]:
        """Views that share the records out at random, each in the table's order.

        `sizes` are fractions that add up to 1, or counts that add up to the length. With `stratify`, the name
        of a field of single numbers or text, each of its values is shared out in those proportions. The same
        arguments give the same views on every rank and in every release.

            train, val = table.split([0.9, 0.1], seed=0, stratify="label")
        """
        if self._metadata.get(PACKED_SEQUENCES) is True:
            raise ValueError(
                "these records are sequences, and a document may lie in several, so a split would put it on "
                "both sides; split the documents, and make sequences of each part"
            )
        if not hasattr(seed, "__index__"):
            raise TypeError(f"seed must be an integer, so that all ranks split alike; got {seed!r}")
        if not isinstance(stratify, str | None):
            raise TypeError(f"stratify is the name of a field, like 'label'; got {stratify!r:.60}")
        classes = None if stratify is None else self._classes(stratify)
        return list(map(self.select, split_ids(self._length, sizes, operator.index(seed), classes)))

    def _classes(self, name: str) -> np.ndarray:
        field = chosen_fields(self._schema, [name])[name]
        if field.leaf.decoded_shape not in (None, ()):
            raise ValueError(f"stratify needs one number or text for each record, and {name!r} is {field}")
        numbers: dict[str, int] = {}
        classes = np.empty(self._length, np.int64 if field.decoded_shape is None else np.float64)
        for rows in in_chunks(self._length):
            column = self.take(rows, [name])[name]
            if isinstance(column, list):
                classes[rows] = [numbers.setdefault(_spelled(value), len(numbers)) for value in column]
            else:
                classes[rows] = column.double().numpy()
        return classes

    def rename(self, names: Mapping[str, str]) -> Table:
        """A view in which fields have new names: `table.rename({"jpg": "image"})`."""
        chosen_fields(self._schema, names)
        origins: dict[str, str] = {}
        for old in self._schema:
            if origins.setdefault(new := names.get(old, old), old) != old:
                raise ValueError(f"the fields {origins[new]!r} and {old!r} would both be named {new!r}")
        return self._projected(renamed(self._schema, {old: new for new, old in origins.items()}), origins)

    def drop(self, fields: Iterable[str]) -> Table:
        """A view without these fields, which it never reads: `table.drop(["path"])`."""
        dropped = chosen_fields(self._schema, fields)
        if len(dropped) == len(self._schema):
            raise ValueError(f"a table needs a field, and {list(dropped)} are all that this one has")
        return self._projected(renamed(self._schema, {n: n for n in self._schema if n not in dropped}), {})

    def _projected(self, schema: Schema, origins: Mapping[str, str]) -> Table:
        """A view whose fields are read from ours of the same name, or of the name in `origins`."""
        strips: dict[Strip, Strip | bytes] = {}
        for name, field in checked_schema(schema).items():
            origin = origins.get(name, name)
            strips.update(zip(field.strips(name), strips_as(self._schema[origin], field, origin)))
        unchanged = list(strips) == list(strips.values()) == self._records.strips
        records = self._records if unchanged else Projected(self._records, strips)
        return Table(records, schema, self._metadata, self._given_ids, by_rank=self._by_rank)

    def with_columns(self, other: Table) -> Table:
        """A view with the fields of both. A gathered table's records are matched by their sample ids."""
        if shared := [name for name in other._schema if name in self._schema]:
            raise MismatchError(f"both tables have the fields {shared}; names must differ")
        check_lined_up(self._by_rank, other._by_rank)
        records = other._records
        if other._sample_ids is not None and not np.array_equal(other._sample_ids, self._sample_ids):  # type: ignore[arg-type]
            wanted = np.arange(self._length) if self._sample_ids is None else self._sample_ids
            records = Selected(records, rows_of_samples(other._sample_ids, wanted))
        elif other._sample_ids is None and self._sample_ids is not None:
            records = Selected(records, checked_samples(self._sample_ids, len(other)))
        elif len(other) != self._length:
            raise MismatchError(
                f"the tables have {self._length} and {len(other)} records; they must be equal"
            )
        schema, metadata = {**self._schema, **other._schema}, {**other._metadata, **self._metadata}
        return Table(
            Joined(self._records, records), schema, metadata, self._sample_ids, by_rank=self._by_rank
        )

    def of_rank(self, rank: int) -> Table:
        """What one rank put into a gathered table, in its order."""
        if self._gathered is None:
            raise ValueError("only a table that a RankWriter gathered has ranks")
        stored, ranks = self._gathered
        if not 0 <= rank < ranks:
            raise IndexError(f"rank {rank} is out of range for {ranks} ranks")
        parts = [entry for entry in stored.entries if entry.get("rank") == rank]
        sample_ids = None if self._given_ids is None else stored_sample_ids(stored.storage, parts)
        return Table(Stored(stored.storage, self._schema, parts), self._schema, self._metadata, sample_ids)

    def verify(self) -> None:
        """Read every stored byte afresh; raise CorruptError, naming the file, if one has changed."""
        for source in self._reader.sources():
            source.verify()


def _spelled(value: Any) -> str:
    return repr(value.tolist() if isinstance(value, torch.Tensor) else value)


def reader_of(table: Table) -> Reader:
    return table._reader


def with_schema(table: Table, schema: Schema) -> Table:
    """The same stored bytes under fields that differ only in what they promise, such as an image's size."""
    return Table(table._records, schema, table._metadata, table._given_ids, by_rank=table._by_rank)


def with_inferred_sizes(table: Table) -> Schema:
    """The table's schema, noting the size of each image field whose images all happen to have one."""
    schema = table.schema
    for name, field in schema.items():
        if (
            isinstance(field, Image)
            and not field.size
            and len(shapes := table._reader.image_shapes(name)) == 1
        ):
            schema[name] = field.with_inferred_size(shapes.pop()[:2])
    return schema


def table_of(
    storage: Storage,
    manifest: Manifest,
    source: Location | None = None,
    open_source: Callable[[str], Storage] = open_storage,
) -> Table:
    """Files that were left in place are read through `open_source`, from `source` if they have moved."""
    schema, content = stored_schema(storage, manifest), manifest.content
    if source is not None or any("in_place" in part for part in manifest.parts):
        records = records_of(storage, schema, manifest.parts, source, open_source)
        return Table(records, schema, copy.deepcopy(content["metadata"]), by_rank=by_rank_of(manifest.parts))
    stored, metadata = Stored(storage, schema, manifest.parts), copy.deepcopy(content["metadata"])
    gathered = (stored, content["ranks"]) if "ranks" in content else None
    if not content.get("ids"):
        return Table(stored, schema, metadata, gathered=gathered, by_rank=by_rank_of(manifest.parts))
    in_order = BySampleId(stored)
    return Table(in_order, schema, metadata, in_order.sample_ids, gathered)


def open(
    path: Location,
    *,
    source: Location | None = None,
    cache: Location | None = None,
    cache_bytes: int | None = None,
) -> Table:
    """The table at `path` as of its newest commit. Later commits do not change the result.

    `path` is a folder or a URL. Only the manifest is read now: `table = ty.open("s3://bucket/train")`.
    For a table that was packed with `copy=False`, `source` is where the folder of its files has moved to.
    With `cache`, a folder on a local disk, up to `cache_bytes` of what is read are kept there, for all ranks
    of the host and for later jobs.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"expected a table's path, got {type(path).__name__}; ty.pack makes a table of a dataset"
        )
    opener = storage_opener(cache, cache_bytes)
    storage = opener(path)
    return table_of(storage, read_manifest(storage), source, opener)


def concat(tables: Iterable[Table]) -> Table:
    """A view of tables with the same fields, one after the other: `ty.concat([train, extra])`.

    Their `metadata["classes"]` must agree. Images may differ in size, and are then not stacked.
    """
    numbered = {str(number): table for number, table in enumerate(tables)}
    if not numbered:
        raise ValueError("concat needs at least one table")
    return concat_named("tables", numbered)


def concat_named(noun: str, tables: Mapping[str, Table]) -> Table:
    """As `concat`. Errors speak of `noun` and of the tables' names."""
    first = next(iter(tables))
    schema, classes_from = tables[first].schema, first
    for name, table in tables.items():
        if (common := common_schema(schema, table._schema)) is None:
            difference = schema_difference(schema, table._schema, loosely=True)
            raise MismatchError(f"{noun} {first} and {name} have different schemas: {difference}")
        schema = common
        classes = [each._metadata.get("classes") for each in (tables[classes_from], table)]
        if classes[0] is None:
            classes_from = name
        elif classes[1] not in (None, classes[0]):
            raise MismatchError(
                f"{noun} {classes_from} and {name} have different classes, so their labels would be mixed up"
            )
    pieces = list(tables.values())
    metadata = {key: value for table in reversed(pieces) for key, value in table._metadata.items()}
    with_ids = all(table._given_ids is not None for table in pieces)
    sample_ids = np.concatenate([table._sample_ids for table in pieces]) if with_ids else None  # type: ignore[misc]
    records = [table._projected({n: schema[n] for n in table._schema}, {})._records for table in pieces]
    by_rank = tuple(stretch for table in pieces for stretch in table._by_rank)
    return Table(Chained(records), schema, metadata, sample_ids, by_rank=by_rank)
