"""A view in which a record also has the values of its neighbours in an episode."""

from __future__ import annotations

import json
import operator
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np
from xxhash import xxh3_64

from tensoryard._native.rows import copy_spans
from tensoryard.fields import (
    Array,
    Field,
    Frame,
    Frames,
    Image,
    Strip,
    checked_schema,
    chosen_fields,
    strips_of,
)
from tensoryard.format import Blocks, SpanArrays, Spans, address_of
from tensoryard.table._chained import Chained
from tensoryard.table._locations import Locations
from tensoryard.table._ranges import ids_of, in_chunks, ranges_of
from tensoryard.table._records import Records, Summary
from tensoryard.table._stored import Stored
from tensoryard.table._table import Table
from tensoryard.table._views import Joined, Projected, Selected

_MOST_OFFSETS = 4096
_FIRST = "make the windows of each whole table first, and then select, split or concat them"


def windows(
    table: Table, offsets: Mapping[str, Iterable[int]], episode: str | None = "episode_index"
) -> Table:
    """A view of `table` in which some fields hold the values of several neighbouring records.

    Each field in `offsets` gains a first dimension, with the values so many records later, or earlier if
    negative. Beyond the ends of the record's episode its first or last value is repeated, and the new field
    NAME_is_pad is true. The fields may be arrays of one shape, or images, whose steps then draw once for
    each window. An episode is a run of records with one value in the field `episode`; None makes the whole
    table one.

    Example:
        rows = ty.windows(table, {"action": range(50), "observation.images.top": [-1, 0]})
    """
    if not isinstance(table, Table):
        raise TypeError(f"windows takes a table; got {type(table).__name__}. Mix the windows, and not first")
    if not isinstance(offsets, Mapping):
        raise TypeError(
            f"offsets must map fields to lists, like {{'action': range(50)}}; got {offsets!r:.60}"
        )
    schema, borders = table.schema, _borders(table, episode)
    judged = episode if episode and len(table) else next(iter(schema))
    _check_whole_episodes(table._records, schema[judged].strips(judged)[0], episode is None)
    sides: list[Records] = []
    for name, field in chosen_fields(schema, offsets).items():
        if f"{name}_is_pad" in schema:
            raise ValueError(f"the table has a field {name}_is_pad already; rename or drop it")
        kind = _OfImages if isinstance(field, Image) else _OfArrays
        side = kind(table._records, name, field, _checked_offsets(name, offsets[name]), borders)
        schema.update(side.schema)
        sides.append(side)
    if kept := strips_of({name: field for name, field in table.schema.items() if name not in offsets}):
        sides.append(Projected(table._records, {strip: strip for strip in kept}))
    records = Projected(Joined(*sides), {strip: strip for strip in strips_of(checked_schema(schema))})
    return Table(records, schema, table.metadata, table._given_ids, by_rank=table._by_rank)


def _check_whole_episodes(records: Records, strip: Strip, is_one_episode: bool) -> None:
    """A selection may leave off only where the episodes, whose names `strip` holds, change."""
    if isinstance(records, Chained):
        for piece in records.pieces:
            _check_whole_episodes(piece, strip, is_one_episode)
    elif isinstance(records, Joined):
        _check_whole_episodes(records._side_of(strip), strip, is_one_episode)
    elif isinstance(records, Projected) and isinstance(origin := records.origins[strip], Strip):
        _check_whole_episodes(records.base, origin, is_one_episode)
    elif isinstance(records, Selected) and len(ids := records.ids):
        jumps = np.flatnonzero(np.diff(ids) != 1)
        cuts = np.r_[ids[0], ids[jumps + 1], ids[jumps] + 1, ids[-1] + 1]
        cuts = cuts[(cuts > 0) & (cuts < len(records.base))]
        if is_one_episode:
            is_cut = len(jumps) > 0
        else:
            before, after = (records.base.find([strip], each)[0].copies() for each in (cuts - 1, cuts))
            is_cut = any(map(operator.eq, before, after))
        if is_cut:
            raise ValueError(f"the table is a selection that leaves out parts of episodes; {_FIRST}")
        _check_whole_episodes(records.base, strip, is_one_episode)


