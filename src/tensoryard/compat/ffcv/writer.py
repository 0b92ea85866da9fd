"""FFCV's DatasetWriter, on ty.pack."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from tensoryard.compat.ffcv._custom_fields import FieldWriter, metadata_of
from tensoryard.compat.ffcv._files import write_dataset
from tensoryard.compat.ffcv.fields import Field
from tensoryard.errors import SchemaError
from tensoryard.fields import Schema, checked_schema, naming
from tensoryard.packing import About, Sink, Source, ranges_by_count, seeded
from tensoryard.storage import Location

__all__ = ["DatasetWriter"]


@dataclass
class _Samples(Source):
    """`samples_of(piece)` gives each sample's place, and a function that reads it."""

    fields: Mapping[str, Field]
    all_pieces: Sequence[Any]
    samples_of: Callable[[Any], Iterable[tuple[str, Callable[[], Any]]]]
    seed: int

    def __post_init__(self) -> None:
        self._writers = {name: FieldWriter(name, field) for name, field in self.fields.items()}
        self.about = About("a dataset", metadata=metadata_of(self.fields), is_typed=True, can_resume=False)

    def infer_schema(self) -> Schema:
        return _schema_of(self.fields)  # This way pack also notes it if all images have one size.

    def pieces(self, schema: Schema) -> Iterable[tuple[int, Any]]:
        return enumerate(self.all_pieces)

    def read(self, piece: tuple[int, Any], sink: Sink) -> None:
        with seeded(self.seed, piece[0]):
            for place, sample in self.samples_of(piece[1]):
                sink.put(place, partial(self._record, place, sample))

    def _record(self, place: str, read_sample: Callable[[], Any]) -> list[Any]:
        sample, record = read_sample(), list[Any]()
        values = list(sample) if isinstance(sample, Iterable) else [sample]
        if isinstance(sample, Mapping) or len(values) < len(self.fields):
            got = "a dict" if isinstance(sample, Mapping) else f"{len(values)} values"
            raise SchemaError(f"{place}: expected a tuple with values for {list(self.fields)}, got {got}")
        # As in FFCV, more values than fields are ignored.
        for (name, writer), value in zip(self._writers.items(), values):
            with naming(f"{place}, field {name!r}"):
                record += writer.values(value)
        return record


def _schema_of(fields: Mapping[str, Field]) -> Schema:
    schemas = [FieldWriter(name, field).schema for name, field in fields.items()]
    return checked_schema({name: field for schema in schemas for name, field in schema.items()})


class DatasetWriter:
    """Writes a table to the folder `fname` + ".table", and at `fname` a note that leads the Loader there.

    An existing folder or a URL gets the table itself. Samples may be of any size, whatever `page_size` is.
    A failed write leaves the old dataset.

    >>> fields = {"image": RGBImageField("jpg"), "label": IntField()}
    >>> DatasetWriter("train.beton", fields).from_indexed_dataset(dataset)
    """

    def __init__(
        self, fname: Location, fields: Mapping[str, Field], page_size: int = 1 << 23, num_workers: int = -1
    ) -> None:
        if page_size not in (1 << bits for bits in range(21, 32)):
            raise ValueError(f"page_size must be a power of two from 2 MiB to 2 GiB; got {page_size!r}")
        _schema_of(fields)
        self.fname, self.fields, self.page_size, self.num_workers = fname, fields, page_size, num_workers

    def from_indexed_dataset(
        self,
        dataset: Any,
        indices: Sequence[int] | None = None,
        chunksize: int = 100,
        shuffle_indices: bool = False,
    ) -> None:
        """Write `dataset[i]`, a tuple in the order of the fields, for all `i` or for `indices`."""
        listed = range(len(dataset)) if indices is None else indices
        chosen = np.random.permutation(listed) if shuffle_indices else listed

        def samples_of(piece: range) -> Iterator[tuple[str, Callable[[], Any]]]:
            for index in (int(chosen[number]) for number in piece):
                yield f"item {index}", partial(dataset.__getitem__, index)

        self._write(ranges_by_count(len(chosen)), samples_of)

    def from_webdataset(self, shards: Iterable[str], pipeline: Callable[[Any], Iterable[Any]]) -> None:
        """Write the tuples that `pipeline` makes of each shard's `webdataset.WebDataset`, in order."""
        try:
            from webdataset import WebDataset  # type: ignore[import-untyped,import-not-found,unused-ignore]
        except ModuleNotFoundError:
            raise ModuleNotFoundError(
                "from_webdataset needs `pip install webdataset`; ty.pack reads shards without it"
            ) from None

        def samples_of(shard: str) -> Iterator[tuple[str, Callable[[], Any]]]:
            for number, sample in enumerate(pipeline(WebDataset(shard, shardshuffle=False))):
                yield f"{shard}, sample {number}", partial(lambda value: value, sample)

        self._write(map(str, shards), samples_of)

    def _write(self, pieces: Iterable[Any], samples_of: Callable[[Any], Any]) -> None:
        source = _Samples(self.fields, list(pieces), samples_of, torch.initial_seed())
        write_dataset(self.fname, source, self.num_workers if self.num_workers > 0 else None)
