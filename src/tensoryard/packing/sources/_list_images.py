"""Which columns of a list name images, and in which folder those lie."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensoryard.errors import SchemaError
from tensoryard.packing.sources._images import Finder, is_image_name
from tensoryard.packing.sources._values import split_of
from tensoryard.storage import File, is_hidden, joined

_MOST_FOLDERS = 32  # Beyond this, only those with a telling name are searched.
_IMAGE_WORD = re.compile(r"image|img|photo|picture|jpe?g|png", re.IGNORECASE)
_IMAGE_COLUMN = re.compile(
    r"(image|img|photo|file)?[ _-]?(id|name|path|file|code|filename)?s?", re.IGNORECASE
)


def is_image_column(name: str) -> bool:
    return len(name) > 1 and bool(_IMAGE_COLUMN.fullmatch(name))


def as_path(cell: Any) -> str:
    return str(cell) if type(cell) in (str, int) else ""


def _is_telling(name: str) -> bool:
    return bool(split_of(name) or _IMAGE_WORD.search(name))


def _folders_in(folder: str, finder: Finder, only_telling: bool) -> list[str]:
    names = [name for name in finder.names(folder) if not is_image_name(name) and not is_hidden(name)]
    only_telling = only_telling or len(names) > _MOST_FOLDERS
    names = [name for name in names if not only_telling or _is_telling(name)]
    return [joined(folder, name) for name in names[:_MOST_FOLDERS]]


def _search_rounds(home: str, finder: Finder) -> Iterable[list[str]]:
    """The list's own folder; those in it, like train/ and images/train/; and those beside it."""
    yield [home]
    inner = _folders_in(home, finder, only_telling=False)
    yield inner + [deep for folder in inner for deep in _folders_in(folder, finder, only_telling=True)]
    beside = _folders_in(parent := joined(home, ".."), finder, only_telling=True)
    yield [parent, *(folder for folder in beside if _IMAGE_WORD.search(posixpath.basename(folder)))]


def _folders_with(paths: set[str], home: str, finder: Finder) -> dict[str, int]:
    """How many of `paths` each likely folder has."""
    counts: dict[str, int] = {}
    for folders in _search_rounds(home, finder):
        counts |= {folder: sum(bool(finder.matches(folder, path)) for path in paths) for folder in folders}
        if 2 * max(counts.values()) > len(paths):
            break
    best = max(counts.values())
    return {folder: count for folder, count in counts.items() if 2 * count > best}


def image_columns(file: File, rows: Sequence[Mapping[str, Any]], finder: Finder) -> dict[str, list[str]]:
    """The likely folders for each column that names images."""
    home = posixpath.dirname(file.where)
    paths: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        for name, cell in row.items():
            paths[name] |= {as_path(cell)} - {""}
    with_endings = [
        name for name in paths if 2 * sum(map(is_image_name, paths[name])) >= len(paths[name]) > 0
    ]
    for names in with_endings, [name for name in paths if name not in with_endings]:
        found = {name: counts for name in names if (counts := _folders_with(paths[name], home, finder))}
        if found and names is not with_endings:
            found = _one_id_column(file, found)
        if found:
            return {name: list(counts) for name, counts in found.items()}
    example = min(paths[with_endings[0]], key=lambda path: not is_image_name(path)) if with_endings else None
    if example is None:
        first = {name: as_path(cell) for name, cell in rows[0].items()}
        raise SchemaError(f"{file.name}: no column names images in or near {home}; a row is {first!r:.200}")
    raise FileNotFoundError(f"{file.name}: none of its images, such as {example!r}, is in or near {home}")


def _one_id_column(file: File, found: dict[str, dict[str, int]]) -> dict[str, dict[str, int]]:
    """Labels like 3 match files like 3.jpg too, but fewer of them."""
    best = max(max(counts.values()) for counts in found.values())
    names = [name for name, counts in found.items() if 2 * max(counts.values()) > best]
    names = [name for name in names if is_image_column(name)] or names
    if len(names) > 1 and names[0] != "column1":
        raise SchemaError(f"{file.name}: any of the columns {names} may name images; call one 'image'")
    return {names[0]: found[names[0]]}


def one_folder(file: File, column: str, folders: list[str]) -> str:
    home = posixpath.dirname(file.where)
    split = split_of(posixpath.basename(file.name))
    names = {folder: posixpath.relpath(folder, home) for folder in folders}
    folders = [folder for folder in folders if split and split_of(names[folder]) == split] or folders
    if len(folders) > 1:
        raise SchemaError(
            f"{file.name}: the images of column {column!r} are in each of {[names[f] for f in folders]}; "
            "write the folder in the list's paths, or move the list into it"
        )
    return folders[0]
