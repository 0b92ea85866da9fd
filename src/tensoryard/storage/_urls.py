"""From what the user calls a path to a storage."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Callable

from tensoryard.storage._azure import AzureFolder
from tensoryard.storage._fsspec import FsspecFolder
from tensoryard.storage._gcs import GcsFolder
from tensoryard.storage._local import LocalFolder
from tensoryard.storage._memory import Memory
from tensoryard.storage._protocol import Location, Storage
from tensoryard.storage._s3 import S3Folder

_CLOUDS: dict[str, Callable[[str], Storage]] = {
    cloud.scheme: cloud for cloud in (S3Folder, GcsFolder, AzureFolder)
}


def open_storage(path: Location | None) -> Storage:
    """The storage at `path`, or a new one in RAM for None. Nothing is created yet."""
    if path is None:
        return Memory()
    text = os.fspath(path)
    if not text:
        raise ValueError("the path is empty; pass '.' for the current folder")
    if scheme := re.match(r"([a-zA-Z][a-zA-Z0-9+.-]+)://", text):
        return _CLOUDS.get(scheme[1].lower(), FsspecFolder)(text)
    if scheme := re.match(r"([a-zA-Z][a-zA-Z0-9+.-]+):/", text):
        raise ValueError(
            f"{text!r} looks like a {scheme[1]}:// URL that pathlib has shortened; pass a URL as a str, and "
            f"a folder of that name as {os.path.abspath(text)!r}"
        )
    return LocalFolder(text)


def is_url(path: Location) -> bool:
    return "://" in os.fspath(path)


def joined(folder: str, path: str) -> str:
    """`path` from `folder`, which may be a URL, with any `.` and `..` resolved."""
    scheme, separator, rest = folder.rpartition("://")
    return scheme + separator + posixpath.normpath(posixpath.join(rest, path))
