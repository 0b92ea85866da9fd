"""What it takes to use any torch Store from several threads, with values of any size."""

from __future__ import annotations

import time
from collections.abc import Iterator

import torch.distributed as dist

CHUNK_BYTES = 4 << 20  # A TCPStore drops the connection on a message over 8 MiB.
_ABSENT = b"\0absent"


def is_tcp(store: dist.Store) -> bool:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return isinstance(store, dist.TCPStore)


def own_connection(store: dist.Store) -> dist.Store:
    """The same keys over a new connection, since a wait on a TCPStore client shuts other threads out."""
    return store.clone() if is_tcp(store) and hasattr(store, "clone") else store  # torch 2.6 cannot.


def swap(store: dist.Store, key: str, expected: bytes, desired: bytes) -> bytes:
    """`compare_set` on bytes; an empty `expected` means absent."""
    return store.compare_set(key, expected, desired)  # type: ignore[arg-type]


def peek(store: dist.Store, key: str) -> bytes | None:
    """A key's value, or None at once where `get` would block."""
    found = swap(store, key, _ABSENT, _ABSENT)
    return None if found == _ABSENT else found


def polls(timeout: float) -> Iterator[None]:
    """Yield now, then ever more rarely, and once more when `timeout` is over."""
    start = time.monotonic()
    yield
    while (waited := time.monotonic() - start) < timeout:
        time.sleep(min(max(waited / 8, 0.0001), 0.05, timeout - waited))
        yield
