"""The field types for plain Python values: bytes, text and JSON."""

from __future__ import annotations

import json
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensoryard.errors import SchemaError
from tensoryard.fields._arrow import import_pyarrow
from tensoryard.fields._field import Field, LazyColumn, Outline, Strip
from tensoryard.format import UINT8, Output, Spans
from tensoryard.storage import Buffer

MAX_JSON_DEPTH = 100


class _OneByteString(Field):
    def strips(self, name: str) -> list[Strip]:
        return [Strip(name, UINT8, None)]

    @abstractmethod
    def from_spans(self, spans: Spans) -> list[Any]:
        """The values of a whole column, since a call for each would cost more than decoding does."""

    def lazy_column(self, spans: Sequence[Spans], ids: np.ndarray) -> LazyColumn:
        return _ByteStrings(self, spans, ids)

    def lengths(self, outline: Outline) -> np.ndarray:
        return outline.cell_sizes(0)

    def to_arrow(self, column: LazyColumn) -> Any:
        return import_pyarrow().array(column.spans[0].copies(as_text=True), "string")


class _ByteStrings(LazyColumn):
    def decode(self, output: Output) -> list[Any]:
        return self.field.from_spans(self.spans[0])


@dataclass(frozen=True)
class Bytes(_OneByteString):
    """A field of byte strings of any length. A batch of them is a list.

    Example:
        schema = {"audio": ty.Bytes()}
    """

    def to_cells(self, value: Any) -> Sequence[Buffer]:
        if not isinstance(value, bytes | bytearray | memoryview):
            raise SchemaError(f"expected bytes, got {type(value).__name__}")
        return (bytes(value),)

    def from_cells(self, cells: Sequence[memoryview]) -> bytes:
        return bytes(cells[0])

    def from_spans(self, spans: Spans) -> list[bytes]:
        return spans.copies()

    def to_arrow(self, column: LazyColumn) -> Any:
        return import_pyarrow().array(column.spans[0].copies(), "binary")


@dataclass(frozen=True)
class Text(_OneByteString):
    """A field of strings of any length. A batch of them is a list.

    Example:
        schema = {"caption": ty.Text()}
    """

    # Lone surrogates pass, since that is how Python spells a file name that is not UTF-8.
    def to_cells(self, value: Any) -> Sequence[Buffer]:
        if not isinstance(value, str):
            raise SchemaError(f"expected str, got {type(value).__name__}")
        return (value.encode("utf-8", "surrogatepass"),)

    def from_cells(self, cells: Sequence[memoryview]) -> str:
        return str(cells[0], "utf-8", "surrogatepass")

    def from_spans(self, spans: Spans) -> list[str]:
        return spans.copies(as_text=True)


@dataclass(frozen=True)
class Json(_OneByteString):
    """A field of nested dicts with string keys, lists, strings, finite numbers, booleans and None.

    Tuples come back as lists. What JSON would change in any other way is refused.

    Example:
        schema = {"annotations": ty.Json()}
    """

    def to_cells(self, value: Any) -> Sequence[Buffer]:
        text = json.dumps(plain_json(value), separators=(",", ":"), ensure_ascii=False)
        return (text.encode("utf-8", "surrogatepass"),)

    def from_cells(self, cells: Sequence[memoryview]) -> Any:
        return json.loads(bytes(cells[0]))

    def from_spans(self, spans: Spans) -> list[Any]:
        return list(map(json.loads, spans.copies()))

    def to_arrow(self, column: LazyColumn) -> Any:
        return import_pyarrow().array(list(map(json.dumps, self.from_spans(column.spans[0]))), "string")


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
