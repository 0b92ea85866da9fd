"""Where a source puts its inputs: into parts, or into a list for a look at the first few."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from tensoryard.errors import CorruptError, DecodeError, SchemaError
from tensoryard.fields import Schema, in_context
from tensoryard.packing.sources._pictures import picture_doubt
from tensoryard.packing.sources._remarks import LeftOut
from tensoryard.runtime import stop_check
from tensoryard.storage import Buffer
from tensoryard.table import PartWriter, Record

_FEWEST_IN_A_BATCH = 8
_PICTURES_TO_JUDGE = 16  # Of each piece.


class Sink(ABC):
    """Takes one piece's inputs, with the fields of `schema`. A `place` names an input for the user."""

    schema: Schema
    left_out: LeftOut

    @abstractmethod
    def put(self, place: str, make_record: Callable[[], Record | None], path: str = "") -> None:
        """`make_record` raises for a bad input, and gives None to drop it. Errors need not repeat `path`."""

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

    def doubt(self, field: str, text: str) -> None:  # noqa: B027
        """Have the packing process warn, once for each field."""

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
        self.left_out, self.dropped = LeftOut(), 0
        self.doubts: dict[str, str] = {}  # By field.
        self._pictures = [name for name, field in self.schema.items() if field.is_picture]

    def put(self, place: str, make_record: Callable[[], Record | None], path: str = "") -> None:
        try:
            if (record := make_record()) is None:
                self.dropped += 1
                return
            cells = self._writer.encode(record, place)
        except MemoryError:
            raise
        except Exception as error:
            if path and isinstance(error, SchemaError | DecodeError):
                error.args = (str(error).replace(f": {path}: ", ": ", 1),)
            return self.reject(place, error)
        if self._writer.add(cells) < _PICTURES_TO_JUDGE:
            self._judge_pictures(place, self._writer.by_name(record, place))

    def _judge_pictures(self, place: str, record: Mapping[str, Any]) -> None:
        for name in self._pictures:
            if name not in self.doubts and (
                text := picture_doubt(name, record[name], self._pictures == [name])
            ):
                self.doubts[name] = f"{place}: the image in field {name!r} {text}"

    def put_columns(self, place: str, numbers: range, columns: Mapping[str, Any]) -> None:
        """In one batch if it can. Halving finds the bad inputs."""
        stop_check()()  # A thread cannot be killed when the pack fails.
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
        try:
            cells = make_cells()
        except (SchemaError, DecodeError) as error:
            return self.reject(place, error)
        self._writer.add(cells)

    def doubt(self, field: str, text: str) -> None:
        self.doubts.setdefault(field, text)

    def discard(self) -> None:
        self._writer.discard()

    def reject(self, place: str, error: Exception) -> None:
        error = _placed(place, error)
        if not self._skip:
            raise error
        is_named = str(error).startswith(place)
        self.skipped.append(str(error) if is_named else f"{place}: {type(error).__name__}: {error}")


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
    def __init__(self, schema: Schema, count: int, most_dropped: float, left_out: LeftOut) -> None:
        self.schema, self.left_out, self._count, self._may_drop = schema, left_out, count, most_dropped
        self.inputs: list[Input] = []

    def put(self, place: str, make_record: Callable[[], Record | None], path: str = "") -> None:
        try:
            record = make_record()
        except Exception as error:
            return self.reject(place, error)
        if record is None:
            self._may_drop -= 1
        else:
            self.inputs.append(Input(place, record))
        self._end_if_done()

    def reject(self, place: str, error: Exception) -> None:
        self.inputs.append(Input(place, error=error))
        self._end_if_done()

    def _end_if_done(self) -> None:
        if len(self.inputs) == self._count or self._may_drop <= 0:
            raise _Enough


def peek(
    read: Callable[[Any, Sink], None],
    pieces: Iterable[Any],
    schema: Schema,
    count: int,
    most_dropped: float = math.inf,
    left_out: LeftOut | None = None,
) -> list[Input]:
    """The first `count` inputs of `pieces` that are not dropped. Nothing behind them is read."""
    sink = _Peek(schema, count, most_dropped, left_out or LeftOut())
    with suppress(_Enough):
        for piece in pieces:
            read(piece, sink)
    return sink.inputs
