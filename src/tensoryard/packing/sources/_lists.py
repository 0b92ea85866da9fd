"""Lists of images and their labels, as Kaggle's sets come: CSV, JSON Lines, or lines like "a.jpg 4"."""

from __future__ import annotations

import dataclasses
import posixpath
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from tensoryard.errors import Error, SchemaError
from tensoryard.fields import Array, Image, Schema, Text, checked_schema, naming
from tensoryard.packing.sources._classes import FEWEST_ROWS_TO_JUDGE, doubt_classes, doubt_shift, numbered
from tensoryard.packing.sources._images import Finder, images_at, is_image_name
from tensoryard.packing.sources._list_columns import LABEL_NAMES, PROSE_NAME, Column, cell_value
from tensoryard.packing.sources._list_files import Row
from tensoryard.packing.sources._list_images import as_path, is_image_column, list_option
from tensoryard.packing.sources._list_layout import ImageList, Layout
from tensoryard.packing.sources._remarks import doubt
from tensoryard.packing.sources._shards import check_fields
from tensoryard.packing.sources._sink import Sink
from tensoryard.packing.sources._source import (
    PREVIEW_INPUTS,
    Choices,
    Source,
    fingerprint_of,
    ranges_by_count,
)
from tensoryard.packing.sources._values import is_other_split, split_of
from tensoryard.storage import File, file_at, files_at, joined

_MOST_OTHER_SPLITS = 4
_FOLDER = "the image's folder"  # A column that a list of bare paths gains.


class _Entry(NamedTuple):
    place: str
    list_number: int
    cells: dict[str, Any]  # By field. Images are locations, and the other cells as the file has them.
    error: Exception | None = None


