"""What every source of records offers, and where it puts them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from tensoryard.errors import CorruptError, DecodeError, SchemaError
from tensoryard.fields import Image, Schema, in_context
from tensoryard.format import PART_BYTES
from tensoryard.table import PartWriter, Record

# Enough pieces to keep workers busy, unless that would make them tiny.
WANTED_PIECES = 32
FEWEST_IN_A_PIECE = 16
PIECE_BYTES = PART_BYTES * 15 // 16  # The rest of the part is for offsets, labels and seek indexes.
BATCH_BYTES = 4 << 20
_FEWEST_IN_A_BATCH = 8
_SMALLEST_PIECE_BYTES = 4 << 20


class Sink:
    """Takes one piece's inputs. A bad one raises or, with `skip`, is listed and left out."""

    def __init__(self, writer: PartWriter, skip: bool) -> None:
        self.writer, self.schema = writer, writer.schema
        self.skipped: list[str] = []
        self._skip = skip

    def put(self, place: str, make_record: Callable[[], Record], path: str = "") -> None:
        """An exception from `make_record` makes the input bad.

        `place` names the input for the user. If that is a file's name, errors need not repeat its `path`.
        """
        try:
            cells = self.writer.encode(make_record(), place)
        except MemoryError:
            raise
        except Exception as error:
            if path and isinstance(error, SchemaError | DecodeError):
                error.args = (str(error).replace(f": {path}: ", ": ", 1),)
            self.reject(place, error)
        else:
            self.writer.add(cells)

    def put_columns(self, place: str, numbers: range, columns: Mapping[str, Any]) -> None:
        """Many inputs at once, each named by `place` and its number. Halving finds the bad ones.

        A value may be a call that gives it, or raises.
        """
        if len(numbers) <= _FEWEST_IN_A_BATCH or any(isinstance(f, Image) for f in self.schema.values()):
            for row, number in enumerate(numbers):
                self.put(f"{place} {number}", partial(_row, columns, row))
            return
        with suppress(SchemaError):
            self.writer.put_batch(columns)
            return
        for half in (slice(len(numbers) // 2), slice(len(numbers) // 2, None)):
            self.put_columns(place, numbers[half], {name: column[half] for name, column in columns.items()})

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


def _row(columns: Mapping[str, Any], row: int) -> Record:
    values = {name: column[row] for name, column in columns.items()}
    return {name: value() if callable(value) else value for name, value in values.items()}


class Source(ABC):
    """Inputs, cut into pieces that workers pack on their own.

    The cut depends on the source alone, so that the table does not depend on the workers. Workers inherit
    the source by a fork; pieces reach them pickled.
    """

    inputs: int | None = None  # How many, if that is known.
    is_remote = False  # Whether it reads from S3, which a forked child cannot.
    all_fields = False  # Whether the schema was inferred, so that leaving a field out would be a loss.

    def identity(self) -> Any:
        return self.fingerprint()

    def fingerprint(self) -> Any:
        """A few JSON values that change when the inputs do, as far as that is cheap to know."""
        return None

    @abstractmethod
    def infer_schema(self) -> Schema: ...

    @abstractmethod
    def pieces(self, schema: Schema) -> Iterable[Any]: ...

    @abstractmethod
    def read(self, piece: Any, sink: Sink) -> None: ...

    def metadata(self) -> dict[str, Any]:
        return {}

    def needs_this_process(self, schema: Schema | None) -> bool:
        """Whether `infer_schema` (for None) or `read` must not run in a worker."""
        return schema is None


def piece_bytes_for(total: int) -> int:
    return min(max(total // WANTED_PIECES, _SMALLEST_PIECE_BYTES), PIECE_BYTES)


def ranges_by_size(sizes: Sequence[int]) -> Iterator[range]:
    """Cut inputs of known sizes into pieces that each fill about one part at most."""
    wanted, start, filled = sum(sizes) // WANTED_PIECES, 0, 0
    for number, size in enumerate(sizes):
        enough = filled >= wanted and number - start >= FEWEST_IN_A_PIECE
        if number > start and (enough or filled + size > PIECE_BYTES):
            yield range(start, number)
            start, filled = number, 0
        filled += size
    if start < len(sizes):
        yield range(start, len(sizes))


def ranges_by_count(count: int) -> Iterator[range]:
    """Cut inputs of unknown sizes into pieces, at most about a thousand."""
    length = max(min(max(count // WANTED_PIECES, FEWEST_IN_A_PIECE), 4096), count // 1024)
    return (range(start, min(start + length, count)) for start in range(0, count, length))
