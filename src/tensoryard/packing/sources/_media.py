"""Files that a field takes whole, such as images: finding those that a list names, and fetching them."""

from __future__ import annotations

import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import NamedTuple

from tensoryard.errors import DecodeError, SchemaError
from tensoryard.fields import FILE_ENDINGS, Field
from tensoryard.runtime import Threads
from tensoryard.storage import is_url, joined, open_storage
from tensoryard.table import Located

_ENDINGS = frozenset(FILE_ENDINGS)
_FETCHES_AT_ONCE = 32


def is_media_name(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _ENDINGS


def usual_name(field: Field) -> str:
    """What a source calls its main field of this type, such as "image"."""
    return type(field).__name__.lower()


def files_name(field: Field) -> str:
    """What messages call the files that it takes."""
    return "images" if usual_name(field) == "image" else f"{usual_name(field)} files"


def media_at(location: str) -> str | bytes:
    """What a field takes for the file."""
    if is_url(location):
        folder, name = posixpath.split(location)
        return Located.at(open_storage(folder).read(name), location)
    if os.path.exists(location) and not os.path.isfile(location):
        raise DecodeError(f"{location} is not a regular file")  # Opening a pipe would wait for ever.
    return location


def media_at_each(locations: Sequence[str]) -> Iterator[Callable[[], str | bytes]]:
    """For each, a call that gives the file or raises. A failure of S3 is no bad input, and raises here."""
    if not any(is_url(location) for location in locations):
        yield from (partial(media_at, location) for location in locations)
        return
    with Threads(_FETCHES_AT_ONCE, "fetch") as threads:
        for start in range(0, len(locations), _FETCHES_AT_ONCE):
            batch = locations[start : start + _FETCHES_AT_ONCE]
            for fetch in [threads.submit(partial(media_at, location)) for location in batch]:
                with suppress(FileNotFoundError, DecodeError):
                    fetch.result()
                yield fetch.result


class _Listing(NamedTuple):
    names: set[str]
    by_stem: dict[str, list[str]]


class Finder:
    """Looks up paths, which may lack their ending or have backslashes. It lists each folder once."""

    def __init__(self) -> None:
        self._listings: dict[str, _Listing] = {}

    def _listing(self, folder: str) -> _Listing:
        if folder not in self._listings:
            names, by_stem = [], defaultdict(list)
            with suppress(FileNotFoundError if is_url(folder) else OSError, ValueError):
                names = open_storage(folder).names()
            for name in filter(is_media_name, names):
                by_stem[os.path.splitext(name)[0]].append(name)
            self._listings[folder] = _Listing(set(names), by_stem)
        return self._listings[folder]

    def names(self, folder: str) -> list[str]:
        return sorted(self._listing(folder).names)

    def _named(self, folder: str, name: str) -> list[str]:
        names, by_stem = self._listing(folder)
        return [name] if name in names and is_media_name(name) else sorted(by_stem.get(name, ()))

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
