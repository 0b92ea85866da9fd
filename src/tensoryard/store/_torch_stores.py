"""Any torch Store as a back end: from several threads, with values of any size, and always in time."""

from __future__ import annotations

import copy
import os
import time
from collections.abc import Callable
from functools import cached_property, partial

import torch.distributed as dist

from tensoryard.errors import CorruptError, StoreTimeout
from tensoryard.runtime import polls
from tensoryard.store._backend import Entry, Key
from tensoryard.store._store_thread import NoAnswer, Result, StoreThread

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

    Chunks are written first, under the id, so a reader never sees half a value. Use it only in jobs of its
    `thread`.
    """

    def __init__(self, store: dist.Store) -> None:
        self._original, self.thread = store, StoreThread()  # It may be the server.

    @cached_property
    def store(self) -> dist.Store:
        # Someone's wait on a TCPStore client shuts other threads out of it. torch 2.6 cannot clone one.
        store = self._original
        return store.clone() if is_tcp(store) and hasattr(store, "clone") else store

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
            self.thread.note_answer()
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
        found = self.store.compare_set(key, expected, desired)  # type: ignore[arg-type]
        self.thread.note_answer()
        return found


def _chunk_keys(key: str, head: bytes) -> list[str]:
    return [f"{key}/{head[:_ID_DIGITS].decode()}/{n}" for n in range(int(head[_ID_DIGITS:_HEAD_BYTES]))]


class TorchBackend:
    """torch has no conditional delete, so a deleted key stays, with no data; and it cannot list keys."""

    def __init__(self, store: dist.Store, namespace: str, timeout: float) -> None:
        self.where = f"the torch {type(store).__name__}"
        self._prefix, self._blobs = f"tensoryard/{namespace}/", Blobs(store)
        self._timeout = timeout
        self._deadline: float | None = None
        self._call(lambda: self._blobs.store)

    def within(self, timeout: float) -> TorchBackend:
        limited = copy.copy(self)
        limited._deadline = time.monotonic() + timeout
        return limited

    def version(self, key: Key) -> bytes | None:
        head = self._call(partial(self._blobs.head, f"{self._prefix}{key}"))
        return None if head is None or _is_deleted(head) else head

    def read(self, key: Key, timeout: float = 0) -> Entry | None:
        for _ in polls(timeout):
            if (entry := self._call(partial(self._blobs.read, f"{self._prefix}{key}"))) and entry.data:
                return entry
        return None

    def swap(self, key: Key, version: bytes | None, data: bytes | None) -> bool:
        return self._call(partial(self._swap, key, version, data))

    def _swap(self, key: Key, version: bytes | None, data: bytes | None) -> bool:
        name = f"{self._prefix}{key}"
        head = version or self._blobs.head(name)
        if version is None and head and not _is_deleted(head):
            return False
        if not self._blobs.swap(name, head, data or b""):
            return False
        if change := (version is None) - (data is None):
            self._blobs.store.add(self._prefix + key.space, change)
        return True

    def forget(self, key: Key) -> None:
        self._call(partial(self._blobs.delete, f"{self._prefix}{key}"))

    def count(self, space: str) -> int:
        return max(0, self._call(lambda: self._blobs.store.add(self._prefix + space, 0)))

    def _call(self, job: Callable[[], Result]) -> Result:
        patience = self._timeout if self._deadline is None else self._deadline - time.monotonic()
        try:
            return self._blobs.thread.run(job, patience)
        except NoAnswer as silence:
            raise StoreTimeout(
                f"{self.where} has not answered for {silence}, which is past the timeout; the process that "
                "hosts it, or one that holds its file's lock, is frozen or cut off"
            ) from None
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise ConnectionError(
                f"{self.where} is gone ({cause}); check the process that hosts it"
            ) from error


def _is_deleted(head: bytes) -> bool:
    return head[_ID_DIGITS:] == b"%08d" % 0
