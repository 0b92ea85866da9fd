"""Images: finding the files that a folder holds or a list names, and fetching those on S3."""

from __future__ import annotations

import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from tensoryard.errors import DecodeError, SchemaError
from tensoryard.image import EXTENSIONS
from tensoryard.runtime import Threads
from tensoryard.storage import is_url, joined, open_storage

_FETCHES_AT_ONCE = 32
_NAMES_IN_A_PREVIEW = 1000  # Of each folder.


def is_image_name(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in EXTENSIONS


def image_at(location: str) -> str | bytes:
    """What an Image field takes for the file."""
    if is_url(location):
        folder, name = posixpath.split(location)
        return open_storage(folder).read(name)
    if os.path.exists(location) and not os.path.isfile(location):
        raise DecodeError(f"{location} is not a regular file")  # Opening a pipe would wait for ever.
    return location


def images_at(locations: Sequence[str]) -> Iterator[Callable[[], str | bytes]]:
    """For each, a call that gives the image or raises. A failure of S3 is no bad input, and raises here."""
    if not any(is_url(location) for location in locations):
        yield from (partial(image_at, location) for location in locations)
        return
    with Threads(_FETCHES_AT_ONCE, "fetch") as threads:
        for start in range(0, len(locations), _FETCHES_AT_ONCE):
            batch = locations[start : start + _FETCHES_AT_ONCE]
            for fetch in [threads.submit(partial(image_at, location)) for location in batch]:
                with suppress(FileNotFoundError, DecodeError):
                    fetch.result()
                yield fetch.result


class _Listing(NamedTuple):
    names: set[str]
    by_stem: dict[str, list[str]]
    endings: set[str]  # Of the images seen, if the folder has more names than were listed.


def _first_names(folder: str) -> list[str]:
    if not is_url(folder):
        with os.scandir(folder) as entries:
            return [entry.name for entry in islice(entries, _NAMES_IN_A_PREVIEW)]
    storage = open_storage(folder)
    paths = [info.name for info in islice(storage.walk(), _NAMES_IN_A_PREVIEW)]
    if len(paths) == _NAMES_IN_A_PREVIEW and 2 * sum("/" in path for path in paths) > len(paths):
        return storage.names()  # It is its sub-folders that are large.
    return [path.partition("/")[0] for path in paths]


def _exists(folder: str, name: str) -> bool:
    if not is_url(folder):
        return os.path.lexists(os.path.join(folder, name))
    with suppress(FileNotFoundError):
        open_storage(folder).stat(name)
        return True
    return False


class Finder:
    """Looks up paths, which may lack their ending or have backslashes. It lists each folder once.

    For a preview it lists only the start of a folder, and asks for other files one by one.
    """

    def __init__(self, is_preview: bool = False) -> None:
        self._is_preview = is_preview
        self._listings: dict[str, _Listing] = {}
        self._asked: dict[tuple[str, str], bool] = {}

    def _listing(self, folder: str) -> _Listing:
        if folder not in self._listings:
            names, by_stem = [], defaultdict(list)
            with suppress(FileNotFoundError if is_url(folder) else OSError, ValueError):
                names = _first_names(folder) if self._is_preview else open_storage(folder).names()
            for name in filter(is_image_name, names):
                by_stem[os.path.splitext(name)[0]].append(name)
            is_cut = self._is_preview and len(names) == _NAMES_IN_A_PREVIEW
            endings = {os.path.splitext(name)[1] for name in chain(*by_stem.values())} if is_cut else set()
            self._listings[folder] = _Listing(set(names), by_stem, endings)
        return self._listings[folder]

    def names(self, folder: str) -> list[str]:
        return sorted(self._listing(folder).names)

    def _named(self, folder: str, name: str) -> list[str]:
        has_ending = is_image_name(name)
        if self._is_preview and has_ending and not is_url(folder) and _exists(folder, name):
            return [name]
        names, by_stem, endings = self._listing(folder)
        found = [name] if has_ending and name in names else sorted(by_stem.get(name, ()))
        if found or not endings:
            return found
        candidates = [name] if has_ending else [name + ending for ending in sorted(endings)]
        for candidate in candidates:
            if (folder, candidate) not in self._asked:
                self._asked[folder, candidate] = _exists(folder, candidate)
        return [candidate for candidate in candidates if self._asked[folder, candidate]]

    def matches(self, folder: str, path: str) -> list[str]:
        # A Mac keeps accents in file names as characters of their own.
        forms = (unicodedata.normalize(form, path.replace("\\", "/")) for form in ("NFC", "NFD"))  # type: ignore[arg-type]
        for spelling in chain([path], forms):
            parent, name = posixpath.split(joined(folder, spelling))
            if path and (found := self._named(parent, name)):
                return [posixpath.join(parent, name) for name in found]
        return []

    def locate(self, folders: Sequence[str], path: str) -> str:
        """The one file that `path` means, in the first of `folders` that has it."""
        if is_url(path):
            raise SchemaError(f"{path!r} is a URL; download the images, and list their paths")
        found = next(filter(None, (self.matches(folder, path) for folder in folders)), [])
        if not found:
            raise FileNotFoundError(f"there is no image {path!r} in {' or '.join(folders)}")
        if len(found) > 1:
            raise SchemaError(f"{path!r} may be {' or '.join(found)}; write its ending")
        return found[0]
