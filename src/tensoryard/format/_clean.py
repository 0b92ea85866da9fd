"""Removing what no committed state needs: parts of killed writers, and those that were overwritten."""

from __future__ import annotations

import re
from contextlib import suppress
from itertools import takewhile

from tensoryard.format._manifest import (
    Change,
    Manifest,
    commit,
    manifest_name,
    manifest_number,
    read_manifest,
)
from tensoryard.format._part import writer_of
from tensoryard.storage import Storage

_DRAFT = re.compile(r"\.[0-9a-f]{8}\.tmp$")
_PACK_NOTE = re.compile(r"([0-9a-f]{32})-(plan|claim|piece-[0-9]+)\.json")  # What an unfinished pack keeps.


def _final_name(name: str) -> str:
    return _DRAFT.sub("", name)


def _writer(name: str) -> str | None:
    note = _PACK_NOTE.fullmatch(_final_name(name))
    return note[1] if note else writer_of(_final_name(name))


def _unused(names: list[str], head: Manifest) -> list[str]:
    used = {part["name"] for part in head.parts}
    return [
        name
        for name in names
        if (_writer(name) and name not in used)
        or (name != _final_name(name) and manifest_number(_final_name(name)))
    ]


def clean(storage: Storage, *, dry_run: bool = False) -> dict[str, int]:
    """Delete our own files that the newest state does not use, and return their sizes by name.

    Their writers are fenced first, so one that is still alive fails at its commit instead of committing
    parts that are gone.
    """
    names = storage.names()
    head = read_manifest(storage)

    def fence(head: Manifest) -> Change:
        writers = {_writer(name) for name in _unused(names, head)}
        return Change(head.kind, head.content, head.parts, fence=[writer for writer in writers if writer])

    if not _unused(names, head):
        return {}
    if not dry_run:
        head = commit(storage, head, fence)
        _empty_superseded(storage, names)
    sizes = {}
    for name in sorted(_unused(names, head)):
        with suppress(FileNotFoundError):
            sizes[name] = storage.size(name)
        if not dry_run:
            storage.delete(name)
    return sizes


def _empty_superseded(storage: Storage, names: list[str]) -> None:
    # Deleting one would free its number, and let a stalled writer commit into the past.
    # They are emptied oldest first, so the search can stop at the newest that is empty already.
    numbers = sorted(filter(None, map(manifest_number, names)), reverse=True)
    for name in reversed(list(takewhile(storage.size, map(manifest_name, numbers)))):
        storage.write(name, [], 0)


def erase(storage: Storage) -> None:
    """Delete all our own files, readable or not. A kill leaves the newest state whole or gone."""
    names = storage.names()
    for number in sorted(filter(None, map(manifest_number, names))):
        storage.delete(manifest_name(number))
    for name in _unused(names, Manifest()):
        storage.delete(name)