class ListSource(Source):
    format = "a list of images"

    def __init__(self, files: Sequence[File], choices: Choices, layout: Layout) -> None:
        finder = Finder(choices.is_preview)
        self.files, self.choices, self._layout = files, choices, layout
        self._lists = first, *others = [ImageList(file, finder, layout) for file in files]
        for other in others:
            if set(other.names) != set(first.names) or other.folders.keys() != first.folders.keys():
                raise SchemaError(
                    f"{files[0].name} has the columns {first.names} and {other.file.file.name} has "
                    f"{other.names}; pack one of them"
                )
        images = sorted(first.folders, key=lambda name: (name != first.image, not is_image_column(name)))
        self._image, self._has_only_paths = images[0], len(first.names) == 1
        label, columns = self._surveyed([name for name in first.names if name not in images])
        if _FOLDER in columns and self._is_label_asked_for:
            label = _FOLDER
        elif folders := columns.pop(_FOLDER, None):
            self._doubt_folders(folders)
        self._columns = {"image": self._image, **({"label": label} if label else {})}
        for name in [*images[1:], *columns]:
            if name != label:
                self._columns[name + "_" * (name in self._columns)] = name
        self._schema: Schema = {
            field: columns[name].field(self._count, first.file.is_typed) if name in columns else Image()
            for field, name in self._columns.items()
        }
        for field, name in () if choices.wanted else self._columns.items():
            if name in columns and not (name == label and choices.has_classes):
                columns[name].doubt_words(files[0].name, name, self._schema[field])
        self._schema.setdefault("path", Text())
        self._classes: dict[str, int] = {}
        if label and self._schema["label"] == Text():
            self._classes, self._schema["label"] = numbered(columns[label].names), Array("int64")
            if choices.doubts_labels:
                self._doubt_labels(columns[label], finder)
        elif label and choices.doubts_labels and self._schema["label"] == Array("int64"):
            self._doubt_numbers(label, columns[label])

    @property
    def _is_label_asked_for(self) -> bool:
        return self.choices.has_classes or "label" in (self.choices.wanted or ())

    def _rows(self) -> Iterator[tuple[int, Row]]:
        rows = ((number, row) for number, one in enumerate(self._lists) for row in one.file.rows())
        for number, row in islice(rows, PREVIEW_INPUTS if self.choices.is_preview else None):
            if self._has_only_paths and isinstance(row.cells, dict):
                *folders, _ = as_path(row.cells.get(self._image)).replace("\\", "/").split("/")
                if folders and folders[-1].strip("."):
                    row.cells[_FOLDER] = folders[-1]
            yield number, row

    def _surveyed(self, names: Sequence[str]) -> tuple[str | None, dict[str, Column]]:
        """Read all rows, for the label's column and for what each column without images holds."""
        called = {name.lower(): name for name in names}
        label = self._lists[0].label or next((called[name] for name in LABEL_NAMES if name in called), None)
        is_lone = label is None and len(names) == 1 and not is_image_column(names[0])
        is_asked_for = self._is_label_asked_for
        if is_lone and (is_asked_for or not PROSE_NAME.search(names[0])):
            label = names[0]
        columns: dict[str, Column] = {}
        self._count = 0
        for one in () if self.choices.is_preview else self._lists:
            one.file.text.check_whole_encoding()
        for number, row in self._rows():
            self._count += 1
            for name, cell in row.cells.items() if isinstance(row.cells, dict) else ():
                if name not in self._lists[number].folders:
                    if name not in columns:
                        columns[name] = Column(is_label=name in (label, _FOLDER))
                    columns[name].add(cell, self._lists[number].file)
        self.is_partial = self.choices.is_preview and self._count == PREVIEW_INPUTS
        self.inputs = self._count
        if label and is_lone and not is_asked_for and self._is_no_label(label, columns[label]):
            label = None
        return label, columns

    def _is_no_label(self, name: str, column: Column) -> bool:
        """Whether a column that is the label only for lack of others holds something else."""
        if column.field(self._count, self._lists[0].file.is_typed) != Text():
            return False
        if column.names and all(map(is_image_name, column.names)):
            doubt(f"{self.files[0].name}: the images of column {name!r} were not found, so it stays text")
            return True
        return name in (self.choices.wanted or ()) or column.is_free_text(self._count)

    def _doubt_folders(self, column: Column) -> None:
        if self.choices.doubts_labels and len(column.names) > 1:
            doubt(
                f"{self.files[0].name} has no label, but its images lie in folders such as "
                f"{sorted(column.names)[:3]}; if those are the classes, pass fields=['image', 'label', "
                "'path'], and else the same without 'label'"
            )

    def _doubt_labels(self, column: Column, finder: Finder) -> None:
        place = self.files[0].name
        if len(self._classes) == 1 and self._count > 1:
            doubt(f"{place} has only the class {min(self._classes)!r}, so every label is 0; see classes=")
        elif column.is_free_text(self._count):
            doubt(
                f"{place}: column {self._columns['label']!r} gives {len(self._classes)} classes for "
                f"{self._count} rows; if it is text, make 'label' a ty.Text() in schema=, or choose another "
                f"column with {list_option('label')}"
            )
        else:
            doubt_classes(place, self._classes)
        for path in islice(self._other_splits(finder), _MOST_OTHER_SPLITS):
            with suppress(Error, OSError, ValueError):  # It need not be a list like this one.
                choices = dataclasses.replace(self.choices, has_classes=True)
                other = ListSource([file_at(path)], choices, dataclasses.replace(self._layout, root=None))
                doubt_shift(place, self._classes, path, other._classes)

    def _doubt_numbers(self, name: str, column: Column) -> None:
        is_guess = self._layout.label is None and name.lower() not in LABEL_NAMES
        if len(column.names) == 1 and self._count >= FEWEST_ROWS_TO_JUDGE and not self.is_partial:
            cause = f"is {min(column.names)} in every row"
        elif is_guess and column.counts_rows(self._count):
            cause = "counts the rows"
        else:
            return
        doubt(
            f"{self.files[0].name}: the label, column {name!r}, {cause}; choose another column with "
            f"{list_option('label')}, or leave it out with fields="
        )

    def _other_splits(self, finder: Finder) -> Iterator[str]:
        """As train.csv is to val.csv, or train/labels.csv to val/labels.csv."""
        home, name = posixpath.split(self.files[0].where)
        ending, ours = name.partition(".")[2], {file.where for file in self.files}
        if split_of(name):
            names = [n for n in finder.names(home) if split_of(n) and n.partition(".")[2] == ending]
            yield from (path for n in names if (path := joined(home, n)) not in ours)
        elif split_of(own := posixpath.basename(home)):
            folders = [n for n in finder.names(joined(home, "..")) if is_other_split(own, n)]
            yield from (path for n in folders if (path := joined(home, f"../{n}/{name}")) not in ours)

    def fingerprint(self) -> Any:
        names = [name for name, field in self._schema.items() if field.takes_files]
        entries = (entry for entry in self._entries(names) if not entry.error)
        return fingerprint_of(chain(self.files, files_at(e.cells[name] for e in entries for name in names)))

    def metadata(self) -> dict[str, Any]:
        return {"classes": list(self._classes)} if self._classes else {}

    def describe(self) -> dict[str, Any]:
        return {"columns": dict(self._columns), "images in": self._lists[0].folders[self._image]}

    def infer_schema(self) -> Schema:
        with naming(self.files[0].name):
            return checked_schema(self._schema)

    def _entries(self, names: Sequence[str]) -> Iterator[_Entry]:
        finder = Finder(self.choices.is_preview)
        for number, row in self._rows():
            one = self._lists[number]
            entry = _Entry(f"{one.file.file.name}, line {row.line}", number, {})
            try:
                if isinstance(row.cells, str):
                    raise SchemaError(row.cells)
                entry.cells.update((name, self._cell(name, one, row.cells, finder)) for name in names)
            except (SchemaError, FileNotFoundError) as error:
                entry = _Entry(entry.place, number, {}, error.with_traceback(None))
            yield entry

    def _cell(self, field: str, one: ImageList, cells: dict[str, Any], finder: Finder) -> Any:
        column = self._columns.get(field, self._image)
        if column not in one.folders:
            return cells.get(column)
        if not (path := as_path(cells.get(column))):
            raise SchemaError(f"column {column!r} names no image")
        location = finder.locate([one.folders[column]], path)
        return location if field in self._columns else location.removeprefix(one.home + "/")

    def pieces(self, schema: Schema) -> Iterator[list[_Entry]]:
        with naming(self.files[0].name):
            check_fields(self._schema, schema, all_fields=False)
            for name, field in schema.items():
                if self._schema[name].takes_files and isinstance(field, Array):
                    raise SchemaError(f"field {name!r} holds image files; ty.Mask() keeps their numbers")
        entries = self._entries(list(schema))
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
        file, record = self._lists[entry.list_number].file, {}
        for name, field in schema.items():
            classes = self._classes if name == "label" else None
            record[name] = (
                images[name]()
                if name in images
                else cell_value(name, entry.cells[name], field, file, classes)
            )
        return record
