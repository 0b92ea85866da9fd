"""Removing what no committed state needs: parts of killed writers, and those that were overwritten."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from tensoryard.format._commit import commit
from tensoryard.format._manifest import (
    FENCED_KEPT,
    MANIFESTS_KEPT,
    Change,
    Manifest,
    check_not_lost,
    manifest_name,
    manifest_number,
    manifest_numbers,
    newest_state,
    parts_listed_in,
)
from tensoryard.format._markers import FENCE_FILE, MANIFEST_PREFIX, mark, marked_writer, marker_name, unmark
from tensoryard.format._part import sets_markers, writer_id, writer_of
from tensoryard.runtime import for_each
from tensoryard.storage import FencedError, Storage

_DRAFT = re.compile(r"\.[0-9a-f]{8}\.tmp$")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_FILES_AT_ONCE = 8


def _final_name(name: str) -> str:
    return _DRAFT.sub("", name)


def _writer(name: str) -> str | None:
    return marked_writer(_final_name(name)) or writer_of(_final_name(name))


def _is_manifest_draft(name: str) -> bool:
    return name.endswith(".tmp") and manifest_number(_final_name(name)) is not None


def unused_files(names: list[str], head: Manifest) -> list[str]:
    used = {part["name"] for part in head.parts}
    # Manifests, of which there may be very many, are passed over without a regular expression.
    others = (
        name
        for name in names
        if name not in used and (not name.startswith(MANIFEST_PREFIX) or name.endswith(".tmp"))
    )
    return sorted(name for name in others if _writer(name) or _is_manifest_draft(name))


def _unused_writers(names: list[str], head: Manifest) -> list[str]:
    return sorted({writer for name in unused_files(names, head) if (writer := _writer(name))})


def doubtful_parts(storage: Storage, names: list[str], head: Manifest) -> set[str]:
    """Parts by a release without markers that no manifest names: a killed writer's, or a lost manifest's."""
    parts = {name for name in head.unaccounted(names) if not sets_markers(name)}
    if parts:
        superseded = manifest_numbers(_filled_manifests(storage, names))
        parts -= {part["name"] for part in parts_listed_in(storage, superseded)}
    return parts


def clean(storage: Storage, *, dry_run: bool = False, force: bool = False) -> dict[str, int]:
    """Delete our own files that the newest state does not use, and empty superseded manifests.

    It returns their sizes by name. Their writers are fenced first, so one that is still alive fails at its
    commit instead of committing parts that are gone. It also works on a disk with no free byte.

    Unless forced, it raises if a manifest is lost, and leaves the `doubtful_parts`.
    """
    names = storage.names()
    head = newest_state(storage, names)
    if not force and (suspects := head.unaccounted(names)):
        check_not_lost(storage, suspects)
        names = list(set(names) - doubtful_parts(storage, names, head))
    manifests = _filled_manifests(storage, names)
    needed = {manifest_name(number) for number in (head.content_in, *(link.number for link in head.chain))}
    superseded = {name: size for name, size in manifests.items() if name not in needed}
    freed = dict(superseded)
    if dry_run or not (superseded or unused_files(names, head)):
        return freed | file_sizes(storage, unused_files(names, head))

    def fence(head: Manifest) -> Change:
        writers, gone = _unused_writers(names, head), _long_gone(storage, head)
        return Change(head.kind, head.content, head.parts, fence=writers, forget=gone)

    try:
        head = commit(storage, head, fence)
    except OSError as error:
        if error.errno not in _NO_ROOM or not storage.is_local:
            raise
        fences = [writer + FENCE_FILE for writer in _unused_writers(names, head)]
        freed |= _delete_behind_fence_files(storage, fences, unused_files(names, head))
        _empty(storage, superseded)
        names += fences
        try:
            head = commit(storage, head, fence)
        except OSError as again:
            if again.errno not in _NO_ROOM:
                raise
            return freed  # The fence files stay, and fence until a later clean-up has room.
    _empty(storage, manifests)
    if head.forgets:
        old = [manifest_name(n) for n in manifest_numbers(names) if n <= head.number - MANIFESTS_KEPT]
        for_each(storage.delete, old, _FILES_AT_ONCE)
    return freed | _delete(storage, unused_files(names, head))


def _long_gone(storage: Storage, head: Manifest) -> list[str]:
    """A checkpoint's oldest fenced writers, if they have no file that a slow clean-up could yet delete."""
    if not head.forgets or len(head.fenced) <= FENCED_KEPT:
        return []
    with_files = set(map(_writer, storage.names()))  # Listed after `head` was read.
    return [writer for writer in head.fenced[:-FENCED_KEPT] if writer not in with_files]


