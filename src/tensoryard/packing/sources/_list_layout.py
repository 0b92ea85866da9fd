"""How one list of images is laid out: as the user says, or else as its first rows show."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from tensoryard.errors import CorruptError, SchemaError
from tensoryard.packing.sources._images import Finder, is_image_name
from tensoryard.packing.sources._list_files import HEAD_ROWS, CsvFile, open_list
from tensoryard.packing.sources._list_images import ImageSearch, is_image_column
from tensoryard.storage import File, Location, is_url, joined, open_storage


@dataclass(frozen=True)
class Layout:
    """What the user says. A column is given by its name, or by its position from 0."""

    image: str | int | None = None
    label: str | int | None = None
    root: Location | None = None


class ImageList:
    """One file, and where its images are."""

    def __init__(self, file: File, finder: Finder, layout: Layout) -> None:
        self.file, self.home = open_list(file), posixpath.dirname(file.where)
        search = ImageSearch(file, finder, self._root(layout.root))
        if isinstance(self.file, CsvFile):
            self._find_header(self.file, search, finder, layout)
        self.image, self.label = self._column(layout.image), self._column(layout.label)
        found = search.columns(self._head(), self.image)
        found.pop(self.label or "", None)
        if not found:
            raise SchemaError(f"{file.name}: column {self.label!r} names the images, so it is not the label")
        self.folders = {name: search.one_folder(name, folders) for name, folders in found.items()}
        self.names = list(dict.fromkeys(chain.from_iterable(self._head())))

    def _root(self, root: Location | None) -> str | None:
        if root is None:
            return None
        path = os.path.expanduser(os.fsdecode(root))
        beside = path if is_url(path) else joined(self.home, path)
        return open_storage(beside if is_url(beside) or os.path.isdir(beside) else path).where()

    def _find_header(self, file: CsvFile, search: ImageSearch, finder: Finder, layout: Layout) -> None:
        if names := [name for name in (layout.image, layout.label) if isinstance(name, str)]:
            return file.find_header_with(names[0])
        head = self._head()
        found = search.columns(head, self._column(layout.image))
        ids = {name: _ids_in([row.get(name, "") for row in head], found[name], finder) for name in found}

        def is_data(cells: Sequence[str]) -> bool:
            has_id = any(cell in ids.get(name, ()) for name, cell in zip(file.columns(), cells))
            return has_id or any(map(is_image_name, cells))

        file.find_header(is_data, is_image_column)

    def _column(self, chosen: str | int | None) -> str | None:
        if chosen is None:
            return None
        names = self.file.columns()
        name = names[chosen] if isinstance(chosen, int) and -len(names) <= chosen < len(names) else chosen
        if not isinstance(name, str) or not name or name not in names:
            raise SchemaError(f"{self.file.file.name} has no column {chosen!r}; its columns are {names}")
        return name

    def _head(self) -> list[dict[str, Any]]:
        head = list(islice(self.file.rows(), HEAD_ROWS))
        if not (readable := [row.cells for row in head if isinstance(row.cells, dict)]):
            cause = f", line {head[0].line}: {head[0].cells}" if head else " has no rows"
            raise CorruptError(self.file.file.name + cause)
        return readable


def _ids_in(column: Sequence[str], folders: Sequence[str], finder: Finder) -> set[str]:
    """The cells that name an image without its ending. A heading, as "mask" beside mask.png, is none."""
    bare = [cell for cell in column if not is_image_name(cell)]
    ids = [cell for cell in bare if any(finder.matches(folder, cell) for folder in folders)]
    if len(column) > len(ids) == 1 and not any(map(str.isdigit, ids[0])):
        return set()
    return {cell for cell in ids if not is_image_column(cell)}
