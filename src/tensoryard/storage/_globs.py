"""From a path as the user writes it (a file, a folder or a glob) to files."""

from __future__ import annotations

import errno
import glob
import os
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cache
from itertools import islice, product
from math import prod
from typing import NamedTuple

from tensoryard.storage._files import File, file_in, walk
from tensoryard.storage._protocol import Storage
from tensoryard.storage._urls import is_url, open_storage

MOST_EXPANSIONS = 1_000_000
_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{},]*,[^{}]*)\}")


class Found(NamedTuple):
    files: list[File]
    folder: Storage | None = None  # If the path named a whole folder; its files are in no order then.
    is_partial: bool = False  # Whether the path may name more files than these.


def find(path: str, most: int | None = None) -> Found:
    """A name that exists is taken as it is, whatever characters it has. A glob stops at about `most`."""
    storage = open_storage(path)
    if storage.is_local:
        if os.path.isdir(path):
            return Found(list(walk(storage)), storage)
        if os.path.exists(path):
            return Found([file_at(path)])
    elif files := list(walk(storage)):
        return Found(files, storage)
    elif path.rstrip("/").count("/") > 2 and (file := file_at(path)).size:
        return Found([file])
    if not _is_pattern(path):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    found = _matches(path, most)
    if not any(file.size for file in found.files):
        raise FileNotFoundError(errno.ENOENT, "No file matches this pattern", path)
    return found


def file_at(path: str) -> File:
    folder, name = os.path.split(path)
    return file_in(open_storage(folder or "."), name)


def files_at(paths: Iterable[str]) -> Iterator[File]:
    """`file_at` for each path, with one listing of a folder on S3 instead of a request for each file."""
    listing = cache(lambda folder: {file.name: file for file in walk(open_storage(folder))})
    for path in paths:
        folder, name = os.path.split(path)
        yield listing(folder)[name] if is_url(path) and name in listing(folder) else file_at(path)


def in_natural_order(file: File) -> tuple[list[str | int], str]:
    """A sort key under which shard-2 comes before shard-10."""
    words = re.split(r"([0-9]+)", file.name)
    return [int(word) if n % 2 else word for n, word in enumerate(words)], file.name


def _is_pattern(text: str) -> bool:
    return glob.has_magic(text) or bool(_BRACES.search(text))


def _matches(path: str, most: int | None) -> Found:
    names, fixed = path.rstrip("/").split("/"), 0
    while fixed < len(names) - 1 and (
        not _is_pattern(names[fixed]) or os.path.isdir("/".join(names[: fixed + 1]))
    ):
        fixed += 1
    storage = open_storage("/".join(names[:fixed]) + "/" if fixed else ".")
    patterns = list(islice(_expanded("/".join(names[fixed:])), most))
    listing, is_cut = ({}, False) if storage.is_local else _listing(storage, patterns, most)
    files: dict[str, File] = {}
    for pattern in patterns:
        if not glob.has_magic(pattern) and pattern in listing:
            found = [listing[pattern]]
        elif storage.is_local:
            found = list(islice(_local_matches(storage, pattern), most))
        else:
            found = [file for name, file in listing.items() if _fits(name.split("/"), pattern.split("/"))]
        if not found and not glob.has_magic(pattern) and not is_cut:
            found = [File(storage, pattern, 0)]  # A gap in a range is reported, not passed over.
        files.update((file.name, file) for file in sorted(found, key=in_natural_order))
        if is_full := most is not None and len(files) >= most:
            break
    return Found(list(files.values()), is_partial=is_cut or is_full)


def _listing(storage: Storage, patterns: list[str], most: int | None) -> tuple[dict[str, File], bool]:
    """A remote folder's files, and whether the listing was cut: after `most`, once one of them fits."""
    listing, names, has_match = {}, set(patterns), False
    globs = [pattern.split("/") for pattern in patterns if glob.has_magic(pattern)]
    for file in walk(storage):
        listing[file.name] = file
        if most is not None:
            has_match = has_match or file.name in names or any(_fits(file.name.split("/"), g) for g in globs)
            if has_match and len(listing) >= most:
                return listing, True
    return listing, False


def _local_matches(storage: Storage, pattern: str) -> Iterator[File]:
    for name in glob.iglob(pattern, root_dir=storage.where(), recursive=True):
        if os.path.isdir(storage.where(name)):
            yield from walk(storage, name.rstrip("/"))
        else:
            yield file_in(storage, name)


def _fits(names: list[str], patterns: list[str]) -> bool:
    """Whether the file, or a folder that it lies in, matches."""
    if not patterns or not names:
        return not patterns
    if patterns[0] == "**":
        return _fits(names, patterns[1:]) or _fits(names[1:], patterns)
    return fnmatchcase(names[0], patterns[0]) and _fits(names[1:], patterns[1:])


def _expanded(pattern: str) -> Iterator[str]:
    """Expand {000..146} and {a,b} as a shell does."""
    choices: list[range | list[str]] = []
    widths = []
    for number, text in enumerate(_BRACES.split(pattern)):
        first, _, last = text.partition("..")
        is_range = number % 2 and "," not in text
        step = -1 if is_range and int(last) < int(first) else 1
        widths.append(max(len(end) if end.startswith("0") else 0 for end in (first, last)) if is_range else 0)
        if is_range:
            choices.append(range(int(first), int(last) + step, step))
        else:
            choices.append(text.split(",") if number % 2 else [text])
    if prod(map(len, choices)) > MOST_EXPANSIONS:
        raise ValueError(f"the braces in {pattern} name more than {MOST_EXPANSIONS:,} files")
    return (
        "".join(str(word).zfill(width) for word, width in zip(words, widths)) for words in product(*choices)
    )
