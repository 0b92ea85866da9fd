"""Files of rows, and those among them that are JSON: a record on each line, or an array of records."""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, ClassVar, NamedTuple, TextIO

from tensoryard.errors import CorruptError, SchemaError
from tensoryard.packing.sources._text_files import (
    MOST_LINE_CHARACTERS,
    TextFile,
    encoding_advice,
    is_undecoded,
)
from tensoryard.packing.sources._values import parsed_json

HEAD_ROWS = 200
_JSON_NAME = re.compile(r".*\.(json|jsonl|ndjson)(\.gz|\.zst)?", re.IGNORECASE | re.DOTALL)
_SPACE = re.compile(r"\s*")
_CHUNK_CHARACTERS = 1 << 20
_TAIL_BYTES = 1 << 18


class Line(NamedTuple):
    """A row that is not parsed yet: a record as JSON, or the cells of a CSV row."""

    number: int
    content: Any
    size: int


class Row(NamedTuple):
    number: int
    cells: dict[str, Any] | str  # By column, or why the row cannot be read.


@dataclass(frozen=True)
class RowFile(ABC):
    """It can be read any number of times, and pickles."""

    text: TextFile
    is_typed: ClassVar[bool] = True  # Whether the file itself tells numbers from text.

    @abstractmethod
    def lines(self) -> Iterator[Line]: ...

    @property
    def has_decimal_commas(self) -> bool:
        return False

    def parse(self, line: Line) -> Row:
        if is_undecoded(line.content):
            return Row(line.number, encoding_advice(self.text.encoding))
        try:
            cells = parsed_json(line.content.strip())
        except SchemaError as error:
            return Row(line.number, f"{error}; each line must be one whole JSON object")
        if not isinstance(cells, dict):
            return Row(line.number, f"{line.content!r:.40} is no JSON object")
        return Row(line.number, cells)

    def rows(self) -> Iterator[Row]:
        return map(self.parse, self.lines())

    def last_lines(self) -> list[Line]:
        """Some, without their numbers, if they can be read without the others."""
        return []

    def place(self, number: int) -> str:
        return f"{self.text.file.name}, line {number}"

    def columns(self) -> list[str]:
        """Their names, in the file's order."""
        rows = islice(self.rows(), HEAD_ROWS)
        return list(dict.fromkeys(name for row in rows if isinstance(row.cells, dict) for name in row.cells))


class JsonLines(RowFile):
    def lines(self) -> Iterator[Line]:
        return (
            Line(n, line, len(line))
            for n, line in enumerate(self.text.lines(), 1)
            if not line.isspace() and line
        )

    def last_lines(self) -> list[Line]:
        file = self.text.file
        if file.size <= _TAIL_BYTES or file.name.lower().endswith((".gz", ".zst")):
            return []
        tail = file.read(file.size - _TAIL_BYTES, _TAIL_BYTES).tobytes()
        lines = tail.decode(self.text.encoding or "utf-8", "replace").split("\n")
        return [Line(0, line, len(line)) for line in lines[1:]]


class JsonArray(RowFile):
    """Read item by item, since the array may be larger than the memory."""

    def place(self, number: int) -> str:
        return f"{self.text.file.name}, item {number}"

    def lines(self) -> Iterator[Line]:
        number = 0
        try:
            with self.text.opened() as stream:
                for number, item in enumerate(_items(stream)):
                    yield Line(number, item, len(item))
        except CorruptError as error:
            raise CorruptError(f"{self.text.file.name}, at or after item {number}: {error}") from None


def _items(stream: TextIO) -> Iterator[str]:
    """The text of each item of the array that `stream` holds."""
    decoder, text, at = json.JSONDecoder(), "", 0

    def read_on() -> bool:
        nonlocal text, at
        more = stream.read(_CHUNK_CHARACTERS)
        text, at = text[at:] + more, 0
        return bool(more)

    def next_character() -> str:
        nonlocal at
        while (at := _SPACE.match(text, at).end()) == len(text) and read_on():  # type: ignore[union-attr]
            pass
        return text[at : at + 1]

    for number in count():
        mark = next_character()
        at += 1
        if mark == "]" or (number == 0 and next_character() == "]"):
            at += mark != "]"
            break
        if mark != ("," if number else "["):
            raise CorruptError("the array is cut, or a comma is missing")
        next_character()
        while True:
            try:
                end = decoder.raw_decode(text, at)[1]
                break
            except (ValueError, RecursionError) as error:
                if len(text) - at > MOST_LINE_CHARACTERS or not read_on():
                    raise CorruptError(f"an item is cut, no JSON, or longer than 16 MiB ({error})") from None
        yield text[at:end]
        at = end
    if next_character().strip("\x1a"):
        raise CorruptError("more follows the array")


def open_json(text: TextFile) -> RowFile | None:
    """None if the file's name is not that of JSON."""
    if not (match := _JSON_NAME.fullmatch(text.file.name)):
        return None
    if match[1].lower() == "json" and _first_character(text) == "[":
        return JsonArray(text)
    opened = JsonLines(text)
    if match[1].lower() == "json" and not match[2]:
        lines = list(islice(opened.lines(), 2))
        is_whole = bool(lines) and lines[0].content.rstrip().endswith("}")
        if len(lines) < 2 or not (is_whole or lines[1].content.startswith("{")):
            raise SchemaError(
                f"{text.file.name} is one JSON value, and not an array of records or one on each line; load "
                "it, and pass ty.pack its records"
            )
    return opened


def _first_character(text: TextFile) -> str:
    try:
        with text.opened() as stream:
            return stream.read(4096).lstrip("\ufeff \t\r\n")[:1]
    except CorruptError:
        return ""  # Reading its lines reports that, with the place.
