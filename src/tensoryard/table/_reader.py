"""A table's inner interface, for the packages above it. Users see only `Table`."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import cast

import numpy as np

from tensoryard.fields import Image, LazyColumn, Schema, Strip
from tensoryard.format import Blocks, Spans
from tensoryard.table._ranges import in_chunks
from tensoryard.table._records import Records, Summary
from tensoryard.table._stored import Stored

_SIZES_AT_A_TIME = 1 << 16


class Reader:
    """Reads records by the names of their fields. Ids are int64 arrays that the caller has checked."""

    def __init__(self, records: Records, schema: Schema) -> None:
        self.records, self.schema = records, schema
        self._strips: dict[str, list[Strip]] = {}

    def __len__(self) -> int:
        return len(self.records)

    @property
    def least_run(self) -> int:
        return self.records.least_run

    def summary(self) -> Summary:
        return self.records.summary()

    def sources(self) -> list[Stored]:
        """The stored records that this table reads from, each once."""
        return list(dict.fromkeys(self.records.sources()))

    def strips(self, names: Iterable[str]) -> list[Strip]:
        return [strip for name in names for strip in self._strips_of(name)]

    def _strips_of(self, name: str) -> list[Strip]:
        if name not in self._strips:
            self._strips[name] = self.schema[name].strips(name)
        return self._strips[name]

    def hold(self, names: Iterable[str], ranges: np.ndarray, blocks: Blocks) -> None:
        """Read these fields of ranges of records ahead into `blocks`."""
        self.records.hold(self.strips(names), ranges, blocks)

    def locate(self, name: str, ids: np.ndarray, blocks: Blocks | None = None) -> list[Spans]:
        """A field's stored cells, strip by strip."""
        return self.records.find(self._strips_of(name), ids, blocks)

    def lazy_columns(
        self, names: Iterable[str], ids: np.ndarray, blocks: Blocks | None = None
    ) -> dict[str, LazyColumn]:
        """Bring the fields' cells into memory and check them, in one pass over the views."""
        names = list(names)
        found = iter(self.records.find(self.strips(names), ids, blocks))
        return {
            name: self.schema[name].lazy_column(list(islice(found, len(self._strips_of(name)))), ids)
            for name in names
        }

    def cells(self, record_id: int) -> dict[str, list[memoryview]]:
        """One record's stored cells, by field."""
        cells = iter(self.records.read(record_id))
        return {name: list(islice(cells, len(self._strips_of(name)))) for name in self.schema}

    def stored_sizes(self, name: str, ids: np.ndarray) -> np.ndarray:
        """The bytes that each value takes in its part."""
        return np.broadcast_to(self.locate(name, ids)[0].sizes, len(ids))

    def lengths(self, name: str) -> np.ndarray:
        """See `Table.lengths`."""
        field, (data, *others) = self.schema[name], self._strips_of(name)
        shape = field.decoded_shape
        if field.takes_files or shape == ():
            raise ValueError(
                f"field {name!r} is {field}, which has no length; choose an array, text or bytes"
            )
        if shape is not None and None not in shape:
            return np.full(len(self), shape[0], np.int64)
        lengths = np.empty(len(self), np.int64)
        for rows in in_chunks(len(self)):
            if shape is None or len(shape) == 1:
                lengths[rows] = self.records.cell_sizes(data, rows.start, rows.stop) // data.dtype.itemsize
            else:
                (spans,) = self.records.find(others, np.arange(rows.start, rows.stop))
                shapes = spans.gather(np.empty((len(spans), len(shape)), np.int64))
                lengths[rows] = shapes[:, shape.index(None)]
        return lengths

    def image_info(self, name: str, ids: np.ndarray) -> np.ndarray:
        """Each image's height and width as stored, its EXIF orientation and its Encoding, as a row."""
        field = cast(Image, self.schema[name])
        return field.info(self.records.find(self._strips_of(name)[1:2], ids), len(ids))

    def image_sizes(self, name: str) -> set[tuple[int, int]]:
        """The upright (height, width) of a field's images. The search ends once it has found two."""
        sizes: set[tuple[int, int]] = set()
        for rows in in_chunks(len(self), _SIZES_AT_A_TIME):
            info = self.image_info(name, np.arange(rows.start, rows.stop))
            sizes.update(map(tuple, np.where(info[:, 2:3] >= 5, info[:, 1::-1], info[:, :2]).tolist()))
            if len(sizes) > 1:
                break
        return sizes
