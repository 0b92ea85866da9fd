"""Records into parts. Nothing here commits: that is the job of whoever owns the writer."""

from __future__ import annotations

import itertools
import os
from bisect import bisect_right
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tensoryard.errors import DecodeError, Error, SchemaError
from tensoryard.fields import Cells, Ragged, RecordEncoder, Schema, strips_of
from tensoryard.format import PART_BYTES, PartEntry, mark, part_name, unmark
from tensoryard.storage import Buffer, Storage
from tensoryard.table._part_buffer import PartBuffer
from tensoryard.table._records import RecordDecoder
from tensoryard.table._stored import Stored

Record = Mapping[str, Any] | Sequence[Any]
_OFFSET_BYTES = 8
_READERS_KEPT = 64
_NO_COLUMNS = (str, bytes, Mapping)


@dataclass(slots=True)
class _State:
    """What a writer holds. All but the loose cells of its buffer change by replacing it whole."""

    parts: list[PartEntry]
    first_ids: list[int]  # Of each part, then of the buffer.
    buffer: PartBuffer
    in_use: bool = False  # A call is making the next state in this buffer's memory, or failed to.


class PartWriter:
    """Checks and buffers records, and writes a part whenever one is full.

    Parts are named after `writer` and `numbers`, which together must be unique. Without `numbers` it sets
    the writer's marker, and its owner calls `release` after a commit; with them, the marker is the owner's
    to keep. Ids count from `first_id`.

    A call takes effect in one assignment, so one that raises, also by Ctrl-C, has happened wholly or not at
    all. A signal handler may call in meanwhile. It then works on a copy, and the first call starts over.
    """

    def __init__(
        self, storage: Storage, schema: Schema, writer: str, *numbers: int, first_id: int = 0
    ) -> None:
        self.storage, self.schema = storage, schema
        self._writer, self._sets_marker = writer, not numbers
        self._markers: set[int] = set()  # By their first numbers. One, unless calls were interrupted.
        self._part_name = partial(part_name, writer, *numbers)
        self._numbers = itertools.count()
        self._begun: set[str] = set()  # The parts since the last `release`, whether or not they came about.
        self._process = os.getpid()
        self._strips = strips_of(schema)
        self._decoder = RecordDecoder(schema)
        self._encoder = RecordEncoder(schema)
        self._state = _State([], [first_id], PartBuffer(self._strips))
        self._offset_bytes = _OFFSET_BYTES * sum(strip.shape is None for strip in self._strips)
        self._readers: dict[str, Stored] = {}

    @property
    def parts(self) -> list[PartEntry]:
        """The parts so far. The list never changes."""
        return self._state.parts

    @property
    def next_id(self) -> int:
        state = self._state
        return state.first_ids[-1] + state.buffer.count

    def put(self, record: Record) -> int:
        return self.add(self.encode(record))

    def encode(self, record: Record, place: str | None = None) -> list[Buffer]:
        """A record's cells. This raises only for a bad record, where `add` raises only for a bad disk."""
        if type(record) is not dict or record.keys() != self.schema.keys():
            record = self.by_name(record, place)
        try:
            return self._encoder.encode(record)
        except (SchemaError, DecodeError) as error:
            raise type(error)(f"{self._place(place)}, {error}") from None

    def add(self, cells: Sequence[Buffer]) -> int:
        size, state = sum(map(len, cells)) + self._offset_bytes, self._state
        if state.buffer.size + size > PART_BYTES:
            self.spill()
        elif state.in_use or state.buffer.size > state.buffer.limit:
            self._update(lambda state: _State(state.parts, state.first_ids, state.buffer.settled()))
        self._state.buffer.loose += cells  # With no call in this line, no handler runs in its midst.
        state = self._state
        state.buffer.size += size
        return state.first_ids[-1] + state.buffer.count - 1

    def put_batch(self, batch: Record, keep: bool = False) -> range:
        """`keep` says that the batch's arrays never change, so that they need not be copied."""
        extend = PartBuffer.keeping if keep else PartBuffer.extended
        count, columns = self._encode_batch(batch)
        # Prefix sums only where sizes vary: a batch may hold a billion one-byte records.
        equal_bytes = self._offset_bytes + sum(c.shape[1] for c in columns if isinstance(c, np.ndarray))
        varying = [_offsets_of(c) for c in columns if not isinstance(c, np.ndarray)]
        first_id = 0

        def bytes_before(row: int) -> int:
            return row * equal_bytes + sum(sums.item(row) for sums in varying)

        def with_batch(state: _State) -> _State:
            nonlocal first_id
            first, first_id = 0, state.first_ids[-1] + state.buffer.count
            done, total = 0, bytes_before(count)
            while first < count:
                limit = done + PART_BYTES - state.buffer.size
                stop, end = count, total
                if total > limit:
                    stop = bisect_right(range(count), limit, first, key=bytes_before) - 1
                    stop = max(stop, first + (state.buffer.count == 0))
                    end = bytes_before(stop)
                buffer = extend(state.buffer, columns, first, stop, end - done)
                state, first, done = _State(state.parts, state.first_ids, buffer), stop, end
                if first < count:
                    state = self._spilled(state)
            return state

        self._update(with_batch)
        return range(first_id, first_id + count)

    def get(self, record_id: int) -> dict[str, Any]:
        """A record that was put, by an id that the caller has checked."""
        state = self._state
        number = bisect_right(state.first_ids, record_id) - 1
        row = record_id - state.first_ids[number]
        if number == len(state.parts):
            return self._decoder.decode(state.buffer.read(row), record_id)
        part = state.parts[number]
        if (reader := self._readers.get(part["name"])) is None:
            if len(self._readers) >= _READERS_KEPT:
                self._readers = {}
            reader = self._readers[part["name"]] = Stored(self.storage, self.schema, [part])
        return self._decoder.decode(reader.read(row), record_id)

    def spill(self) -> list[PartEntry]:
        """Write what is buffered as a part, and return the parts so far."""
        self._update(self._spilled)
        return self.parts

    def release(self, committed: Container[str]) -> None:
        """Remove the marker, unless a part is left that is not `committed`."""
        self._delete_strays()
        self._begun -= {name for name in self._begun.copy() if name in committed}
        markers = self._markers.copy()
        for first in () if self._begun else markers:
            unmark(self.storage, self._writer, first)
            self._markers.discard(first)
            if self._begun:  # A signal handler has written a part meanwhile.
                self._markers.add(first)
                mark(self.storage, self._writer, first)

    def discard(self, committed: Container[str] = ()) -> None:
        """Forget the buffer and delete the parts, but for those first ones that are `committed`."""
        state = self._state
        keep = sum(part["name"] in committed for part in state.parts)
        self._state = _State(state.parts[:keep], state.first_ids[: keep + 1], PartBuffer(self._strips))
        self.release(committed)

    def _update(self, change: Callable[[_State], _State]) -> None:
        while True:
            state = self._state
            if state.in_use:
                self._replace(state, _State(state.parts, state.first_ids, state.buffer.copy()))
                continue
            state.in_use = True
            try:
                if state is self._state:
                    new = change(state)
                    if self._replace(state, replace(state, in_use=False) if new is state else new):
                        return
            except BaseException:
                self._delete_strays()
                raise

    def _replace(self, old: _State, new: _State) -> bool:
        """Compare and swap, in one line without a call: Python runs no signal handler inside that."""
        self._state, is_replaced = (new, True) if self._state is old else (self._state, False)
        return is_replaced

    def _spilled(self, state: _State) -> _State:
        if (count := state.buffer.count) == 0:
            return state
        if os.getpid() != self._process:
            raise Error("a writer cannot be used after a fork; give each process its own, with mode='append'")
        number = next(self._numbers)
        name, first = self._part_name(number), min([number, *self._markers])
        try:
            self._begin(name, first)
            if self._sets_marker:
                mark(self.storage, self._writer, first)
            entry = state.buffer.write(self.storage, name)
        finally:
            self._begin(name, first)  # Again, since a signal handler's `release` may have come first.
        first_ids = [*state.first_ids, state.first_ids[-1] + count]
        return _State([*state.parts, entry], first_ids, PartBuffer(self._strips))

    def _begin(self, name: str, first: int) -> None:
        self._begun.add(name)
        if self._sets_marker:
            self._markers.add(first)

    def _delete_strays(self) -> None:
        """Delete the parts of calls that failed or started over. A call under way then starts over too."""
        if os.getpid() != self._process:
            return
        strays = self._begun.copy()
        for part in itertools.takewhile(lambda _: strays, reversed(self.parts)):
            strays.discard(part["name"])
        for name in strays:
            with suppress(OSError):  # The error that brought us here matters more; `clean` gets the rest.
                self.storage.delete(name)
                self._begun.discard(name)

    def _place(self, place: str | None) -> str:
        return place or f"record {self.next_id}"  # Spelled only for an error: it costs as much as a field.

    def by_name(self, record: Record, place: str | None) -> Mapping[str, Any]:
        """A record or batch as a mapping with exactly the schema's fields."""
        if isinstance(record, (tuple, list)):
            if len(record) == len(self.schema):
                return dict(zip(self.schema, record))
            fault = f"got {len(record)} values for the fields {list(self.schema)}"
        elif isinstance(record, Mapping):
            if record.keys() == self.schema.keys():
                return record
            missing = [f"field {name!r} is missing" for name in self.schema if name not in record]
            extra = [f"field {name!r} is not in the schema" for name in record if name not in self.schema]
            fault = ", ".join(missing + extra)
        else:
            fault = f"expected a dict or a tuple, got {type(record).__name__}"
        raise SchemaError(f"{self._place(place)}: {fault}")

    def columns_of(self, batch: Record) -> tuple[int, list[Any]]:
        """The number of records in a batch, and its columns in schema order."""
        batch = self.by_name(batch, "the batch")
        lengths = {name: _column_length(name, batch[name]) for name in self.schema}
        if len(set(lengths.values())) > 1:
            raise SchemaError(f"the batch's columns differ in length: {lengths}")
        return max(lengths.values()), [batch[name] for name in self.schema]

    def _encode_batch(self, batch: Record) -> tuple[int, list[Cells]]:
        count, values = self.columns_of(batch)
        try:
            return count, self._encoder.encode_columns(values) if count else []
        except (SchemaError, DecodeError) as error:
            raise type(error)(f"the batch, {error}") from None


def _offsets_of(cells: Cells) -> np.ndarray:
    if isinstance(cells, Ragged):
        return cells.offsets - cells.offsets[0]
    return np.cumsum([0, *map(len, cells)])


def _column_length(name: str, column: Any) -> int:
    if not isinstance(column, _NO_COLUMNS):
        try:
            return len(column)
        except TypeError:
            pass
    raise SchemaError(f"the batch, field {name!r}: expected a value for each record, got {column!r:.60}")
