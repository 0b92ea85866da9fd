"""What all field types share, and the three that hold plain Python values."""

from __future__ import annotations

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensoryard.errors import DecodeError, SchemaError
from tensoryard.format import RESERVED_PREFIX, UINT8, DType, Output, Spans
from tensoryard.storage import Buffer

MAX_JSON_DEPTH = 100


class Strip(NamedTuple):
    """A tensor in every part that has one cell for each record. A field is stored as one or more strips."""

    name: str
    dtype: DType
    shape: tuple[int, ...] | None  # Of a cell. None: cells vary in length, and offsets delimit them.
    derived: bool = False  # Only a help to readers: it is not content, and a part may lack it.

    @property
    def offsets_name(self) -> str:
        return f"{RESERVED_PREFIX}offsets/{self.name}"

    @property
    def cell_bytes(self) -> int | None:
        return None if self.shape is None else math.prod(self.shape) * self.dtype.itemsize


# One strip's cells for many records: a list, or the rows of a contiguous uint8 matrix.
Cells = Sequence[Buffer] | np.ndarray


def in_context(error: Exception, place: str) -> Exception:
    return type(error)(f"{place}: {error}")


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Put `place` before the message of an error about a value."""
    try:
        yield
    except (SchemaError, DecodeError) as error:
        raise in_context(error, place) from None


class Field(ABC):
    """The type of a table's column. Subclasses are frozen dataclasses, stored in the manifest."""

    @abstractmethod
    def _strips(self, name: str) -> list[Strip]: ...

    @abstractmethod
    def _encode(self, value: Any) -> Sequence[Buffer]:
        """A value's cell in each strip; SchemaError or DecodeError if it cannot be stored."""

    @abstractmethod
    def _decode(self, cells: Sequence[memoryview]) -> Any:
        """The value of these cells, sharing no memory with them."""

    def _encoder(self) -> Callable[[Any], Sequence[Buffer]]:
        """`_encode`, or a quicker equal for a writer to keep."""
        return self._encode

    def _decoder(self, first: int) -> Callable[[Sequence[memoryview]], Any]:
        """`_decode` for a whole record's cells, of which this field's start at `first`."""
        ours = slice(first, first + len(self._strips("")))
        return lambda cells: self._decode(cells[ours])

    def _encode_column(self, values: Any) -> list[Cells]:
        encoded = []
        try:
            for value in values:
                encoded.append(self._encode(value))
        except (SchemaError, DecodeError) as error:
            raise in_context(error, f"row {len(encoded)}") from None
        return list(zip(*encoded))

    def _decode_column(self, strips: Sequence[Spans], output: Output) -> Any:
        return [self._decode(cells) for cells in zip(*(spans.views() for spans in strips))]


class _OneByteString(Field):
    def _strips(self, name: str) -> list[Strip]:
        return [Strip(name, UINT8, None)]


@dataclass(frozen=True)
class Bytes(_OneByteString):
    """A byte string of any length."""

    def _encode(self, value: Any) -> Sequence[Buffer]:
        if not isinstance(value, bytes | bytearray | memoryview):
            raise SchemaError(f"expected bytes, got {type(value).__name__}")
        return (bytes(value),)

    def _decode(self, cells: Sequence[memoryview]) -> bytes:
        return bytes(cells[0])


@dataclass(frozen=True)
class Text(_OneByteString):
    """A string of any length."""

    # Lone surrogates pass, since that is how Python spells a file name that is not UTF-8.
    def _encode(self, value: Any) -> Sequence[Buffer]:
        if not isinstance(value, str):
            raise SchemaError(f"expected str, got {type(value).__name__}")
        return (value.encode("utf-8", "surrogatepass"),)

    def _decode(self, cells: Sequence[memoryview]) -> str:
        return str(cells[0], "utf-8", "surrogatepass")


@dataclass(frozen=True)
class Json(_OneByteString):
    """Nested dicts with string keys, lists, strings, finite numbers, booleans and None."""

    def _encode(self, value: Any) -> Sequence[Buffer]:
        text = json.dumps(plain_json(value), separators=(",", ":"), ensure_ascii=False)
        return (text.encode("utf-8", "surrogatepass"),)

    def _decode(self, cells: Sequence[memoryview]) -> Any:
        return json.loads(bytes(cells[0]))


def plain_json(value: Any, depth: int = 0) -> Any:
    """A copy of `value` as JSON will return it; SchemaError where that would lose something."""
    if depth > MAX_JSON_DEPTH:
        raise SchemaError(f"the value contains itself, or is nested deeper than {MAX_JSON_DEPTH} levels")
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise SchemaError(f"JSON would turn the key {key!r} into text; use string keys")
        return {key: plain_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_json(item, depth + 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise SchemaError(f"JSON cannot hold {value}; use None, or an Array field")
    if value is None or isinstance(value, str | int | float):
        return value
    raise SchemaError(f"JSON cannot hold a {type(value).__name__}")
