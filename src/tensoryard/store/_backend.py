"""The few operations that a back end provides. Everything that users see is built on them, once."""

from __future__ import annotations

from typing import NamedTuple, Protocol


class Key(NamedTuple):
    space: str  # Keeps users' keys apart from those of barriers and of each torch attempt.
    digest: str

    def __str__(self) -> str:
        return f"{self.space}.{self.digest}"


class Entry(NamedTuple):
    version: bytes  # Never repeats.
    data: bytes


class Backend(Protocol):
    """Bytes under the keys of one prefix. Threads may share it, and no operation takes a lock."""

    where: str  # For messages, so without a password.

    def within(self, timeout: float) -> Backend:
        """The same keys for one wait, in which a silent server is a StoreTimeout after about `timeout`."""

    def version(self, key: Key) -> bytes | None: ...

    def read(self, key: Key, timeout: float = 0) -> Entry | None:
        """The whole entry, as soon as there is one; None if there is none after `timeout`."""

    def swap(self, key: Key, version: bytes | None, data: bytes | None) -> bool:
        """Atomically set `key`, or delete it for None, if it still has `version` (None: is absent)."""

    def forget(self, key: Key) -> None:
        """Remove every trace of a key that will never be set again."""

    def count(self, space: str) -> int: ...
