"""A folder as a back end. It needs neither locks nor change notification, which network disks may lack.

A value is a file in `values/` with a unique name, its version. A key is a folder that holds one empty file of
that name. So one rename compares and swaps: of the file, which fails if another writer came first, or for a
new key of the whole folder, which fails unless its place is free or empty. A killed writer blocks nobody.
"""

from __future__ import annotations

import errno
import os
import time
from contextlib import suppress

from tensoryard.errors import CorruptError
from tensoryard.store._backend import Entry, Key

_GONE = (errno.ENOENT, errno.ESTALE)
_LOST_RACE = (*_GONE, errno.ENOTEMPTY, errno.EEXIST)
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0007, 0.1
_LEAST_BETWEEN_LOOKS = 0.02
_PAUSE_PER_LOOK = 20  # A waiter rests this many times as long as it looks, so it spares a slow or busy disk.


class FolderBackend:
    def __init__(self, path: str, namespace: str) -> None:
        self.where = os.path.abspath(os.path.expanduser(path))
        self._folder = os.path.join(self.where, namespace)
        os.makedirs(f"{self._folder}/values", exist_ok=True)

    def within(self, timeout: float) -> FolderBackend:
        return self

    def version(self, key: Key) -> bytes | None:
        try:
            # Opening a folder makes NFS ask the server, instead of trusting that a name is still missing.
            os.close(os.open(self._folder, os.O_RDONLY))
        except FileNotFoundError:
            raise FileNotFoundError(
                errno.ENOENT, "The store was removed; connect again", self._folder
            ) from None
        return self._version_in(f"{self._folder}/{key}")

    def read(self, key: Key, timeout: float = 0) -> Entry | None:
        version = self._await_version(key, timeout)
        while version is not None:
            try:
                with open(self._value(version), "rb", buffering=0) as file:
                    return Entry(version, file.read())
            except OSError as error:
                if error.errno not in _GONE:
                    raise
            stale, version = version, self.version(key)
            if version == stale:
                raise CorruptError(f"{self._value(stale)} is missing; delete its key and set it again")
        return None

    def swap(self, key: Key, version: bytes | None, data: bytes | None) -> bool:
        place = f"{self._folder}/{key}"
        old = f"{place}/{version.decode()}" if version else None
        won = self._remove(place, old) if data is None else self._replace(place, old, data)
        if won and version:
            _unlink(self._value(version))
        return won

    def forget(self, key: Key) -> None:
        self.swap(key, self.version(key), None)

    def count(self, space: str) -> int:
        names = [name for name in os.listdir(self._folder) if name.startswith(space + ".")]
        return sum(self._version_in(f"{self._folder}/{name}") is not None for name in names)

    def _value(self, version: bytes) -> str:
        return f"{self._folder}/values/{version.decode()}"

    def _version_in(self, place: str) -> bytes | None:
        try:
            names = os.listdir(place)
        except OSError as error:
            if error.errno not in _GONE:
                raise
            return None
        return next((name.encode() for name in names if not name.startswith(".")), None)

    def _await_version(self, key: Key, timeout: float) -> bytes | None:
        """Between looks it only glances, which is cheaper but on a network disk may get a stale answer."""
        deadline, place = time.monotonic() + timeout, f"{self._folder}/{key}"
        next_look = earlier_cost = 0.0
        while True:
            start = time.monotonic()
            if start >= next_look or os.access(place, os.F_OK):
                if (version := self.version(key)) is not None or start >= deadline:
                    return version
                pause = _pause_after(time.monotonic() - start)
                next_look = min(time.monotonic() + max(pause, _LEAST_BETWEEN_LOOKS), deadline)
            now = time.monotonic()
            cost = min(now - start, earlier_cost)  # One slow turn may only mean that we lost the CPU.
            earlier_cost = now - start
            time.sleep(max(0, min(_pause_after(cost), deadline - now)))

    def _remove(self, place: str, old: str | None) -> bool:
        removed = bool(old and _unlink(old))
        with suppress(OSError):  # Not empty if the key was set meanwhile.
            os.rmdir(place)
        return removed

    def _replace(self, place: str, old: str | None, data: bytes) -> bool:
        name = os.urandom(16).hex()
        value = self._value(name.encode())
        draft = value + ".key"
        try:
            with open(value, "xb") as file:
                file.write(data)
            if not old:
                os.mkdir(draft)
                os.close(os.open(f"{draft}/{name}", os.O_CREAT | os.O_WRONLY, 0o666))
        except BaseException:
            _discard(value, draft, name)
            raise
        try:
            os.rename(old, f"{place}/{name}") if old else os.rename(draft, place)
        except OSError as error:
            if error.errno not in _LOST_RACE:
                raise
            # NFS may repeat a rename whose reply was lost. If ours worked, it stands or has been replaced.
            if not os.path.exists(f"{place}/{name}") and os.path.exists(value):
                _discard(value, draft, name)
                return False
        return True


def _pause_after(cost: float) -> float:
    return min(max(cost * _PAUSE_PER_LOOK, _SHORTEST_PAUSE), _LONGEST_PAUSE)


def _discard(value: str, draft: str, name: str) -> None:
    _unlink(value)
    _unlink(f"{draft}/{name}")
    with suppress(FileNotFoundError):
        os.rmdir(draft)


def _unlink(path: str) -> bool:
    try:
        os.unlink(path)
    except OSError as error:
        if error.errno not in _GONE:
            raise
        return False
    return True
