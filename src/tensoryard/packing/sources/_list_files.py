"""The rows of CSV and JSON Lines files, as people and spreadsheets save them."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from tensoryard.errors import CorruptError, SchemaError
from tensoryard.packing.sources._images import is_image_name
from tensoryard.packing.sources._text_files import MOST_LINE_CHARACTERS, TextFile
from tensoryard.packing.sources._values import parsed_json
from tensoryard.storage import File

HEAD_ROWS = 200
_MOST_TITLE_ROWS = 8
_DELIMITERS = ",;\t| "
_NO_DELIMITER = "\uffff"  # No character of text.
_DECIMAL_COMMA = re.compile(r"[-+]?(?![1-9]\d{0,2},\d{3}$)\d[\d.]*,\d+")  # Not one that may mark thousands.
_JSON_NAME = re.compile(r".*\.(json|jsonl|ndjson)(\.gz|\.zst)?", re.IGNORECASE | re.DOTALL)
_WITHOUT_QUOTES = "if quotes are only text here, pass ty.pack a csv.DictReader with quoting=csv.QUOTE_NONE"
_USUAL_HEADING = re.compile(r"text|content|sentence\d?|prompt|question|label|id|file_name", re.IGNORECASE)


class Line(NamedTuple):
    """A row that is not parsed yet: a line of JSON, or the cells of a CSV row."""

    number: int
    content: Any
    size: int


class Row(NamedTuple):
    line: int
    cells: dict[str, Any] | str  # By column, or why the row cannot be read.


class ListFile:
    """JSON Lines. It can be read any number of times, and pickles."""

    is_typed = True  # Whether the file itself tells numbers from text.
    has_decimal_commas = False

    def __init__(self, file: File) -> None:
        self.file, self.text = file, TextFile(file)

    def lines(self) -> Iterator[Line]:
        return (Line(n, line, len(line)) for n, line in enumerate(self.text.lines(), 1) if line.strip())

    def parse(self, line: Line) -> Row:
        try:
            cells = parsed_json(line.content.strip())
        except SchemaError as error:
            return Row(line.number, f"{error}; each line must be one whole JSON object")
        return Row(
            line.number, cells if isinstance(cells, dict) else f"{line.content!r:.40} is no JSON object"
        )

    def rows(self) -> Iterator[Row]:
        return map(self.parse, self.lines())

    def columns(self) -> list[str]:
        """Their names, in the file's order."""
        rows = islice(self.rows(), HEAD_ROWS)
        return list(dict.fromkeys(name for row in rows if isinstance(row.cells, dict) for name in row.cells))


