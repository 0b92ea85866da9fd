"""Finding a CSV file's header among its first rows, which may begin with titles, or have none."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from tensoryard.errors import SchemaError
from tensoryard.packing.sources._csv import CsvFile, open_csv
from tensoryard.packing.sources._row_files import Line, RowFile, open_json
from tensoryard.packing.sources._text_files import TextFile
from tensoryard.storage import File

_MOST_TITLE_ROWS = 8
_NO_DELIMITER = "\uffff"  # No character of text.
_USUAL_HEADING = re.compile(r"text|content|sentence\d?|prompt|question|label|id|file_name", re.IGNORECASE)


def with_header_that_has(file: CsvFile, name: str) -> CsvFile:
    for line in file.head:
        if name in line.content:
            return file.with_header(line)
    first = file.head[0].content if file.head else []
    raise SchemaError(f"{file.text.file.name} has no column {name!r}; its first row is {first!r:.200}")


def with_header_above(
    file: CsvFile, is_data: Callable[[Sequence[str]], bool], is_heading: Callable[[str], bool]
) -> CsvFile:
    """For a list of images. `is_data` tells a row that has one, and `is_heading` their column's name."""
    first = next((n for n, line in enumerate(file.head) if is_data(line.content)), len(file.head) - 1)
    below = file.head[first:]
    width = _usual_width(below)
    above = [line for line in file.head[:first] if len(line.content) >= min(width, 2)]  # Titles are shorter.
    if named := [line for line in above if len(line.content) >= width and any(map(is_heading, line.content))]:
        return file.with_header(named[-1])
    if above and not _is_like_rows(above[0], below):
        return file.with_header(above[0])
    # There is no header. What stands above the first image are rows whose images are missing.
    return replace(file, first_line=(above or below)[0].number, width=width)


def open_table_of_text(file: File, encoding: str | None) -> RowFile:
    """A file whose header no images need to show."""
    text = TextFile(file, encoding)
    return open_json(text) or _with_text_header(open_csv(text, may_use_spaces=False))


def _with_text_header(file: CsvFile) -> CsvFile:
    first = file.head[0].content if file.head else []
    if len(first) == 1 and _USUAL_HEADING.fullmatch(first[0]):  # What seems to part the cells is in the text.
        whole = replace(file, delimiter=_NO_DELIMITER, has_quotes=True)
        file = whole if whole.head[:1] == file.head[:1] else replace(whole, delimiter=",")
        header: Line | None = file.head[0]
    else:
        header = _text_header(file.head)
    spaced = replace(file, keeps_spaces=True)
    if header is None:
        return spaced
    # Spaces around cells are part of the text, unless the header has such spaces too.
    has_spaces = not any(line.content == header.content for line in spaced.head)
    return (file if has_spaces else spaced).with_header(header)


def _text_header(head: Sequence[Line]) -> Line | None:
    """The first full row, unless a later one has the usual headings, or it is like the rows below it."""
    width = _usual_width(head) if head else 0
    full = [line for line in head[:_MOST_TITLE_ROWS] if len(line.content) >= width]
    for line in full:
        is_short = not any(_is_sentence(cell) or _is_number(cell) for cell in line.content)
        if (is_short or line is full[0]) and any(map(_USUAL_HEADING.fullmatch, line.content)):
            return line
    if not full:
        return None
    first, below = full[0], [line for line in head if line.number > full[0].number]
    columns = _columns_below(first, below)
    if any(not _is_number(cell) and all(map(_is_number, column)) for cell, column in columns):
        return first
    has_sentence = any(_is_sentence(cell) and any(map(_is_sentence, column)) for cell, column in columns)
    is_only_row = not below and any(_is_sentence(cell) or _is_number(cell) for cell in first.content)
    return None if has_sentence or is_only_row or _is_like_rows(first, below) else first


def _usual_width(lines: Sequence[Line]) -> int:
    return Counter(len(line.content) for line in lines).most_common(1)[0][0]


def _is_number(cell: str) -> bool:
    return cell.lstrip("-").replace(".", "", 1).isdigit()


def _is_sentence(cell: str) -> bool:
    return len(cell.split()) > 4 or cell.endswith((".", "!"))


def _columns_below(line: Line, below: Sequence[Line]) -> list[tuple[str, list[str]]]:
    """Each cell that is not empty, with the cells under it, if there are some."""
    columns = ([row.content[n] for row in below if n < len(row.content)] for n in range(len(line.content)))
    return [(cell, column) for cell, column in zip(line.content, columns) if cell and column]


def _is_like_rows(line: Line, below: Sequence[Line]) -> bool:
    """Whether it has a number above numbers, or one of a column's few values. A heading may recur in text."""
    for cell, column in _columns_below(line, below):
        has_classes = 3 * len(set(column)) <= 2 * (len(column) + 1)
        # A class has at least a quarter of an even share of the rows.
        is_a_class = has_classes and 4 * column.count(cell) * len(set(column)) >= len(column)
        if is_a_class or (_is_number(cell) and any(map(_is_number, column))):
            return True
    return False
