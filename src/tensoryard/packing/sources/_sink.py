"""Where a source puts its inputs: into parts, or into a list for a look at the first few."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from tensoryard.errors import CorruptError, DecodeError, SchemaError
from tensoryard.fields import Schema, in_context
from tensoryard.storage import Buffer
from tensoryard.table import PartWriter, Record

_FEWEST_IN_A_BATCH = 8


class Sink(ABC):
    """Takes one piece's inputs, with the fields of `schema`. A `place` names an input for the user."""

    schema: Schema

    @abstractmethod
    def put(self, place: str, make_record: Callable[[], Record], path: str = "") -> None:
        """An exception from `make_record` makes the input bad. Errors need not repeat a file's `path`."""

    @abstractmethod
    def reject(self, place: str, error: Exception) -> None: ...

    def put_columns(self, place: str, numbers: range, columns: Mapping[str, Any]) -> None:
        """Many inputs, each named by `place` and its number. A value may be a call that gives it."""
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

    def __init__(self, writer: PartWriter, skip: bool) -> None:
        self.schema, self._writer, self._skip = writer.schema, writer, skip
        self.skipped: list[str] = []

    def put(self, place: str, make_record: Callable[[], Record], path: str = "") -> None:
        try:
            cells = self._writer.encode(make_record(), place)
        except MemoryError:
            raise
        except Exception as error:
            if path and isinstance(error, SchemaError | DecodeError):
                error.args = (str(error).replace(f": {path}: ", ": ", 1),)
            self.reject(place, error)
        else:
            self._writer.add(cells)

    def put_columns(self, place: str, numbers: range, columns: Mapping[str, Any]) -> None:
        """In one batch if it can. Halving finds the bad inputs."""
        if len(numbers) <= _FEWEST_IN_A_BATCH or any(field.takes_files for field in self.schema.values()):
            return super().put_columns(place, numbers, columns)
        with suppress(SchemaError):
            self._writer.put_batch(columns)
            return
        for half in (slice(len(numbers) // 2), slice(len(numbers) // 2, None)):
            self.put_columns(place, numbers[half], {name: column[half] for name, column in columns.items()})

    def put_cells(
        self, place: str, make_cells: Callable[[], Sequence[Buffer]], make_record: Callable[[], Record]
    ) -> None:
        self._writer.add(make_cells())

    def discard(self) -> None:
        self._writer.discard()

    def reject(self, place: str, error: Exception) -> None:
        named = str(error).startswith(place)
        is_ours = isinstance(error, SchemaError | DecodeError | CorruptError | FileNotFoundError)
        if not named and is_ours and len(error.args) == 1:
            error, named = in_context(error, place).with_traceback(error.__traceback__), True
            error.__suppress_context__ = True
        if self._skip:
            self.skipped.append(str(error) if named else f"{place}: {type(error).__name__}: {error}")
            return
        if not named and hasattr(error, "add_note"):
            error.add_note(f"while packing {place}")
        raise error


class Input(NamedTuple):
    place: str
    record: Any = None
    error: Exception | None = None  # If it is bad.


class _Enough(BaseException):
    """Ends a look. It is no Exception, so that no source takes it for a bad input."""


class _Peek(Sink):
    def __init__(self, schema: Schema, count: int) -> None:
        self.schema, self._count = schema, count
        self.inputs: list[Input] = []

    def put(self, place: str, make_record: Callable[[], Record], path: str = "") -> None:
        try:
            self._add(Input(place, make_record()))
        except Exception as error:
            self.reject(place, error)

    def reject(self, place: str, error: Exception) -> None:
        self._add(Input(place, error=error))

    def _add(self, one: Input) -> None:
        self.inputs.append(one)
        if len(self.inputs) == self._count:
            raise _Enough


def peek(read: Callable[[Any, Sink], None], pieces: Iterable[Any], schema: Schema, count: int) -> list[Input]:
    """The first `count` inputs of `pieces`. Nothing behind them is read."""
    sink = _Peek(schema, count)
    with suppress(_Enough):
        for piece in pieces:
            read(piece, sink)
    return sink.inputs
