"""A table's inner interface, for the packages above it. Users see only `Table`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any, cast

import numpy as np

from tensoryard.fields import Image, LazyColumn, Outline, Schema, Strip
from tensoryard.format import Blocks, Spans
from tensoryard.table._ranges import in_chunks
from tensoryard.table._records import Records, Summary
from tensoryard.table._stored import Stored
from tensoryard.table._unread import Unread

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
        self.records.hold(self._whole_strips(names), ranges, blocks)

    def _whole_strips(self, names: Iterable[str]) -> list[Strip]:
        """Without those of which their field reads only pieces."""
        return [
            strip
            for name in names
            for number, strip in enumerate(self._strips_of(name))
            if number not in self.schema[name].ranged_strips
        ]

    def locate(self, name: str, ids: np.ndarray, blocks: Blocks | None = None) -> list[Spans]:
        """A field's stored cells, strip by strip."""
        return self.records.find(self._strips_of(name), ids, blocks)

    def lazy_columns(
        self, names: Iterable[str], ids: np.ndarray, blocks: Blocks | None = None
    ) -> dict[str, LazyColumn]:
        """Bring the fields' cells into memory and check them, in one pass over the views."""
        names = list(names)
        found, columns = iter(self.records.find(self._whole_strips(names), ids, blocks)), {}
        for name in names:
            field = self.schema[name]
            spans = [
                cast(Spans, Unread(self.records.locations(strip, ids, blocks, ahead=False)))
                if number in field.ranged_strips
                else next(found)
                for number, strip in enumerate(self._strips_of(name))
            ]
            columns[name] = field.lazy_column(spans, ids)
        return columns

    def cells(self, record_id: int) -> dict[str, list[memoryview]]:
        """One record's stored cells, by field."""
        cells = iter(self.records.read(record_id))
        return {name: list(islice(cells, len(self._strips_of(name)))) for name in self.schema}

    def stored_sizes(self, name: str, ids: np.ndarray) -> np.ndarray:
        """The bytes that each value takes in its part."""
        return np.broadcast_to(self.locate(name, ids)[0].sizes, len(ids))

    def lengths(self, name: str) -> np.ndarray:
        """See `Table.lengths`."""
        field = self.schema[name]
        if (lengths := self._of_all(name, field.lengths)) is None:
            raise ValueError(
                f"field {name!r} is {field}, which has no length; choose an array, a list, text or bytes"
            )
        return lengths

    def sizes(self, name: str) -> np.ndarray:
        """See `Table.sizes`."""
        field = self.schema[name]
        if (sizes := self._of_all(name, field.sizes)) is None:
            raise ValueError(f"field {name!r} is {field}, which has no size; choose an image or a mask")
        return sizes

    def outline(self, name: str, rows: slice) -> Outline:
        """What a field can tell of these neighbouring records without reading their values."""
        return _Outline(self.records, self._strips_of(name), rows.start, rows.stop)

    def _of_all(self, name: str, measure: Callable[[Outline], np.ndarray | None]) -> np.ndarray | None:
        if (of_none := measure(self.outline(name, slice(0, 0)))) is None:
            return None
        result = np.empty((len(self), *of_none.shape[1:]), np.int64)
        for rows in in_chunks(len(self)):
            result[rows] = cast(np.ndarray, measure(self.outline(name, rows)))
        return result

    def image_info(self, name: str, ids: np.ndarray) -> np.ndarray:
        """Each image's height and width as stored, its EXIF orientation and its Encoding, as a row."""
        field = cast(Image, self.schema[name])
        return field.info(self.records.find(self._strips_of(name)[1:2], ids), len(ids))

    def image_shapes(self, name: str) -> set[tuple[Any, ...]]:
        """The distinct rows of `Image.shapes`. The search ends once it has found two."""
        field, shapes = cast(Image, self.schema[name]), set[tuple[Any, ...]]()
        for rows in in_chunks(len(self), _SIZES_AT_A_TIME):
            shapes.update(map(tuple, field.shapes(self.outline(name, rows)).tolist()))
            if len(shapes) > 1:
                break
        return shapes


@dataclass(frozen=True)
class _Outline:
    records: Records
    strips: list[Strip]
    first: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.first

    def cell_sizes(self, strip: int) -> np.ndarray:
        if (size := self.strips[strip].cell_bytes) is not None or not len(self):
            return np.full(len(self), size or 0, np.int64)
        return self.records.cell_sizes(self.strips[strip], self.first, self.stop)

    def rows(self, strip: int) -> np.ndarray:
        _, dtype, shape, _ = self.strips[strip]
        assert shape is not None
        rows = np.empty((len(self), *shape), dtype.carrier)
        if len(self):
            self.records.find([self.strips[strip]], np.arange(self.first, self.stop))[0].gather(rows)
        return rows
