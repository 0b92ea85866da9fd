"""The rows of a CSV file, as people and spreadsheets save it."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice

from tensoryard.errors import CorruptError, SchemaError
from tensoryard.packing.sources._media import is_media_name
from tensoryard.packing.sources._row_files import HEAD_ROWS, Line, Row, RowFile
from tensoryard.packing.sources._text_files import (
    MOST_LINE_CHARACTERS,
    TextFile,
    encoding_advice,
    is_undecoded,
)

_DELIMITERS = ",;\t|"
_DECIMAL_COMMA = re.compile(r"[-+]?(?![1-9]\d{0,2},\d{3}$)\d[\d.]*,\d+")  # Not one that may mark thousands.


@dataclass(frozen=True)
class CsvFile(RowFile):
    """Without a `header`, columns are called column1, column2 and so on."""

    delimiter: str = ","
    header: Sequence[str] = ()
    width: int = 0
    first_line: int = 1  # Of its rows. Titles and the header come before it.
    keeps_spaces: bool = False  # Around cells.
    has_quotes: bool = True  # If not, a quote is a character like any other.
    joins_rest: bool = False  # All that follows a row's first cell is its second.
    is_typed = False

    def with_header(self, line: Line) -> CsvFile:
        if any(map(is_undecoded, line.content)):
            raise SchemaError(f"{self.place(line.number)}: {encoding_advice(self.text.encoding)}")
        file = replace(self, header=line.content, width=len(line.content), first_line=line.number + 1)
        if len(set(file.columns())) < file.width:
            raise SchemaError(f"{self.text.file.name}: two columns have the same name, in {line.content}")
        return file

    def columns(self) -> list[str]:
        return self._names

    @cached_property
    def _names(self) -> list[str]:
        names = [name or f"column{number}" for number, name in enumerate(self.header or [""] * self.width, 1)]
        if self.header and self.header[0] in ("", "Unnamed: 0"):  # The row numbers of pandas or R.
            names[0] = ""
        return names

    @cached_property
    def head(self) -> list[Line]:
        """The first rows, with the titles and the header."""
        head: list[Line] = []
        with suppress(CorruptError):  # Reading the rows raises it again.
            head.extend(islice(self._all_lines(), HEAD_ROWS))
        return head

    @cached_property
    def has_decimal_commas(self) -> bool:
        cells = chain.from_iterable(line.content for line in self.head)
        return self.delimiter == ";" and any(map(_DECIMAL_COMMA.fullmatch, cells))

    def lines(self) -> Iterator[Line]:
        # Joined files repeat their header. A lone word, though, may be a document.
        repeated = None if self.keeps_spaces and self.width == 1 else self.header
        return (
            line for line in self._all_lines() if line.number >= self.first_line and line.content != repeated
        )

    def parse(self, line: Line) -> Row:
        cells = line.content
        if any(map(is_undecoded, cells)):
            return Row(line.number, encoding_advice(self.text.encoding))
        if len(cells) > self.width:
            cause = f"it has {len(cells)} cells for {self.width} columns"
            return Row(line.number, f"{cause}; put quotes around a value with {self.delimiter!r} in it")
        cells = cells + [""] * (self.width - len(cells))
        return Row(line.number, {name: cell for name, cell in zip(self._names, cells) if name})

    def shows_quotes_as_text(self) -> bool:
        """In its first rows, and so for the rows before that quote too."""
        try:
            with suppress(CorruptError):
                list(islice(self._split_quoted(self.text.lines()), HEAD_ROWS))
        except _QuotesAreText:
            return True
        return False

    def _all_lines(self) -> Iterator[Line]:
        """The rows that are not blank, without empty cells at their end."""
        for number, cells in self._split():
            if not self.keeps_spaces:
                cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if any(map(str.strip, cells)):
                if self.delimiter == " ":
                    cells = _rejoined(cells, self.joins_rest)
                yield Line(number, cells, sum(map(len, cells)))

    def _split(self) -> Iterator[tuple[int, list[str]]]:
        """The number of each row's first line, and its cells."""
        lines, number = self.text.lines(), 1
        if self.has_quotes:
            try:
                yield from self._split_quoted(lines)
                return
            except _QuotesAreText as found:
                lines, number = chain(found.lines, lines), found.number
        yield from enumerate((line.rstrip("\r\n").split(self.delimiter) for line in lines), number)

    def _split_quoted(self, lines: Iterator[str]) -> Iterator[tuple[int, list[str]]]:
        """Files with tabs or bars often leave quotes unescaped, as one shows that CSV cannot explain."""
        csv.field_size_limit(max(csv.field_size_limit(), MOST_LINE_CHARACTERS))
        may_be_text, taken, number, tabs = self.delimiter in "\t|", list[str](), 1, None

        def noted() -> Iterator[str]:
            for line in lines:
                taken.append(line)
                yield line

        source = noted() if may_be_text else lines
        reader = csv.reader(
            source, delimiter=self.delimiter, skipinitialspace=not self.keeps_spaces, strict=True
        )
        try:
            for cells in reader:
                if len(taken) > 1:
                    counts = {line.count(self.delimiter) for line in taken}
                    are_like_rows = counts == {tabs or len(cells) - 1} and 0 not in counts
                    if are_like_rows:
                        raise csv.Error(f"it joins {len(taken)} lines that look like rows")
                    may_be_text = False  # A cell with a line break was quoted properly.
                tabs = len(cells) - 1 if cells else tabs
                taken.clear()
                yield number, cells
                number = reader.line_num + 1
        except csv.Error as error:
            if may_be_text:
                raise _QuotesAreText(number, taken) from None
            raise CorruptError(
                f"{self.place(number)}: a quote is out of place ({error}); put quotes around a value that "
                "has one, and write that one twice"
            ) from None


