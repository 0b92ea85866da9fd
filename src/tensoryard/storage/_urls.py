"""From what the user calls a path to a storage."""

from __future__ import annotations

import os
import re

from tensoryard.storage._local import LocalFolder
from tensoryard.storage._memory import Memory
from tensoryard.storage._protocol import Location, Storage


def open_storage(path: Location | None) -> Storage:
    """The storage at `path`, or a new one in RAM for None. Nothing is created yet."""
    if path is None:
        return Memory()
    text = os.fspath(path)
    if not text:
        raise ValueError("the path is empty; pass '.' for the current folder")
    if scheme := re.match(r"([a-zA-Z][a-zA-Z0-9+.-]+)://", text):
        raise ValueError(f"{scheme[1]}:// paths are not supported; pass a local folder")
    return LocalFolder(text)
