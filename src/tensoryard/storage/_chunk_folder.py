"""A folder of cached chunks, which all processes of a host keep within one bound."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tensoryard.storage._protocol import Buffer

_FOLDER = "tensoryard-chunks"  # Inside the user's, of which nothing else is touched.
_KEY = re.compile(r"[0-9a-f]{32}")
_DISK_BLOCK = 4096
_LEFT_AFTER_EVICTION = 0.9  # Of the bound, so that the folder is seldom listed.


def _on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK


class ChunkFolder:
    """Nothing here is synced or trusted: whoever reads a chunk checks it. The oldest chunks go first.

    The file `total` is the writers' lock, and holds the bytes in use. It is raised before a chunk is written,
    so a kill leaves it too high, which the next eviction corrects.
    """

    def __init__(self, path: str, bound: int | None) -> None:
        """The default bound is half of the room that the cache could have."""
        self.path = os.path.join(os.path.abspath(os.path.expanduser(path)), _FOLDER)
        with self._locked() as total:
            used = self._total(total)
            self.bound = (shutil.disk_usage(self.path).free + used) // 2 if bound is None else bound
            if used > self.bound:
                _store(total, self._evict(self.bound))

    def _where(self, key: str) -> str:
        return f"{self.path}/{key[:2]}/{key}"

    def read(self, key: str, start: int, into: memoryview) -> bool:
        """Whether the chunk is there, and long enough."""
        try:
            file = os.open(self._where(key), os.O_RDONLY)
            try:
                return os.preadv(file, [into], start) == len(into)
            finally:
                os.close(file)
        except OSError:
            return False

    def write(self, key: str, data: Buffer) -> None:
        size, draft = _on_disk(len(data)), f"{self.path}/draft"
        if size > self.bound:
            return
        with self._locked() as total:
            used = self._total(total)
            if used + size > self.bound:
                used = self._evict(self.bound - size)
            _store(total, used + size)
            try:
                with open(draft, "wb") as file:
                    file.write(data)
                os.makedirs(os.path.dirname(self._where(key)), exist_ok=True)
                os.replace(draft, self._where(key))
            except OSError:
                with suppress(FileNotFoundError):
                    os.unlink(draft)
                _store(total, used)
                raise

    @contextmanager
    def _locked(self) -> Iterator[int]:
        os.makedirs(self.path, 0o700, exist_ok=True)  # The data may be private.
        total = os.open(f"{self.path}/total", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(total, fcntl.LOCK_EX)
            yield total
        finally:
            fcntl.flock(total, fcntl.LOCK_UN)  # Closing would not do: a forked child may share the file.
            os.close(total)

    def _total(self, total: int) -> int:
        data = os.pread(total, 16, 0)
        if len(data) == 16 and data[:8] == data[8:]:
            return int.from_bytes(data[:8], "little")
        return sum(size for _, size, _ in self._chunks())

    def _chunks(self) -> Iterator[tuple[int, int, str]]:
        """The time, size and path of each."""
        for folder, _, names in os.walk(self.path):
            for name in filter(_KEY.fullmatch, names):
                with suppress(FileNotFoundError):
                    status = os.stat(path := os.path.join(folder, name))
                    yield status.st_mtime_ns, _on_disk(status.st_size), path

    def _evict(self, most: int) -> int:
        """Count anew, make room if more than `most` bytes are in use, and return how many are."""
        chunks = sorted(self._chunks(), reverse=True)
        used = sum(size for _, size, _ in chunks)
        target = most * _LEFT_AFTER_EVICTION if used > most else most
        while used > target:
            _, size, path = chunks.pop()
            with suppress(FileNotFoundError):
                os.unlink(path)
            used -= size
        return used


def _store(total: int, used: int) -> None:
    os.pwrite(total, used.to_bytes(8, "little") * 2, 0)  # Twice, so that damage shows.