class _QuotesAreText(Exception):
    def __init__(self, number: int, lines: list[str]) -> None:
        self.number, self.lines = number, lines  # From the row on that shows it.


def open_csv(text: TextFile, may_use_spaces: bool) -> CsvFile:
    """With the delimiter that best cuts its first rows. Titles and a header still count as rows."""
    file = max((CsvFile(text, delimiter) for delimiter in _DELIMITERS), key=_fit)
    if not _fit(file):
        file = (may_use_spaces and _with_spaces(text)) or CsvFile(text)
    file = replace(file, has_quotes=not file.shows_quotes_as_text())
    return replace(file, width=max((len(line.content) for line in file.head), default=0))


def _fit(file: CsvFile) -> float:
    """How well its delimiter cuts the rows into equally many cells."""
    split = Counter(len(line.content) for line in file.head if len(line.content) > 1)
    if not split or 3 * split.total() < len(file.head):
        return 0
    return split.total() + max(split.values()) + 0.5 * (file.delimiter != ",")


def _with_spaces(text: TextFile) -> CsvFile | None:
    """For lines like "cat/1.jpg 0" or "7 golden retriever", which may follow titles and a header."""
    file = CsvFile(text, " ")

    def is_row(cells: Sequence[str]) -> bool:
        has_id = any(map(str.isdigit, cells[0])) or cells[-1].isdigit()
        return len(cells) > 1 and (has_id or any(map(is_media_name, cells)))

    rows = [line.content for line in file.head if is_row(line.content)]
    if 2 * len(rows) < len(file.head) or not rows:
        return None
    has_phrases = len(set(map(len, rows))) > 1 and not any(map(is_media_name, chain(*(r[1:] for r in rows))))
    return replace(file, joins_rest=has_phrases)


def _rejoined(cells: list[str], joins_rest: bool) -> list[str]:
    """In "my cat.jpg 4", only the last space parts two cells."""
    end = next((number + 1 for number, cell in enumerate(cells) if is_media_name(cell)), 0)
    if end >= 2 and not cells[0].isdigit():
        cells = [" ".join(cells[:end]), *cells[end:]]
    return [cells[0], " ".join(cells[1:])] if joins_rest and len(cells) > 1 else cells
