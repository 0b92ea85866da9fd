"""CSV and JSON Lines files whose rows are the records themselves, such as documents of text."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import closing
from functools import cached_property, partial
from typing import Any, NamedTuple

from tensoryard.errors import CorruptError, SchemaError
from tensoryard.fields import Schema, Text
from tensoryard.packing.sources._images import is_image_name
from tensoryard.packing.sources._list_columns import PROSE_NAME, Column, cell_value, is_prose
from tensoryard.packing.sources._list_files import HEAD_ROWS, Line, ListFile, open_text
from tensoryard.packing.sources._list_images import is_image_heading
from tensoryard.packing.sources._shards import Shard
from tensoryard.packing.sources._sink import Sink
from tensoryard.packing.sources._source import Choices
from tensoryard.storage import File

_SAMPLE_BYTES = 1 << 20


class _Lines(NamedTuple):
    """A piece that carries its input, since a file of text cannot be entered in the middle."""

    lines: list[Line]
    error: CorruptError | None = None  # What ended the file after them.


class TextShard(Shard):
    def __init__(self, file: File, is_shared: bool = True) -> None:
        """If `is_shared`, this process reads the file, and hands its lines to all workers."""
        super().__init__(file)
        self._is_shared = is_shared

    @cached_property
    def _text(self) -> ListFile:
        return open_text(self.file)

    def _sample(self) -> list[dict[str, Any]]:
        with closing(self._cut(_SAMPLE_BYTES)) as pieces:
            lines, error = next(pieces)
        rows = [self._text.parse(line).cells for line in lines]
        if readable := [cells for cells in rows if isinstance(cells, dict)]:
            return readable
        cause = f", line {lines[0].number}: {rows[0]}" if rows else " has no rows"
        raise error or CorruptError(self.name + cause)

    def holds_text(self) -> bool:
        """Whether its rows are plainly content, and not the ids of images that could not be found."""
        rows = self._sample()
        names = {name for row in rows for name in row}
        if any(map(is_image_heading, names)):
            return False
        has_lists = any(isinstance(cell, list | dict) for cell in rows[0].values())
        columns = ([row.get(name) for row in rows[:HEAD_ROWS]] for name in names)
        return has_lists or any(map(PROSE_NAME.search, names)) or any(map(is_prose, columns))

    def names_image_files(self) -> bool:
        cells = (cell for row in self._sample()[:HEAD_ROWS] for cell in row.values())
        return any(isinstance(cell, str) and is_image_name(cell) for cell in cells)

    def fields(self, choices: Choices) -> Schema:
        rows, columns = self._sample(), dict[str, Column]()
        for cells in rows:
            for name, cell in cells.items():
                columns.setdefault(name, Column()).add(cell, self._text)
        fields = {name: column.field(len(rows), self._text.is_typed) for name, column in columns.items()}
        for name in () if choices.wanted else fields:
            columns[name].doubt_words(self.name, name, fields[name])
        return fields

    def spans(self, schema: Schema, piece_bytes: int) -> Iterator[_Lines | range]:
        yield from self._cut(piece_bytes) if self._is_shared else [range(self.file.size)]

    def _cut(self, piece_bytes: int) -> Generator[_Lines, None, None]:
        lines, size = [], 0
        try:
            for line in self._text.lines():
                lines.append(line)
                if (size := size + line.size) >= piece_bytes:
                    yield _Lines(lines)
                    lines, size = [], 0
        except CorruptError as error:
            yield _Lines(lines, error)
        else:
            yield _Lines(lines)

    def read(self, span: _Lines | range, sink: Sink, all_fields: bool) -> None:
        lines, error = span if isinstance(span, _Lines) else (self._text.lines(), None)
        for line in lines:
            sink.put(f"{self.name}, line {line.number}", partial(self._record, line, sink, all_fields))
        if error:
            raise error

    def _record(self, line: Line, sink: Sink, all_fields: bool) -> dict[str, Any]:
        cells = self._text.parse(line).cells
        if isinstance(cells, str):
            raise SchemaError(cells)
        if all_fields and not cells.keys() <= sink.schema.keys():
            for name in cells.keys() - sink.schema.keys():
                sink.left_out.add(
                    f"value(s) of {name!r}", "the first rows lack it; make it ty.Json() in schema="
                )
        record = {}
        for name, field in sink.schema.items():
            record[name] = cell_value(name, cells.get(name), field, self._text)
            if isinstance(field, Text):
                _check_unicode(name, record[name])
        return record


def _check_unicode(name: str, text: Any) -> None:
    try:
        if isinstance(text, str) and not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        raise SchemaError(
            f"field {name!r} is not valid text at character {error.start}; save the file as UTF-8, or for a "
            "broken escape such as \\ud83d, leave such rows out with on_error='skip'"
        ) from None