def _checked_offsets(name: str, offsets: Iterable[int]) -> np.ndarray:
    try:
        numbers = [operator.index(offset) for offset, _ in zip(offsets, range(_MOST_OFFSETS + 1))]
    except TypeError:
        raise TypeError(
            f"the offsets of {name!r} are a list of whole numbers: records, not seconds; got {offsets!r:.60}"
        ) from None
    if not 0 < len(numbers) <= _MOST_OFFSETS or max(map(abs, numbers)) >= 2**48:
        raise ValueError(f"a window has from 1 to {_MOST_OFFSETS:,} offsets; {name!r} has {offsets!r:.60}")
    return np.array(numbers, np.int64)


def _borders(table: Table, episode: str | None) -> np.ndarray:
    """The first record of each episode, and then the table's length."""
    if episode is None or not len(table):
        return np.array([0, len(table)])
    if episode not in table.schema:
        raise ValueError(
            f"the table has no field {episode!r}; name the one that tells episodes apart with episode=. Its "
            f"fields are {list(table.schema)}"
        )
    if table.schema[episode].decoded_shape not in (None, ()):
        raise ValueError(f"an episode is one number or text, and {episode!r} is {table.schema[episode]}")
    counts_frames = type(counter := table.schema.get("frame_index")) is Array and not counter.shape
    starts, seen = [], set()
    for chunk in in_chunks(len(table)):
        rows = slice(max(chunk.start - 1, 0), chunk.stop)  # With the record before, to compare with.
        column = table.take(rows, [episode])[episode]
        values = np.array(list(map(repr, column))) if isinstance(column, list) else column.numpy()
        changes = values[1:] != values[:-1]
        for row in np.flatnonzero(np.r_[chunk.start == 0, changes]).tolist():
            if (value := values[row].item()) in seen:
                raise ValueError(f"{episode} {value} comes again at record {rows.start + row}; {_FIRST}")
            seen.add(value)
            starts.append(rows.start + row)
        if counts_frames:
            frames = table.take(rows, ["frame_index"])["frame_index"].numpy()
            for row in np.flatnonzero((np.diff(frames) != 1) & ~changes).tolist():
                raise ValueError(
                    f"frame_index goes from {frames[row]} to {frames[row + 1]} within an episode, at record "
                    f"{rows.start + row + 1}; {_FIRST}"
                )
    return np.array([*starts, len(table)])


