"""The commit that adds a manifest, and the fence that keeps it from naming deleted parts."""

from __future__ import annotations

import os
import random
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tensoryard.format._manifest import (
    FENCED_KEPT,
    MANIFESTS_KEPT,
    Change,
    Manifest,
    manifest_name,
    newest_listed,
    newest_state,
    read_manifest,
    successor,
)
from tensoryard.format._markers import FENCE_FILE
from tensoryard.format._part import writer_of
from tensoryard.storage import FencedError, Storage

_LONGEST_PAUSE = 2.0
_jitter = random.SystemRandom()  # Ranks seed the global generator alike, and its stream is theirs.


def check_can_commit(storage: Storage) -> None:
    """Raise now if the file system or the server would refuse the commit at the end."""
    storage.check_create(manifest_name(1))


def commit(storage: Storage, head: Manifest, decide: Callable[[Manifest], Change]) -> Manifest:
    """Atomically apply `decide(newest state)`, deciding anew whenever another writer comes first.

    `head` is the newest state that the caller knows. After an exception of the storage's own the commit
    may still have happened, so its parts must not be deleted. Where `head.forgets`, the caller must have seen
    its parts after it read `head`, since `fenced` may no longer tell that they are gone.
    """
    races_lost = 0
    while True:
        start, change = time.monotonic(), decide(head)
        new = {part["name"] for part in change.parts}
        if not change.append:
            new -= {part["name"] for part in head.parts}
        writers = {writer for name in new if (writer := writer_of(name))}
        if not writers.isdisjoint(head.fenced):
            raise _fenced(storage)
        state, data = successor(head, change)
        try:
            is_ours = _create(storage, manifest_name(state.number), data, writers)
            if is_ours and (head.kind == "table" or not _is_in_the_past(storage, state.number)):
                return state
        except FencedError:  # A clean-up deletes all drafts of manifests, also of writers that it spares.
            _check_fence_files(storage, writers)
            if not new.issubset(storage.names()):
                raise _fenced(storage) from None
        if races_lost > 1:  # Many ranks that flush at once would otherwise all try every number.
            time.sleep(_jitter.uniform(0, min((time.monotonic() - start) * races_lost, _LONGEST_PAUSE)))
        races_lost += 1
        earlier, head = head, read_manifest(storage, head)
        if new and new <= head.names_since(earlier):
            return head  # Ours after all: a clean-up emptied it before we could read it back.
        if head.forgets and len(head.fenced) >= FENCED_KEPT and not new.issubset(storage.names()):
            raise _fenced(storage)


def _is_in_the_past(storage: Storage, number: int) -> bool:
    """A writer that stalled during many saves may have taken a number that a clean-up has freed."""
    return newest_listed(storage) >= number + MANIFESTS_KEPT and newest_state(storage).forgets


def _create(storage: Storage, name: str, data: bytes, writers: set[str]) -> bool:
    """Whether the manifest is ours, and not that of a writer that came first."""
    try:
        storage.create(name, data, partial(_check_fence_files, storage, writers))
        return True
    except OSError:
        # The create may have worked and lost its reply: the commit id in the bytes tells whose it is.
        with suppress(FileNotFoundError):
            return storage.read(name) == data
        raise


def _check_fence_files(storage: Storage, writers: set[str]) -> None:
    if storage.is_local and any(os.path.exists(storage.where(writer + FENCE_FILE)) for writer in writers):
        raise _fenced(storage)


def _fenced(storage: Storage) -> FencedError:
    return FencedError(
        f"{storage.where()} was cleaned while this writer had uncommitted parts there, and they are gone; "
        "write what came after the last commit again, with a new writer"
    )
