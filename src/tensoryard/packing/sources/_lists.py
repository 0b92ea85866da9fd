"""CSV and JSON Lines lists of images and their labels, as Kaggle's sets come."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from tensoryard.errors import CorruptError, SchemaError
from tensoryard.fields import Array, Field, Image, Json, Schema, Text, checked_schema, naming
from tensoryard.packing.sources._images import Finder, images_at, is_image_name
from tensoryard.packing.sources._list_columns import (
    Column,
    class_name,
    label_column,
    numbered_classes,
    scalar,
)
from tensoryard.packing.sources._list_files import HEAD_ROWS, CsvFile, ListFile, Row
from tensoryard.packing.sources._list_images import as_path, image_columns, is_image_column, one_folder
from tensoryard.packing.sources._shards import check_fields
from tensoryard.packing.sources._sink import Sink
from tensoryard.packing.sources._source import Source, fingerprint_of, ranges_by_count
from tensoryard.packing.sources._values import SCHEMA_ARGUMENT, null_error
from tensoryard.storage import File, files_at


class _List:
    """One file, and where its images are."""

    def __init__(self, file: File, finder: Finder) -> None:
        is_json = file.name.lower().endswith((".jsonl", ".ndjson"))
        self.file = ListFile(file) if is_json else CsvFile(file)
        found = image_columns(file, self._head(), finder)
        if isinstance(self.file, CsvFile):  # Until now its columns had only numbers.
            folders = list(chain.from_iterable(found.values()))

            def is_data(cells: Sequence[str]) -> bool:
                return any(is_image_name(c) or finder.matches(folder, c) for c in cells for folder in folders)

            self.file.find_header(is_data, is_image_column)
            found = image_columns(file, self._head(), finder)
        self.folders = {name: one_folder(file, name, folders) for name, folders in found.items()}
        self.names = list(dict.fromkeys(chain.from_iterable(self._head())))

    def _head(self) -> list[dict[str, Any]]:
        head = list(islice(self.file.rows(), HEAD_ROWS))
        if not (readable := [row.cells for row in head if isinstance(row.cells, dict)]):
            cause = f", line {head[0].line}: {head[0].cells}" if head else " has no rows"
            raise CorruptError(self.file.file.name + cause)
        return readable


class _Entry(NamedTuple):
    place: str
    cells: dict[str, Any]  # By field. Images are locations, and the other cells as the file has them.
    decimal_commas: bool
    error: Exception | None = None


class ListSource(Source):
    def __init__(self, files: Sequence[File]) -> None:
        finder = Finder()
        self._lists = first, *others = [_List(file, finder) for file in files]
        self.files = files
        for other in others:
            if set(other.names) != set(first.names) or other.folders.keys() != first.folders.keys():
                raise SchemaError(
                    f"{files[0].name} has the columns {first.names} and {other.file.file.name} has "
                    f"{other.names}; pack one of them"
                )
        self._image, *more_images = sorted(first.folders, key=lambda name: not is_image_column(name))
        label = label_column([name for name in first.names if name not in first.folders])
        columns = self._surveyed(label)
        self._columns = {"image": self._image, **({"label": label} if label else {})}
        for name in [*more_images, *columns]:
            if name != label:
                self._columns[name + "_" * (name in self._columns)] = name
        self._schema: Schema = {
            field: columns[name].field(self._count, first.file.is_typed) if name in columns else Image()
            for field, name in self._columns.items()
        }
        self._schema.setdefault("path", Text())
        self._classes: dict[str, int] = {}
        if label and self._schema["label"] == Text():
            self._classes = numbered_classes(columns[label].names, files[0].name)
            self._schema["label"] = Array("int64")

    def _rows(self) -> Iterator[tuple[_List, Row]]:
        return ((one, row) for one in self._lists for row in one.file.rows())

    def _surveyed(self, label: str | None) -> dict[str, Column]:
        columns: dict[str, Column] = {}
        self._count = 0
        for one, row in self._rows():
            self._count += 1
            for name, cell in row.cells.items() if isinstance(row.cells, dict) else ():
                if name not in one.folders:
                    if name not in columns:
                        columns[name] = Column(is_label=name == label)
                    columns[name].add(cell, one.file)
        self.inputs = self._count
        return columns

    def fingerprint(self) -> Any:
        locations = (entry.cells["image"] for entry in self._entries({"image": Image()}) if not entry.error)
        return fingerprint_of(chain(self.files, files_at(locations)))

    def metadata(self) -> dict[str, Any]:
        return {"classes": list(self._classes)} if self._classes else {}

    def infer_schema(self) -> Schema:
        with naming(self._lists[0].file.file.name):
            return checked_schema(self._schema)

    def _entries(self, schema: Schema) -> Iterator[_Entry]:
        finder = Finder()
        for one, row in self._rows():
            entry = _Entry(f"{one.file.file.name}, line {row.line}", {}, one.file.has_decimal_commas)
            try:
                if isinstance(row.cells, str):
                    raise SchemaError(row.cells)
                entry.cells.update((name, self._cell(name, one, row.cells, finder)) for name in schema)
            except (SchemaError, FileNotFoundError) as error:
                entry = _Entry(entry.place, {}, False, error.with_traceback(None))
            yield entry

    def _cell(self, field: str, one: _List, cells: dict[str, Any], finder: Finder) -> Any:
        column = self._columns.get(field, self._image)
        if column not in one.folders:
            return cells.get(column)
        if not (path := as_path(cells.get(column))):
            raise SchemaError(f"column {column!r} names no image")
        location = finder.locate([one.folders[column]], path)
        home = posixpath.dirname(one.file.file.where) + "/"
        return location if field in self._columns else location.removeprefix(home)

    def pieces(self, schema: Schema) -> Iterator[list[_Entry]]:
        with naming(self._lists[0].file.file.name):
            check_fields(self._schema, schema, all_fields=False)
        entries = self._entries(schema)
        return (list(islice(entries, len(span))) for span in ranges_by_count(self._count))

    def read(self, piece: list[_Entry], sink: Sink) -> None:
        names = [name for name in sink.schema if self._schema[name].takes_files]
        images = images_at([entry.cells[name] for entry in piece if not entry.error for name in names])
        for entry in piece:
            if entry.error:
                sink.reject(entry.place, entry.error)
            else:
                sink.put(entry.place, partial(self._record, entry, dict(zip(names, images)), sink.schema))

    def _record(self, entry: _Entry, images: dict[str, Callable[[], Any]], schema: Schema) -> dict[str, Any]:
        return {
            name: images[name]() if name in images else self._value(name, field, entry)
            for name, field in schema.items()
        }

    def _value(self, name: str, field: Field, entry: _Entry) -> Any:
        cell, is_typed = entry.cells[name], self._lists[0].file.is_typed
        if isinstance(field, Json):
            return cell if is_typed else scalar(cell, entry.decimal_commas)
        if isinstance(field, Text):
            value: Any = cell if cell is None or isinstance(cell, list | dict) else str(cell)
        elif name == "label" and self._classes:
            value = None if cell is None else self._classes.get(class_name(cell))
        else:
            value = scalar(cell, entry.decimal_commas)
            if isinstance(value, str):
                raise SchemaError(
                    f"field {name!r} is {cell!r:.60}, not a plain number; correct it, leave out thousands "
                    f"separators, or with {SCHEMA_ARGUMENT} make the field ty.Text()"
                )
        if value is None:
            raise null_error(name)
        return value
