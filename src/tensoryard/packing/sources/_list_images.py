"""Which columns of a list name images, and in which folder those lie."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensoryard.errors import SchemaError
from tensoryard.packing.sources._list_columns import LABEL_NAMES, is_prose
from tensoryard.packing.sources._media import Finder, is_media_name
from tensoryard.packing.sources._values import split_of
from tensoryard.storage import File, is_hidden, is_url, joined

_MOST_FOLDERS = 32  # Beyond this, only those with a usual name are searched.
_IMAGE_WORD = re.compile(r"image|img|photo|picture|jpe?g|png", re.IGNORECASE)
_IMAGE_COLUMN = re.compile(
    r"(image|img|photo|file)?[ _-]?(id|name|path|file|code|filename)?s?", re.IGNORECASE
)


class NoImageColumn(SchemaError):
    """So the file may be a table of text."""


def list_option(name: str) -> str:
    return f"ty.sources.List(path, {name}=...) or --{name}"


def is_image_column(name: str) -> bool:
    return len(name) > 1 and bool(_IMAGE_COLUMN.fullmatch(name))


def is_image_heading(name: str) -> bool:
    """Unlike "id" or "name", it leaves no doubt."""
    return is_image_column(name) and bool(_IMAGE_WORD.search(name))


def as_path(cell: Any) -> str:
    return str(cell) if type(cell) in (str, int) else ""


def paths_in(cell: Any) -> list[str]:
    """In a list, only names with their endings count, and no URLs: other lists are data."""
    if isinstance(cell, list):
        return [item for item in cell if isinstance(item, str) and is_media_name(item) and not is_url(item)]
    return [path] if (path := as_path(cell)) else []


def _is_usual_folder(name: str) -> bool:
    return bool(split_of(name) or _IMAGE_WORD.search(name))


class ImageSearch:
    """For one list. With `root`, its images are there and nowhere else."""

    def __init__(self, file: File, finder: Finder, root: str | None) -> None:
        self._file, self._finder, self._root = file, finder, root
        self._home = posixpath.dirname(file.where)

    def columns(self, rows: Sequence[Mapping[str, Any]], chosen: str | None) -> dict[str, list[str]]:
        """The likely folders for each column that names images, among which must be the `chosen` one."""
        paths: dict[str, set[str]] = defaultdict(set)
        for row in rows:
            for name, cell in row.items():
                paths[name].update(paths_in(cell))
        with_endings = [n for n in paths if 2 * sum(map(is_media_name, paths[n])) >= len(paths[n]) > 0]
        sure = list(dict.fromkeys([chosen, *with_endings])) if chosen else with_endings
        found = self._found({name: paths[name] for name in sure})
        if not found and not chosen:
            ids = {name: paths[name] for name in paths if name not in sure and _may_be_ids(name, paths[name])}
            found = self._one_id_column(self._found(ids))
        if found and (not chosen or chosen in found):
            return {name: list(counts) for name, counts in found.items()}
        where = f"in {self._root}" if self._root else f"in or near {self._home}"
        if sure and paths[sure[0]]:
            example = min(sorted(paths[sure[0]]), key=lambda path: not is_media_name(path))
            raise FileNotFoundError(
                f"{self._file.name}: none of its images, such as {example!r}, is {where}; name their folder "
                f"with {list_option('root')}, or choose other columns with fields="
            )
        raise NoImageColumn(
            f"{self._file.name}: no column names images {where}. Name their folder "
            f"with {list_option('root')}; if it has no images, name its columns with fields="
        )

    def one_folder(self, column: str, folders: list[str]) -> str:
        split = split_of(posixpath.basename(self._file.name))
        names = {folder: posixpath.relpath(folder, self._home) for folder in folders}
        folders = [folder for folder in folders if split and split_of(names[folder]) == split] or folders
        if len(folders) > 1:
            raise SchemaError(
                f"{self._file.name}: the images of column {column!r} are in each of "
                f"{[names[f] for f in folders]}; name the folder with {list_option('root')}"
            )
        return folders[0]

    def _found(self, paths: Mapping[str, set[str]]) -> dict[str, dict[str, int]]:
        return {name: counts for name in paths if (counts := self._folders_with(paths[name]))}

    def _folders_with(self, paths: set[str]) -> dict[str, int]:
        """How many of `paths` each likely folder has."""
        counts: dict[str, int] = {}
        for folders in [[self._root]] if self._root else self._rounds():
            for folder in folders:
                counts[folder] = sum(bool(self._finder.matches(folder, p)) for p in paths if not is_url(p))
            if 2 * max(counts.values()) > len(paths):
                break
        best = max(counts.values())
        return {folder: count for folder, count in counts.items() if 2 * count > best}

    def _rounds(self) -> Iterable[list[str]]:
        """The list's own folder; those in it, like train/ and images/train/; and those beside it."""
        yield [self._home]
        inner = self._folders_in(self._home, only_usual=False)
        yield inner + [deep for folder in inner for deep in self._folders_in(folder, only_usual=True)]
        beside = self._folders_in(parent := joined(self._home, ".."), only_usual=True)
        yield [parent, *(folder for folder in beside if _IMAGE_WORD.search(posixpath.basename(folder)))]

    def _folders_in(self, folder: str, only_usual: bool) -> list[str]:
        names = [
            name for name in self._finder.names(folder) if not is_media_name(name) and not is_hidden(name)
        ]
        only_usual = only_usual or len(names) > _MOST_FOLDERS
        names = [name for name in names if not only_usual or _is_usual_folder(name)]
        return [joined(folder, name) for name in names[:_MOST_FOLDERS]]

    def _one_id_column(self, found: dict[str, dict[str, int]]) -> dict[str, dict[str, int]]:
        """Labels like 3 match files like 3.jpg too, but fewer of them."""
        best = max((max(counts.values()) for counts in found.values()), default=0)
        names = [name for name, counts in found.items() if 2 * max(counts.values()) > best]
        names = [name for name in names if is_image_column(name)] or names
        if len(names) > 1 and names[0] != "column1":
            raise SchemaError(
                f"{self._file.name}: any of the columns {names} may name images; choose one with "
                + list_option("image")
            )
        return {name: found[name] for name in names[:1]}


def _may_be_ids(name: str, cells: set[str]) -> bool:
    is_text = not is_image_column(name) and is_prose(list(cells)) and max(map(len, cells)) > 80
    return name.lower() not in LABEL_NAMES and not is_text
