"""Lists of images and their labels, as Kaggle's sets come: CSV, JSON, or lines like "a.jpg 4"."""

from __future__ import annotations

import dataclasses
import posixpath
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from tensoryard.errors import Error, SchemaError
from tensoryard.fields import Array, ListOf, Optional, Schema, checked_schema, naming, required
from tensoryard.packing.sources._classes import check_same_numbers
from tensoryard.packing.sources._list_columns import cell_reader
from tensoryard.packing.sources._list_images import as_path
from tensoryard.packing.sources._list_layout import ImageList, ListLayout, open_image_list
from tensoryard.packing.sources._list_survey import rows_of, survey
from tensoryard.packing.sources._media import Finder, files_name, media_at_each
from tensoryard.packing.sources._sink import Reading, Sink
from tensoryard.packing.sources._source import About, Choices, Source, fingerprint_of, ranges_by_count
from tensoryard.packing.sources._values import check_fields, is_other_split, split_of, takes_files
from tensoryard.storage import File, file_at, files_at, is_url, joined

_MOST_OTHER_SPLITS = 4


class _Entry(NamedTuple):
    place: str
    list_number: int
    cells: dict[str, Any]  # By field, as the file has them.
    locations: dict[str, list[str]]  # Of the images of each field, unless it is null.
    error: Exception | None = None


class ListSource(Source):
    def __init__(self, files: Sequence[File], choices: Choices, layout: ListLayout) -> None:
        finder = Finder()
        self._lists = first, *others = [open_image_list(f, finder, layout, choices.encoding) for f in files]
        for file, other in zip(files[1:], others):
            if set(other.names) != set(first.names) or other.folders.keys() != first.folders.keys():
                raise SchemaError(
                    f"{files[0].name} has the columns {first.names} and {file.name} has {other.names}; pack "
                    "one of them"
                )
        self._survey = found = survey(self._lists, choices)
        self._has_map = choices.has_map
        self._list_fields = {n for n, field in found.schema.items() if isinstance(required(field), ListOf)}
        images = first.folders[found.image]
        self.about = About(
            f"a list of {files_name(first.fields[found.image])}",
            found.count,
            files,
            folder=images if is_url(images) or is_url(first.home) else "",
            metadata={"classes": list(found.classes)} if found.classes else {},
            details={"columns": found.columns, "images in": first.folders[found.image]},
            is_partial=found.count == choices.most_inputs,
        )
        if found.classes and choices.infers_classes and not self.about.is_partial:
            self._check_other_splits(finder, choices, layout)

    def _check_other_splits(self, finder: Finder, choices: Choices, layout: ListLayout) -> None:
        choices, layout = (
            dataclasses.replace(choices, keeps_names=True),
            dataclasses.replace(layout, root=None),
        )
        for path in islice(_other_splits(self.about.files, finder), _MOST_OTHER_SPLITS):
            try:
                theirs = survey([open_image_list(file_at(path), finder, layout, choices.encoding)], choices)
            except (Error, OSError, ValueError):
                continue  # It need not be a list like this one.
            check_same_numbers(self.about.files[0].name, self._survey.classes, path, theirs.classes)

    def fingerprint(self) -> Any:
        entries = self._entries({n: field for n, field in self._survey.schema.items() if takes_files(field)})
        return fingerprint_of(
            chain(self.about.files, files_at(chain.from_iterable(map(_locations, entries))))
        )

    def infer_schema(self) -> Schema:
        with naming(self.about.files[0].name):
            return checked_schema(self._survey.schema)

    def pieces(self, schema: Schema) -> Iterator[list[_Entry]]:
        ours = self._survey.schema
        with naming(self.about.files[0].name):
            check_fields(ours, schema)
            for name, field in schema.items():
                if name in ours and takes_files(ours[name]) and isinstance(field, Array):
                    raise SchemaError(f"field {name!r} holds image files; ty.Mask() keeps their numbers")
        entries = self._entries({name: field for name, field in schema.items() if name in ours})
        return (list(islice(entries, len(span))) for span in ranges_by_count(self._survey.count))

    def _entries(self, schema: Schema) -> Iterator[_Entry]:
        finder = Finder()
        for number, row in rows_of(self._lists, self._survey.count):
            one = self._lists[number]
            entry = _Entry(one.rows.place(row.number), number, {}, {})
            try:
                if isinstance(row.cells, str):
                    raise SchemaError(row.cells)
                self._fill(entry, schema, one, row.cells, finder)
            except (SchemaError, FileNotFoundError) as error:
                entry = _Entry(entry.place, number, {}, {}, error.with_traceback(None))
            yield entry

    def _fill(
        self, entry: _Entry, schema: Schema, one: ImageList, cells: dict[str, Any], finder: Finder
    ) -> None:
        for name, field in schema.items():
            column = self._survey.columns.get(name, self._survey.image)
            cell = cells.get(column)
            if column not in one.folders:
                if column in cells:
                    entry.cells[name] = cell
            elif cell not in (None, ""):
                paths = map(as_path, cell if isinstance(cell, list) else [cell])
                locations = [finder.locate([one.folders[column]], path) for path in paths]
                if name in self._survey.columns:
                    entry.locations[name] = locations
                else:
                    entry.cells[name] = locations[0].removeprefix(one.home + "/")
            elif isinstance(field, Optional) or self._has_map:
                entry.cells[name] = None
            else:
                raise SchemaError(f"column {column!r} names no image; if it may not, use ty.Optional(...)")

    def read(self, piece: list[_Entry], sink: Sink) -> None:
        contents = media_at_each([location for entry in piece for location in _locations(entry)])
        readers = {number: self._readers(number, sink.reading) for number in {e.list_number for e in piece}}
        keeps_absent = sink.reading.as_is and sink.reading.all_fields

        def record_of(entry: _Entry, files: dict[str, list[Callable[[], Any]]]) -> dict[str, Any]:
            record = {}
            for name, read in readers[entry.list_number].items():
                if name in files:
                    values = [content() for content in files[name]]
                    record[name] = values if name in self._list_fields else values[0]
                elif name in entry.cells or not keeps_absent:
                    record[name] = read(entry.cells.get(name))
            return record

        for entry in piece:
            if entry.error:
                sink.reject(entry.place, entry.error)
            else:
                files = {name: list(islice(contents, len(some))) for name, some in entry.locations.items()}
                sink.put(entry.place, partial(record_of, entry, files))

    def _readers(self, list_number: int, reading: Reading) -> dict[str, Callable[[Any], Any]]:
        rows, classes = self._lists[list_number].rows, {"label": self._survey.classes}
        return {
            name: cell_reader(name, field, rows, classes.get(name), reading.as_is)
            for name, field in reading.schema.items()
        }


def _locations(entry: _Entry) -> Iterator[str]:
    return chain.from_iterable(entry.locations.values())


def _other_splits(files: Sequence[File], finder: Finder) -> Iterator[str]:
    """As train.csv is to val.csv, or train/labels.csv to val/labels.csv."""
    home, name = posixpath.split(files[0].where)
    ending, ours = name.partition(".")[2], {file.where for file in files}
    if split_of(name):
        names = [n for n in finder.names(home) if split_of(n) and n.partition(".")[2] == ending]
        yield from (path for n in names if (path := joined(home, n)) not in ours)
    elif split_of(own := posixpath.basename(home)):
        folders = [n for n in finder.names(joined(home, "..")) if is_other_split(own, n)]
        yield from (path for n in folders if (path := joined(home, f"../{n}/{name}")) not in ours)