def _delete_behind_fence_files(storage: Storage, fences: list[str], unused: list[str]) -> dict[str, int]:
    """Delete those of `unused` that are still so, after a fence that takes no byte.

    A commit makes its draft, looks for its writer's fence file, and links the draft. So it sees that, or
    loses its draft here, or is in the state that is read after that.
    """
    for name in fences:
        storage.touch(name)
    freed = delete_manifest_drafts(storage)
    unused = unused_files(unused, newest_state(storage))
    return freed | _delete(storage, [name for name in unused if name not in fences])


def delete_manifest_drafts(storage: Storage) -> dict[str, int]:
    return _delete(storage, list(filter(_is_manifest_draft, storage.names(MANIFEST_PREFIX))))


def _filled_manifests(storage: Storage, names: list[str]) -> dict[str, int]:
    """Sizes by name, oldest first. They are emptied in that order, so the search ends at an empty one."""
    sizes = {}
    with suppress(FileNotFoundError):  # The folder is being erased.
        for name in map(manifest_name, sorted(manifest_numbers(names), reverse=True)):
            if not (size := storage.size(name)):
                break
            sizes[name] = size
    return dict(reversed(sizes.items()))


def _empty(storage: Storage, manifests: Iterable[str]) -> None:
    # Deleting a recent one would free its number, and let a stalled writer commit into the past.
    with suppress(FencedError):  # Another clean-up is at work, and does the rest.
        for name in manifests:
            storage.write(name, [], 0)


def file_sizes(storage: Storage, names: list[str]) -> dict[str, int]:
    sizes = {}
    for name in names:
        with suppress(FileNotFoundError):
            sizes[name] = storage.size(name)
    return {name: size for name, size in sizes.items() if size or not marked_writer(name)}


def _delete(storage: Storage, names: list[str]) -> dict[str, int]:
    sizes = file_sizes(storage, names)
    for_each(storage.delete, names, _FILES_AT_ONCE)
    return sizes


def erase(storage: Storage) -> None:
    """Delete all our own files, readable or not. A kill leaves the newest state whole, or only leftovers."""
    names = storage.names()
    files = unused_files(names, Manifest())
    writers = set(filter(None, map(writer_of, files)))
    for_each(partial(mark, storage), writers, _FILES_AT_ONCE)
    for number in sorted(manifest_numbers(names)):
        storage.delete(manifest_name(number))
    markers = {*filter(marked_writer, files), *map(marker_name, writers)}
    for_each(storage.delete, [name for name in files if name not in markers], _FILES_AT_ONCE)
    for_each(storage.delete, markers, _FILES_AT_ONCE)


def copy_folder(source: Storage, target: Storage) -> None:
    """Copy a checkpoint, even a damaged one, moving no bytes. A kill leaves it whole, or only leftovers."""
    names = source.names()
    parts = list(filter(writer_of, names))
    writers = set(map(writer_id, parts))
    for_each(partial(mark, target), writers, _FILES_AT_ONCE)
    for_each(lambda name: target.copy(name, source, name), parts, _FILES_AT_ONCE)
    for name in map(manifest_name, sorted(manifest_numbers(names), reverse=True)):
        target.create(name, source.read(name))  # Which fails if a clean-up has committed there.
    if not set(parts) <= set(target.names()):
        raise FencedError(f"{target.where()} was cleaned while {source.where()} was copied there; try again")
    still_marked = set(map(marked_writer, names))  # Their leftovers have come along.
    for_each(partial(unmark, target), writers - still_marked, _FILES_AT_ONCE)
