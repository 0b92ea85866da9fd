"""Messages of any size under the keys of a torch Store. Nothing here blocks."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from tensoryard.errors import PeerError
from tensoryard.store._torch_stores import CHUNK_BYTES, peek, swap

_WHOLE, _CHUNKED = b"=", b"+"


class Mailbox:
    def __init__(self, store: dist.Store, prefix: str) -> None:
        self.store, self._prefix = store, prefix

    def post(self, name: str, data: bytes) -> bool:
        """Leave a message unless `name` has one, and say whether this one stands."""
        with _reachable():
            if len(data) <= CHUNK_BYTES:
                head = _WHOLE + data
            else:
                head = _CHUNKED + f"{uuid.uuid4().hex} {-(-len(data) // CHUNK_BYTES)}".encode()
            for index, key in enumerate(self._chunk_keys(head)):
                swap(self.store, key, b"", data[index * CHUNK_BYTES : (index + 1) * CHUNK_BYTES])
            stands = swap(self.store, self._prefix + name, b"", head) == head
            for key in [] if stands else self._chunk_keys(head):
                self.store.delete_key(key)
            return stands

    def has(self, name: str) -> bool:
        with _reachable():
            return self.store.check([self._prefix + name])

    def read(self, name: str) -> bytes | None:
        with _reachable():
            head = peek(self.store, self._prefix + name)
            if head is None or head.startswith(_WHOLE):
                return head and head[1:]
            chunks = [peek(self.store, key) for key in self._chunk_keys(head)]
            return None if None in chunks else b"".join(filter(None, chunks))

    def count(self, name: str) -> int:
        with _reachable():
            return self.store.add(self._prefix + name, 1)

    def delete(self, name: str) -> None:
        with _reachable():
            if head := peek(self.store, self._prefix + name):
                for key in [*self._chunk_keys(head), self._prefix + name]:
                    self.store.delete_key(key)

    def _chunk_keys(self, head: bytes) -> list[str]:
        if not head.startswith(_CHUNKED):
            return []
        message, count = head[1:].decode().split()
        return [f"{self._prefix}{message}/{index}" for index in range(int(count))]


@contextmanager
def _reachable() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerError(
            "the process group's store is gone, so the process that hosts it (usually rank 0) has ended; "
            f"see its log ({str(error).partition(chr(10))[0]})"
        ) from error
