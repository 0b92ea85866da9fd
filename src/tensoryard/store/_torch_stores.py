"""Any torch Store as a back end: from several threads, with values of any size, and never blocking in it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from tensoryard.errors import CorruptError
from tensoryard.runtime import polls
from tensoryard.store._backend import Entry, Key

_INLINE_BYTES = 64 << 10
_CHUNK_BYTES = 4 << 20  # A TCPStore drops the connection on a message over 8 MiB.
_ID_DIGITS, _HEAD_BYTES = 24, 32
_NO_VALUE = b"\0no value"


def is_tcp(store: dist.Store) -> bool:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return isinstance(store, dist.TCPStore)


class Blobs:
    """A key holds a head: a unique id, a number of chunks, and the data itself if that is small.

    Chunks are written first, under the id, so a reader never sees half a value.
    """

    def __init__(self, store: dist.Store) -> None:
        # Someone's wait on a TCPStore client shuts other threads out of it. torch 2.6 cannot clone one.
        self.store = store.clone() if is_tcp(store) and hasattr(store, "clone") else store
        self._original = store  # It may be the server.

    def head(self, key: str) -> bytes | None:
        # Unlike `get`, this does not block on a missing key: it hands back what was expected.
        found = self._compare_set(key, _NO_VALUE, _NO_VALUE)
        return None if found == _NO_VALUE else found

    def read(self, key: str) -> Entry | None:
        head = self.head(key)
        while head is not None:
            chunks = [self.head(chunk_key) for chunk_key in _chunk_keys(key, head)]
            if None not in chunks:
                return Entry(head, b"".join([head[_HEAD_BYTES:], *filter(None, chunks)]))
            stale, head = head, self.head(key)
            if head == stale:
                raise CorruptError(f"a chunk of {key} is missing from the torch store; set the key again")
        return None

    def swap(self, key: str, old: bytes | None, data: bytes) -> bool:
        head = os.urandom(_ID_DIGITS // 2).hex().encode()
        if len(data) <= _INLINE_BYTES:
            head += b"%08d" % 0 + data
        else:
            head += b"%08d" % -(-len(data) // _CHUNK_BYTES)
        for index, chunk_key in enumerate(_chunk_keys(key, head)):
            self.store.set(chunk_key, data[index * _CHUNK_BYTES : (index + 1) * _CHUNK_BYTES])  # type: ignore[arg-type]
        won = self._compare_set(key, old or b"", head) == head
        self._delete_chunks(key, old if won else head)
        return won

    def delete(self, key: str) -> None:
        if head := self.head(key):
            self.store.delete_key(key)
            self._delete_chunks(key, head)

    def _delete_chunks(self, key: str, head: bytes | None) -> None:
        for chunk_key in _chunk_keys(key, head) if head else []:
            self.store.delete_key(chunk_key)

    def _compare_set(self, key: str, expected: bytes, desired: bytes) -> bytes:
        return self.store.compare_set(key, expected, desired)  # type: ignore[arg-type]


def _chunk_keys(key: str, head: bytes) -> list[str]:
    return [f"{key}/{head[:_ID_DIGITS].decode()}/{n}" for n in range(int(head[_ID_DIGITS:_HEAD_BYTES]))]


class TorchBackend:
    """torch has no conditional delete, so a deleted key stays, with no data; and it cannot list keys."""

    def __init__(self, store: dist.Store, namespace: str) -> None:
        self.where = f"the torch {type(store).__name__}"
        self._prefix = f"tensoryard/{namespace}/"
        with self._reachable():
            self._blobs = Blobs(store)

    def version(self, key: Key) -> bytes | None:
        with self._reachable():
            head = self._blobs.head(f"{self._prefix}{key}")
        return None if head is None or _is_deleted(head) else head

    def read(self, key: Key, timeout: float = 0) -> Entry | None:
        with self._reachable():
            for _ in polls(timeout):
                if (entry := self._blobs.read(f"{self._prefix}{key}")) and entry.data:
                    return entry
        return None

    def swap(self, key: Key, version: bytes | None, data: bytes | None) -> bool:
        name = f"{self._prefix}{key}"
        with self._reachable():
            head = version or self._blobs.head(name)
            if version is None and head and not _is_deleted(head):
                return False
            if not self._blobs.swap(name, head, data or b""):
                return False
            if change := (version is None) - (data is None):
                self._blobs.store.add(self._prefix + key.space, change)
            return True

    def forget(self, key: Key) -> None:
        with self._reachable():
            self._blobs.delete(f"{self._prefix}{key}")

    def count(self, space: str) -> int:
        with self._reachable():
            return max(0, self._blobs.store.add(self._prefix + space, 0))

    @contextmanager
    def _reachable(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise ConnectionError(
                f"{self.where} is gone ({cause}); check the process that hosts it"
            ) from error


def _is_deleted(head: bytes) -> bool:
    return head[_ID_DIGITS:] == b"%08d" % 0
