"""Freeing a replaced checkpoint's room can take a quarter of a save, so it happens in the background."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from tensoryard.checkpoint._folders import is_own_disk
from tensoryard.format import PartEntry
from tensoryard.runtime import Worker
from tensoryard.storage import Storage

_MOST_FILES = 128  # Far below the usual limit of open files.
_SMALLEST_BYTES = 8 << 20

_worker = Worker("checkpoint-freeing")
wait_for_freeing = _worker.drain


@contextmanager
def freed_later(storage: Storage, parts: Sequence[PartEntry]) -> Iterator[None]:
    """Parts that are deleted inside lose their names at once. Their blocks go when a thread closes them."""
    names = [part["name"] for part in parts if part["data_size"] >= _SMALLEST_BYTES][:_MOST_FILES]
    with ExitStack() as files:
        for name in names if is_own_disk(storage) else ():
            with suppress(OSError):
                files.callback(os.close, os.open(storage.where(name), os.O_RDONLY))
        yield
        if names:
            _worker.submit(files.pop_all().close)
