"""How one list of images is laid out: as the user says, or else as its first rows show."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any

from tensoryard.errors import CorruptError, SchemaError
from tensoryard.fields import Field, field_for_file
from tensoryard.packing.sources._csv import CsvFile, open_csv
from tensoryard.packing.sources._csv_header import with_header_above, with_header_that_has
from tensoryard.packing.sources._list_images import ImageSearch, is_image_column, paths_in
from tensoryard.packing.sources._media import Finder, is_media_name
from tensoryard.packing.sources._row_files import HEAD_ROWS, RowFile, open_json
from tensoryard.packing.sources._text_files import TextFile, encoding_advice
from tensoryard.storage import File, Location, is_url, joined, open_storage


@dataclass(frozen=True)
class ListLayout:
    """What the user says. A column is given by its name, or by its position from 0."""

    image: str | int | None = None
    label: str | int | None = None
    root: Location | None = None


@dataclass(frozen=True)
class ImageList:
    """One file, and where its images are."""

    rows: RowFile
    names: list[str]  # Of its columns.
    folders: dict[str, str]  # For each column of images.
    fields: dict[str, Field]  # For each of those, that of one file.
    image: str | None  # The columns that the user chose.
    label: str | None

    @cached_property
    def home(self) -> str:
        return posixpath.dirname(self.rows.text.file.where)


def open_image_list(file: File, finder: Finder, layout: ListLayout, encoding: str | None) -> ImageList:
    search, text = ImageSearch(file, finder, _root(file, layout.root)), TextFile(file, encoding)
    rows = open_json(text) or _with_header(open_csv(text, may_use_spaces=True), search, finder, layout)
    image, label, head = _column(rows, layout.image), _column(rows, layout.label), _head(rows)
    found = search.columns(head, image)
    found.pop(label or "", None)
    if not found:
        raise SchemaError(f"{file.name}: column {label!r} names the images, so it is not the label")
    folders = {name: search.one_folder(name, candidates) for name, candidates in found.items()}
    fields = {name: _field(head, name, folder, finder) for name, folder in folders.items()}
    return ImageList(rows, list(dict.fromkeys(chain.from_iterable(head))), folders, fields, image, label)


def _root(file: File, root: Location | None) -> str | None:
    if root is None:
        return None
    path = os.path.expanduser(os.fsdecode(root))
    beside = path if is_url(path) else joined(posixpath.dirname(file.where), path)
    return open_storage(beside if is_url(beside) or os.path.isdir(beside) else path).where()


def _field(head: Sequence[dict[str, Any]], column: str, folder: str, finder: Finder) -> Field:
    paths = chain.from_iterable(paths_in(row.get(column)) for row in head)
    files = chain.from_iterable(finder.matches(folder, path) for path in paths)
    return next(filter(None, map(field_for_file, files)))


def _with_header(file: CsvFile, search: ImageSearch, finder: Finder, layout: ListLayout) -> CsvFile:
    if names := [name for name in (layout.image, layout.label) if isinstance(name, str)]:
        return with_header_that_has(file, names[0])
    head = _head(file)
    found = search.columns(head, _column(file, layout.image))
    ids = {name: _ids_in([row.get(name, "") for row in head], found[name], finder) for name in found}

    def is_data(cells: Sequence[str]) -> bool:
        has_id = any(cell in ids.get(name, ()) for name, cell in zip(file.columns(), cells))
        return has_id or any(map(is_media_name, cells))

    return with_header_above(file, is_data, is_image_column)


def _column(rows: RowFile, chosen: str | int | None) -> str | None:
    if chosen is None:
        return None
    names = rows.columns()
    name = names[chosen] if isinstance(chosen, int) and -len(names) <= chosen < len(names) else chosen
    if not isinstance(name, str) or not name or name not in names:
        raise SchemaError(f"{rows.text.file.name} has no column {chosen!r}; its columns are {names}")
    return name


def _head(rows: RowFile) -> list[dict[str, Any]]:
    head = list(islice(rows.rows(), HEAD_ROWS))
    readable = [row.cells for row in head if isinstance(row.cells, dict)]
    undecoded = [row for row in head if row.cells == encoding_advice(rows.text.encoding)]
    if undecoded and len(undecoded) >= len(readable):  # A few may be the bad rows of a file of text.
        raise SchemaError(f"{rows.place(undecoded[0].number)}: {undecoded[0].cells}")
    if not readable:
        name = rows.text.file.name
        raise CorruptError(
            f"{rows.place(head[0].number)}: {head[0].cells}" if head else f"{name} has no rows"
        )
    return readable


def _ids_in(column: Sequence[str], folders: Sequence[str], finder: Finder) -> set[str]:
    """The cells that name an image without its ending. A heading, as "mask" beside mask.png, is none."""
    bare = [cell for cell in column if not is_media_name(cell)]
    ids = [cell for cell in bare if any(finder.matches(folder, cell) for folder in folders)]
    if len(column) > len(ids) == 1 and not any(map(str.isdigit, ids[0])):
        return set()
    return {cell for cell in ids if not is_image_column(cell)}
