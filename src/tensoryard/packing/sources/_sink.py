"""Where a source puts its inputs: into parts, or into a list for a look at the first few."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from tensoryard.errors import CorruptError, DecodeError, SchemaError
from tensoryard.fields import Optional, Schema, in_context
from tensoryard.packing.sources._left_out import LeftOut
from tensoryard.packing.sources._values import check_fields, takes_files
from tensoryard.runtime import stop_check
from tensoryard.storage import Buffer
from tensoryard.table import PartWriter, Record

_FEWEST_IN_A_BATCH = 8


@dataclass(frozen=True)
class Reading:
    """How a source is to read its inputs."""

    schema: Schema
    all_fields: bool = False  # The schema was inferred, so an input with more fields would lose them.
    as_is: bool = False  # For `map`: nulls stay None, and a row has its own keys, whatever the schema says.
    seed: int = 0  # Of the random numbers that the user's code draws.


class Sink(ABC):
    """Takes one piece's inputs, with the fields of `schema`. A `place` names an input for the user."""

    def __init__(self, reading: Reading, left_out: LeftOut) -> None:
        self.reading, self.schema, self.left_out = reading, reading.schema, left_out

    @abstractmethod
    def put(self, place: str, make_record: Callable[[], Record | None], path: str = "") -> None:
        """`make_record` raises for a bad input, and gives None to drop it. Errors need not repeat `path`."""

    @abstractmethod
    def reject(self, place: str, error: Exception) -> None: ...

    def put_columns(self, place: str, numbers: range, columns: Mapping[str, Any]) -> None:
        """Many inputs, each named by `place` and its number. A value may be a call that gives it.

        The sink may keep the columns' arrays, so nothing may write to them later.
        """
        for row, number in enumerate(numbers):
            self.put(f"{place} {number}", partial(_row, columns, row))

    def put_cells(
        self, place: str, make_cells: Callable[[], Sequence[Buffer]], make_record: Callable[[], Record]
    ) -> None:
        """An input that is at hand in its stored form too."""
        self.put(place, make_record)

    def discard(self) -> None:  # noqa: B027
        """Forget the piece's records so far."""


def _row(columns: Mapping[str, Any], row: int) -> Record:
    values = {name: column[row] for name, column in columns.items()}
    return {name: value() if callable(value) else value for name, value in values.items()}


