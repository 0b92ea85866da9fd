"""The rows of CSV and JSON Lines files, as people and spreadsheets save them."""

from __future__ import annotations

import codecs
import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from tensoryard.errors import CorruptError, SchemaError
from tensoryard.packing.sources._values import parsed_json
from tensoryard.storage import File

HEAD_ROWS = 200
MOST_LINE_CHARACTERS = 1 << 24
_DELIMITERS = ",;\t| "
_DECIMAL_COMMA = re.compile(r"[-+]?(?![1-9]\d{0,2},\d{3}$)\d[\d.]*,\d+")  # Not one that may mark thousands.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


class Row(NamedTuple):
    line: int
    cells: dict[str, Any] | str  # By column, or why the row cannot be read.


class _CsvRow(NamedTuple):
    line: int
    cells: list[str]


def _encoding_of(file: File) -> str:
    with file.open() as stream:
        start = stream.read(4096)
        if marked := next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), None):
            return marked
        for name, high_bytes in ("utf-16-le", start[1::2]), ("utf-16-be", start[::2]):
            if high_bytes.count(0) > len(high_bytes) * 3 // 4:
                return name
        if b"\0" in start:
            raise CorruptError(f"{file.name} is not text: byte {start.index(0)} is zero")
        stream.seek(0)
        valid = invalid = 0
        for text in codecs.iterdecode(iter(lambda: stream.read(1 << 20), b""), "utf-8", "replace"):
            invalid += text.count("\ufffd")
            valid += len(text) - len(text.encode("ascii", "ignore")) - text.count("\ufffd")
    if invalid <= valid:
        return "utf-8"
    warnings.warn(f"{file.name} is not UTF-8, and is read as Windows-1252", stacklevel=1)
    return "cp1252"


class ListFile:
    """Can be read any number of times, and pickles."""

    is_typed = True  # Whether the file itself tells numbers from text.
    has_decimal_commas = False

    def __init__(self, file: File) -> None:
        self.file = file
        if file.size == 0:
            file.storage.size(file.name)  # Raises if it is missing.
            raise CorruptError(f"{file.name} is empty")
        self._encoding = _encoding_of(file)

    def _lines(self) -> Iterator[str]:
        with io.TextIOWrapper(self.file.open(), self._encoding, "surrogateescape", newline="") as text:
            number = 0
            try:
                while line := text.readline(MOST_LINE_CHARACTERS):
                    number += 1
                    if len(line) == MOST_LINE_CHARACTERS:
                        raise CorruptError(f"{self.file.name}, line {number}: it is longer than 16 MiB")
                    yield line.lstrip("\ufeff").rstrip("\x1a")  # Joined files have marks inside.
            except UnicodeError as error:
                raise CorruptError(
                    f"{self.file.name} is cut or damaged after line {number} ({error})"
                ) from None

    def rows(self) -> Iterator[Row]:
        for number, line in enumerate(self._lines(), 1):
            if line.strip():
                try:
                    cells = parsed_json(line.strip())
                    yield Row(number, cells if isinstance(cells, dict) else f"{line!r:.40} is no JSON object")
                except SchemaError as error:
                    yield Row(number, f"{error}; each line must be one whole JSON object")


class CsvFile(ListFile):
    """Until `find_header`, titles and the header count as rows, and the columns have numbers for names."""

    is_typed = False

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._delimiter = max(_DELIMITERS, key=self._fit)
        if not self._fit(self._delimiter):
            self._delimiter = ","
        head = self._head(self._delimiter)
        has_commas = any(_DECIMAL_COMMA.fullmatch(cell) for _, cells in head for cell in cells)
        self.has_decimal_commas = has_commas and self._delimiter == ";"
        self._header: list[str] = []
        self._first_line = 0
        width = max((len(cells) for _, cells in head), default=0)
        self._names = [f"column{number + 1}" for number in range(width)]

    def _cells(self, delimiter: str) -> Iterator[_CsvRow]:
        """The rows that are not blank, without empty cells at their end."""
        reader, line = csv.reader(self._lines(), delimiter=delimiter, skipinitialspace=True, strict=True), 1
        try:
            for cells in reader:
                cells = [cell.strip() for cell in cells]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield _CsvRow(line, cells)
                line = reader.line_num + 1
        except csv.Error as error:
            raise CorruptError(f"{self.file.name}, line {line}: a quote is out of place ({error})") from None

    def _head(self, delimiter: str) -> list[_CsvRow]:
        head: list[_CsvRow] = []
        with suppress(CorruptError):  # Reading the rows raises it again.
            head.extend(islice(self._cells(delimiter), HEAD_ROWS))
        return head

    def _fit(self, delimiter: str) -> float:
        """How well it cuts the rows into equally many cells. A space is the last resort."""
        widths = [len(cells) for _, cells in self._head(delimiter)]
        split = Counter(width for width in widths if width > 1)
        if split.total() * 3 < len(widths) or not split:
            return 0
        if delimiter == " ":  # As in "cat/1.jpg 0"; but paths have spaces too.
            return 0.5 * all(cells[-1].isdigit() for _, cells in self._head(delimiter)[1:])
        return split.total() + max(split.values()) + 0.5 * (delimiter != ",")

    def find_header(self, is_data: Callable[[Sequence[str]], bool], is_header: Callable[[str], bool]) -> None:
        """`is_data` tells the cells of a row that has an image, and `is_header` an image column's name."""
        head = self._head(self._delimiter)
        first = next(number for number, (_, cells) in enumerate(head) if is_data(cells))
        above, below = head[:first], [cells for _, cells in head[first:]]
        width = Counter(map(len, below)).most_common(1)[0][0]
        above = [row for row in above if len(row.cells) >= min(width, 2)]  # Titles have fewer cells.
        named = [row for row in above if len(row.cells) >= width and any(map(is_header, row.cells))]
        if named:
            self._take_header(named[-1])
        elif above and not any(map(_is_like, above[0].cells, zip(*below))):
            self._take_header(above[0])
        else:  # There is no header. What stands above the first image are rows whose images are missing.
            self._first_line = (above[0] if above else head[first]).line - 1
            self._names = self._names[:width]

    def _take_header(self, header: _CsvRow) -> None:
        self._first_line, self._header = header.line, header.cells
        self._names = [name or f"column{number + 1}" for number, name in enumerate(header.cells)]
        if header.cells[0] in ("", "Unnamed: 0"):  # The row numbers of pandas or R.
            self._names[0] = ""
        if len(set(self._names)) < len(self._names):
            raise SchemaError(f"{self.file.name}: two columns have the same name, in {header.cells}")

    def rows(self) -> Iterator[Row]:
        for line, cells in self._cells(self._delimiter):
            if line <= self._first_line or cells == self._header:
                continue
            if len(cells) > len(self._names):
                cause = f"it has {len(cells)} cells for {len(self._names)} columns"
                yield Row(line, f"{cause}; put quotes around a value with {self._delimiter!r} in it")
            else:
                cells += [""] * (len(self._names) - len(cells))
                yield Row(line, {name: cell for name, cell in zip(self._names, cells) if name})


def _is_like(cell: str, column: Sequence[str]) -> bool:
    return bool(cell) and (cell in column or cell.lstrip("-").replace(".", "", 1).isdigit())
