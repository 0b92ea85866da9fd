"""CSV and JSON files whose rows are the records themselves, such as documents of text."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

from tensoryard.errors import CorruptError, SchemaError
from tensoryard.fields import Field, Json, Schema
from tensoryard.packing.sources._csv_header import open_table_of_text
from tensoryard.packing.sources._infer import merged_field
from tensoryard.packing.sources._list_columns import PROSE_NAME, Column, cell_reader, is_prose
from tensoryard.packing.sources._list_images import is_image_column, is_image_heading, paths_in
from tensoryard.packing.sources._media import is_media_name
from tensoryard.packing.sources._row_files import HEAD_ROWS, Line, RowFile
from tensoryard.packing.sources._shards import Shard
from tensoryard.packing.sources._sink import Sink
from tensoryard.packing.sources._source import Choices
from tensoryard.packing.sources._text_files import is_undecoded
from tensoryard.packing.sources._values import check_fields
from tensoryard.storage import File, file_at, joined

_SAMPLE_BYTES = 1 << 20
_FILE_NAME = re.compile(r"[^\0\n:]{1,255}\.[A-Za-z][A-Za-z0-9]{1,4}")


class _Lines(NamedTuple):
    """A piece that carries its input, since a file of text cannot be entered in the middle."""

    lines: list[Line]
    error: CorruptError | SchemaError | None = None  # What ended the file after them.


class TextShard(Shard):
    def __init__(self, file: File, encoding: str | None, is_shared: bool = True) -> None:
        """If `is_shared`, this process reads the file, and hands its lines to all workers."""
        super().__init__(file)
        self._encoding, self._is_shared = encoding, is_shared

    @cached_property
    def _rows(self) -> RowFile:
        return open_table_of_text(self.file, self._encoding)

    def _sample(self) -> list[dict[str, Any]]:
        """The file's first rows, and its last ones if they are at hand."""
        with closing(self._cut(_SAMPLE_BYTES)) as pieces:
            lines, error = next(pieces)
        if error and not lines:
            raise error
        rows = [self._rows.parse(line).cells for line in chain(lines, self._rows.last_lines())]
        if readable := [cells for cells in rows if isinstance(cells, dict)]:
            return readable
        cause = f"{self._rows.place(lines[0].number)}: {rows[0]}" if lines else f"{self.name} has no rows"
        raise error or CorruptError(cause)

    def holds_text(self) -> bool:
        """Whether its rows are plainly content, and not the ids of images that could not be found."""
        rows = self._sample()
        names = {name for row in rows for name in row}
        if any(map(is_image_heading, names)):
            return False
        is_wide = len(names) > 2 and not any(map(is_image_column, names)) and "column1" not in names
        has_lists = any(isinstance(cell, list | dict) for cell in rows[0].values())
        columns = ([row.get(name) for row in rows[:HEAD_ROWS]] for name in names)
        return is_wide or has_lists or any(map(PROSE_NAME.search, names)) or any(map(is_prose, columns))

    def first_row(self) -> dict[str, Any]:
        return self._sample()[0]

    def names_media(self) -> bool:
        cells = (cell for row in self._sample()[:HEAD_ROWS] for cell in row.values())
        return any(map(is_media_name, chain.from_iterable(map(paths_in, cells))))

    def refuse_other_files(self) -> None:
        """Refuse rows that name files beside them, since the table would hold only the names."""
        for name, cell in chain.from_iterable(row.items() for row in self._sample()[:8]):
            if not isinstance(cell, str) or not _FILE_NAME.fullmatch(cell):
                continue
            path = joined(posixpath.dirname(self.file.where), cell.replace("\\", "/"))
            if path != self.file.where and file_at(path).size:
                raise SchemaError(
                    f"{self.name}: column {name!r} names files such as {cell!r}, which pack cannot read; "
                    "pass an iterable of records with their bytes, or, to pack the rows without them, name "
                    "the columns with fields="
                )

    def fields(self, choices: Choices) -> Schema:
        rows, columns = self._sample(), dict[str, Column]()
        for cells in rows:
            for name, cell in cells.items():
                if name not in columns:
                    columns[name] = Column(name)
                columns[name].add(cell, self._rows)
        return {name: column.field(len(rows)) for name, column in columns.items()}

    def merged(self, fields: Sequence[Mapping[str, Field | None]]) -> Schema:
        """A key that a file lacks is null in its rows."""
        names = dict.fromkeys(chain.from_iterable(fields))
        if not names:
            return super().merged(fields)
        return {name: merged_field([one.get(name) for one in fields]) for name in names}

    def spans(self, schema: Schema, piece_bytes: int) -> Iterator[_Lines | range]:
        yield from self._cut(piece_bytes) if self._is_shared else [range(self.file.size)]

    def _cut(self, piece_bytes: int) -> Generator[_Lines, None, None]:
        lines, size = [], 0
        try:
            for line in self._rows.lines():
                lines.append(line)
                if (size := size + line.size) >= piece_bytes:
                    yield _Lines(lines)
                    lines, size = [], 0
        except (CorruptError, SchemaError) as error:
            yield _Lines(lines, error)
        else:
            yield _Lines(lines)

    def read(self, span: _Lines | range, sink: Sink) -> None:
        lines, error = span if isinstance(span, _Lines) else (self._rows.lines(), None)
        reading, rows = sink.reading, self._rows
        schema = reading.schema
        if reading.as_is and reading.all_fields and not rows.is_typed:
            schema = {name: schema.get(name, Json()) for name in rows.columns() if name}
        readers = {
            name: cell_reader(name, field, rows, as_is=reading.as_is) for name, field in schema.items()
        }
        is_unchanged = reading.as_is and reading.all_fields and rows.is_typed

        def record_of(line: Line) -> dict[str, Any]:
            cells = rows.parse(line).cells
            if isinstance(cells, str):
                raise SchemaError(cells)
            if is_unchanged:
                return cells
            if reading.all_fields and not cells.keys() <= schema.keys():
                check_fields([*schema, *cells], schema, all_fields=True)
            record = {name: read(cells.get(name)) for name, read in readers.items()}
            if rows.is_typed and "\\u" in line.content:
                _check_escapes(record)
            return record

        for line in lines:
            sink.put(rows.place(line.number), partial(record_of, line))
        if error:
            raise error


def _check_escapes(record: Mapping[str, Any]) -> None:
    for name, value in record.items():
        if isinstance(value, str) and is_undecoded(value):
            raise SchemaError(
                f"field {name!r} has half of an escaped character, such as \\ud83d; leave such rows out with "
                "on_error='skip'"
            )