class PartSink(Sink):
    """Writes parts. A bad input raises or, with `skip`, is listed and left out."""

    def __init__(self, writer: PartWriter, reading: Reading, skip: bool) -> None:
        super().__init__(reading, LeftOut())
        self._writer, self._skip = writer, skip
        self.skipped: list[str] = []
        self.dropped = 0
        self._has_files = any(map(takes_files, self.schema.values()))
        self._absent = {name: None for name, field in self.schema.items() if isinstance(field, Optional)}

    def put(self, place: str, make_record: Callable[[], Record | None], path: str = "") -> None:
        record = None
        try:
            if (record := make_record()) is None:
                self.dropped += 1
                return
            if self._absent and isinstance(record, Mapping):
                record = {**self._absent, **record}
            cells = self._writer.encode(record, place)
        except MemoryError:
            raise
        except Exception as error:
            if path and isinstance(error, SchemaError | DecodeError):
                error.args = (str(error).replace(f": {path}: ", ": ", 1),)
            return self.reject(place, self._other_keys(record) or error)
        self._writer.add(cells)

    def _other_keys(self, record: Record | None) -> SchemaError | None:
        """Unlike the writer's error, it says what to do about a schema that was inferred."""
        try:
            if self.reading.all_fields and isinstance(record, Mapping):
                check_fields(record, self.schema, all_fields=True)
        except SchemaError as error:
            return error
        return None

    def put_columns(self, place: str, numbers: range, columns: Mapping[str, Any]) -> None:
        """In one batch if it can. Halving finds the bad inputs."""
        stop_check()()  # A thread cannot be killed when the pack fails.
        if len(numbers) <= _FEWEST_IN_A_BATCH or self._has_files:
            return super().put_columns(place, numbers, columns)
        with suppress(SchemaError):
            absent = {name: [None] * len(numbers) for name in self._absent}
            self._writer.put_batch(absent | dict(columns), keep=True)
            return
        for half in (slice(len(numbers) // 2), slice(len(numbers) // 2, None)):
            self.put_columns(place, numbers[half], {name: column[half] for name, column in columns.items()})

    def put_cells(
        self, place: str, make_cells: Callable[[], Sequence[Buffer]], make_record: Callable[[], Record]
    ) -> None:
        try:
            cells = make_cells()
        except (SchemaError, DecodeError) as error:
            return self.reject(place, error)
        self._writer.add(cells)

    def discard(self) -> None:
        self._writer.discard()

    def reject(self, place: str, error: Exception) -> None:
        error = _placed(place, error)
        if not self._skip:
            raise error
        is_named = str(error).startswith(place)
        self.skipped.append(str(error) if is_named else f"{place}: {type(error).__name__}: {error}")


class RewritingSink(Sink):
    """Changes each record on its way into another sink."""

    def __init__(self, sink: Sink, reading: Reading, rewrite: Callable[[Any], Record | None]) -> None:
        super().__init__(reading, sink.left_out)
        self._sink, self._rewrite = sink, rewrite

    def put(self, place: str, make_record: Callable[[], Any], path: str = "") -> None:
        def rewritten() -> Record | None:
            record = make_record()
            return None if record is None else self._rewrite(record)

        self._sink.put(place, rewritten, path)

    def reject(self, place: str, error: Exception) -> None:
        self._sink.reject(place, error)

    def discard(self) -> None:
        self._sink.discard()


def _placed(place: str, error: Exception) -> Exception:
    """Our own errors get the place in their message, and others as a note."""
    if str(error).startswith(place):
        return error
    if (
        isinstance(error, SchemaError | DecodeError | CorruptError | FileNotFoundError)
        and len(error.args) == 1
    ):
        error = in_context(error, place).with_traceback(error.__traceback__)
        error.__suppress_context__ = True
    elif hasattr(error, "add_note"):
        error.add_note(f"while packing {place}")
    return error


class Input(NamedTuple):
    place: str
    record: Any = None
    error: Exception | None = None  # If it is bad.

    def get(self) -> Record:
        if self.error is not None:
            raise _placed(self.place, self.error)
        return self.record


class _Enough(BaseException):
    """Ends a look. It is no Exception, so that no source takes it for a bad input."""


class _Peek(Sink):
    def __init__(
        self, reading: Reading, count: int | None, most_dropped: int | None, left_out: LeftOut
    ) -> None:
        super().__init__(reading, left_out)
        self._count, self._most_dropped, self._dropped = count, most_dropped, 0
        self.inputs: list[Input] = []

    def put(self, place: str, make_record: Callable[[], Record | None], path: str = "") -> None:
        try:
            record = make_record()
        except Exception as error:
            return self.reject(place, error)
        if record is None:
            self._dropped += 1
        else:
            self.inputs.append(Input(place, record))
        self._end_if_done()

    def reject(self, place: str, error: Exception) -> None:
        self.inputs.append(Input(place, error=error))
        self._end_if_done()

    def _end_if_done(self) -> None:
        if len(self.inputs) == self._count or self._dropped == self._most_dropped:
            raise _Enough


def peek(
    read: Callable[[Any, Sink], None],
    pieces: Iterable[Any],
    reading: Reading,
    count: int | None,
    most_dropped: int | None = None,
    left_out: LeftOut | None = None,
) -> list[Input]:
    """The first `count` inputs of `pieces` that are not dropped. Nothing behind them is read."""
    sink = _Peek(reading, count, most_dropped, left_out or LeftOut())
    with suppress(_Enough):
        for piece in pieces:
            read(piece, sink)
    return sink.inputs