class CsvFile(ListFile):
    """Until a header is found, titles and the header count as rows, and columns have numbers for names."""

    is_typed = False

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._keeps_spaces = False
        self._delimiter = max(_DELIMITERS, key=self._fit)
        if not self._fit(self._delimiter):
            self._delimiter = ","
        head = self._head(self._delimiter)
        has_commas = any(_DECIMAL_COMMA.fullmatch(cell) for row in head for cell in row.content)
        self.has_decimal_commas = has_commas and self._delimiter == ";"
        self._header: list[str] = []
        self._first_line = 0
        width = max((len(row.content) for row in head), default=0)
        self._names = [f"column{number + 1}" for number in range(width)]

    def _split(self, delimiter: str) -> Iterator[Line]:
        """The rows that are not blank, without empty cells at their end."""
        csv.field_size_limit(max(csv.field_size_limit(), MOST_LINE_CHARACTERS))
        trims, number = not self._keeps_spaces, 1
        reader = csv.reader(self.text.lines(), delimiter=delimiter, skipinitialspace=trims, strict=True)
        try:
            for cells in reader:
                cells = [cell.strip() for cell in cells] if trims else cells
                while cells and not cells[-1]:
                    cells.pop()
                if any(map(str.strip, cells)):
                    cells = _with_whole_path(cells) if delimiter == " " else cells
                    yield Line(number, cells, sum(map(len, cells)))
                number = reader.line_num + 1
        except csv.Error as error:
            raise CorruptError(
                f"{self.file.name}, line {number}: a quote is out of place ({error}); {_WITHOUT_QUOTES}"
            ) from None

    def _head(self, delimiter: str) -> list[Line]:
        head: list[Line] = []
        with suppress(CorruptError):  # Reading the rows raises it again.
            head.extend(islice(self._split(delimiter), HEAD_ROWS))
        return head

    def _fit(self, delimiter: str) -> float:
        """How well it cuts the rows into equally many cells. A space is the last resort."""
        rows = [row.content for row in self._head(delimiter)]
        split = Counter(len(cells) for cells in rows if len(cells) > 1)
        if split.total() * 3 < len(rows) or not split:
            return 0
        if delimiter == " ":  # As in "cat/1.jpg 0"; but text has spaces too.
            return 0.5 * all(cells[-1].isdigit() or any(map(is_image_name, cells)) for cells in rows[1:])
        return split.total() + max(split.values()) + 0.5 * (delimiter != ",")

    def find_header(self, is_data: Callable[[Sequence[str]], bool], is_header: Callable[[str], bool]) -> None:
        """`is_data` tells the cells of a row that has an image, and `is_header` an image column's name."""
        head = self._head(self._delimiter)
        first = next((n for n, row in enumerate(head) if is_data(row.content)), len(head) - 1)
        below = [row.content for row in head[first:]]
        width = Counter(map(len, below)).most_common(1)[0][0]
        above = [row for row in head[:first] if len(row.content) >= min(width, 2)]  # Titles have fewer cells.
        named = [row for row in above if len(row.content) >= width and any(map(is_header, row.content))]
        if named:
            self._take_header(named[-1])
        elif above and not any(map(_is_like, above[0].content, zip(*below))):
            self._take_header(above[0])
        else:  # There is no header. What stands above the first image are rows whose images are missing.
            self._first_line = (above[0] if above else head[first]).number - 1
            self._names = self._names[:width]

    def find_header_with(self, name: str) -> None:
        head = self._head(self._delimiter)
        header = next((row for row in head if name in row.content), None)
        if header is None:
            first = head[0].content if head else []
            raise SchemaError(f"{self.file.name} has no column {name!r}; its first row is {first!r:.200}")
        self._take_header(header)

    def find_text_header(self) -> None:
        """For a file without images. Spaces around cells are kept, unless its header has such spaces."""
        head = self._head(self._delimiter)
        is_one_column = head and len(head[0].content) == 1 and _USUAL_HEADING.fullmatch(head[0].content[0])
        if is_one_column or self._delimiter == " ":  # Whatever seemed to part the cells is in the text.
            is_bare = is_one_column and self._head(_NO_DELIMITER)[:1] == head[:1]
            self._delimiter = _NO_DELIMITER if is_bare else ","
            head = self._head(self._delimiter)
        width = (
            1 if is_one_column or not head else Counter(len(row.content) for row in head).most_common(1)[0][0]
        )
        full = [row for row in head[:_MOST_TITLE_ROWS] if len(row.content) >= width]
        named = [
            row for row in full if _are_headings(row) and any(map(_USUAL_HEADING.fullmatch, row.content))
        ]
        below = zip(*(row.content for row in head if full and row.number > full[0].number))
        if named:
            self._take_header(named[0])
        elif full and _are_headings(full[0]) and not any(map(_is_like, full[0].content, below)):
            self._take_header(full[0])
        self._keeps_spaces = True
        if self._header:
            self._keeps_spaces = any(row.content == self._header for row in self._head(self._delimiter))

    def _take_header(self, header: Line) -> None:
        self._first_line, self._header = header.number, header.content
        self._names = [name or f"column{number + 1}" for number, name in enumerate(self._header)]
        if self._header[0] in ("", "Unnamed: 0"):  # The row numbers of pandas or R.
            self._names[0] = ""
        if len(set(self._names)) < len(self._names):
            raise SchemaError(f"{self.file.name}: two columns have the same name, in {self._header}")

    def columns(self) -> list[str]:
        return self._names

    def lines(self) -> Iterator[Line]:
        # Joined files repeat their header. A lone word, though, may be a document.
        repeated = None if self._keeps_spaces and len(self._header) == 1 else self._header
        rows = self._split(self._delimiter)
        return (row for row in rows if row.number > self._first_line and row.content != repeated)

    def parse(self, line: Line) -> Row:
        cells = line.content
        if len(cells) > len(self._names):
            cause = f"it has {len(cells)} cells for {len(self._names)} columns"
            return Row(line.number, f"{cause}; put quotes around a value with {self._delimiter!r} in it")
        if self._delimiter == "\t" and len(cells) > 1:  # Many such files leave their quotes unescaped.
            tabs = [text.count("\t") for text in "\t".join(cells).split("\n")]
            if len(tabs) > 1 and set(tabs) == {len(self._names) - 1}:
                return Row(
                    line.number, f"a quote joins {len(tabs)} lines that look like rows; {_WITHOUT_QUOTES}"
                )
        cells = cells + [""] * (len(self._names) - len(cells))
        return Row(line.number, {name: cell for name, cell in zip(self._names, cells) if name})


def open_list(file: File) -> ListFile:
    return ListFile(file) if _JSON_NAME.fullmatch(file.name) else CsvFile(file)


def open_text(file: File) -> ListFile:
    """A file whose header no images need to show."""
    opened = open_list(file)
    if isinstance(opened, CsvFile):
        opened.find_text_header()
    return opened


def _with_whole_path(cells: list[str]) -> list[str]:
    """In "my cat.jpg 4", only the last space parts two cells."""
    end = next((number + 1 for number, cell in enumerate(cells) if is_image_name(cell)), 0)
    return cells if end < 2 or cells[0].isdigit() else [" ".join(cells[:end]), *cells[end:]]


def _is_number(cell: str) -> bool:
    return cell.lstrip("-").replace(".", "", 1).isdigit()


def _is_like(cell: str, column: Sequence[str]) -> bool:
    return bool(cell) and (cell in column or _is_number(cell))


def _are_headings(row: Line) -> bool:
    return not any(
        len(cell.split()) > 4 or cell.endswith((".", "!")) or _is_number(cell) for cell in row.content
    )