class _Windows(Records):
    """One field's windows, and which of their values are padding. Cells are made as they are found."""

    def __init__(
        self, base: Records, name: str, field: Field, offsets: np.ndarray, borders: np.ndarray
    ) -> None:
        self._base, self._field, self._offsets, self._borders = base, field, offsets, borders
        self._stored = field.strips(name)[:2]
        self.schema = {name: self._widened(name), f"{name}_is_pad": Array("bool", (len(offsets),))}
        self.strips, self.depth = strips_of(self.schema), base.depth + 1

    @abstractmethod
    def _widened(self, name: str) -> Field: ...

    @abstractmethod
    def _cells(self, stored: list[Spans], count: int) -> list[Spans]:
        """The cells of `count` windows, from those of all their values."""

    def __len__(self) -> int:
        return len(self._base)

    def _neighbours(self, ids: np.ndarray) -> np.ndarray:
        episodes = self._borders.searchsorted(ids, "right")[:, None]
        return (ids[:, None] + self._offsets).clip(self._borders[episodes - 1], self._borders[episodes] - 1)

    def find(self, strips: Sequence[Strip], ids: np.ndarray, blocks: Blocks | None = None) -> list[Spans]:
        neighbours = self._neighbours(ids)
        found = {self.strips[-1]: _rows_of(neighbours != ids[:, None] + self._offsets)}
        if set(strips) - found.keys():
            stored = self._base.find(self._stored, neighbours.ravel(), blocks)
            found.update(zip(self.strips, self._cells(stored, len(ids))))
        return [found[strip] for strip in strips]

    def hold(self, strips: Sequence[Strip], ranges: np.ndarray, blocks: Blocks) -> None:
        if set(strips) - {self.strips[-1]}:
            self._base.hold(self._stored, ranges_of(self._neighbours(ids_of(ranges)).ravel()), blocks)

    def locations(self, strip: Strip, ids: np.ndarray, blocks: Blocks | None, ahead: bool) -> Locations:
        """Windows are in no part, so only the sizes of these locations can be used."""
        sizes = self.bytes_before(strip, ids + 1) - self.bytes_before(strip, ids)
        return Locations([], SpanArrays(ids, np.zeros_like(ids), sizes))

    def bytes_before(self, strip: Strip, ids: np.ndarray) -> np.ndarray:
        if strip.cell_bytes is None and strip == self.strips[0]:
            return self._bytes_before[ids]
        return ids * (strip.cell_bytes or 0)

    @cached_property
    def _bytes_before(self) -> np.ndarray:
        sizes, sums = self._base.cell_sizes(self._stored[0], 0, len(self)), np.zeros(len(self) + 1, np.int64)
        for rows in in_chunks(len(self), 1 << 12):
            sums[1:][rows] = sizes[self._neighbours(np.arange(rows.start, rows.stop))].sum(1)
        return sums.cumsum()

    def summary(self) -> Summary:
        whole, strip = self._base.summary(), self._stored[0]
        digest = xxh3_64(json.dumps([strip.name, self._offsets.tolist()]).encode(), seed=whole.digest)
        digest.update(self._borders.astype("<i8").tobytes())
        return Summary(len(self), len(self._offsets) * self._stored_bytes, digest.intdigest())

    @cached_property
    def _stored_bytes(self) -> int:
        return int(self._base.bytes_before(self._stored[0], np.array([len(self)]))[0])

    def sources(self) -> list[Stored]:
        return self._base.sources()

    @property
    def least_run(self) -> int:
        return max(self._base.least_run, int(np.ptp(self._offsets.clip(-_MOST_OFFSETS, _MOST_OFFSETS))))

    @property
    def kind(self) -> Hashable:
        return id(self)

    @classmethod
    def merged(cls, pieces: Sequence[Records]) -> Records:
        return Chained(pieces)


class _OfArrays(_Windows):
    def _widened(self, name: str) -> Field:
        field = self._field
        if type(field) is not Array or None in field.shape:
            raise ValueError(f"windows are of images or of arrays of one shape, and {name!r} is {field}")
        return Array(field.dtype, (len(self._offsets), *field.shape))

    def _cells(self, stored: list[Spans], count: int) -> list[Spans]:
        return [_rows_of(stored[0].gather(np.empty((count, self.strips[0].cell_bytes or 0), np.uint8)))]


class _OfImages(_Windows):
    _field: Image

    def _widened(self, name: str) -> Field:
        field = self._field
        if isinstance(field, Frames) or field.keeps_bands:
            raise ValueError(f"windows are of single RGB images, and {name!r} is {field}")
        return Frames(field.size, count=len(self._offsets), coded=isinstance(field, Frame))

    def _cells(self, stored: list[Spans], count: int) -> list[Spans]:
        data, each = stored[0], len(self._offsets)
        sizes, info = np.full(len(data), data.sizes, np.int64), self._field.info(stored[1:], len(data))
        joined = np.empty(int(sizes.sum()) + 1, np.uint8)
        addresses = address_of(joined) + sizes.cumsum() - sizes
        copy_spans(np.ascontiguousarray(data.addresses), addresses, sizes, 1)
        return [
            Spans(addresses[::each].copy(), sizes.reshape(count, each).sum(1), [joined]),
            _rows_of(info[::each].astype(np.int32)),
            Spans(addresses[::each].copy(), np.zeros(count, np.int64), [joined]),  # No seek index.
            _rows_of(np.column_stack([sizes, info]).astype(np.int64).reshape(count, each * 5)),
        ]


def _rows_of(matrix: np.ndarray) -> Spans:
    matrix, size = np.ascontiguousarray(matrix), matrix.shape[1] * matrix.itemsize
    return Spans(address_of(matrix) + np.arange(len(matrix)) * size, size, [matrix])
