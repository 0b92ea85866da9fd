"""A folder of cached chunks, which all processes of a host keep within one bound."""

from __future__ import annotations

import fcntl
import math
import os
import random
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from tensoryard.storage._protocol import Buffer

_FOLDER = "tensoryard-chunks"  # Inside the user's, of which nothing else is touched.
_KEY = re.compile(r"[0-9a-f]{32}")
_DISK_BLOCK = 4096
_SHARDS = 256  # Sub-folders, by a key's first two digits. An eviction lists only one.
_EVICTED_SHARE = 0.1  # Of a shard's chunks.
_chance = random.SystemRandom()  # The global generator's stream is the user's.


def _on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK


class ChunkFolder:
    """Nothing here is synced or trusted: whoever reads a chunk checks it. A shard's oldest chunks go first.

    The file `total` is the writers' lock, and holds the bytes in each shard. They are raised before a chunk
    is written, so a kill leaves them too high, which that shard's next eviction corrects.
    """

    def __init__(self, path: str, bound: int | None) -> None:
        """The default bound is half of the room that the cache could have."""
        self.path = os.path.join(os.path.abspath(os.path.expanduser(path)), _FOLDER)
        self._offered = 0  # By this process.
        with self._locked() as total:
            used = self._usage(total)
            self.bound = (
                (shutil.disk_usage(self.path).free + int(used.sum())) // 2 if bound is None else bound
            )
            self._evict(used, self.bound)
            _store(total, used)

    @property
    def is_outgrown(self) -> bool:
        """Whether this process alone has downloaded twice as much as the folder holds."""
        return self._offered > 2 * self.bound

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
        self._offered += size
        if size > self.bound:
            return
        with self._locked() as total:
            used, shard = self._usage(total), int(key[:2], 16)
            self._evict(used, self.bound - size)
            used[shard] += size
            _store(total, used)
            try:
                with open(draft, "wb") as file:
                    file.write(data)
                os.makedirs(os.path.dirname(self._where(key)), exist_ok=True)
                os.replace(draft, self._where(key))
            except OSError:
                with suppress(FileNotFoundError):
                    os.unlink(draft)
                used[shard] -= size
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

    def _usage(self, total: int) -> np.ndarray:
        once = 8 * _SHARDS
        data = os.pread(total, 2 * once, 0)
        if len(data) == 2 * once and data[:once] == data[once:]:
            return np.frombuffer(data[:once], np.int64).copy()
        return np.array([sum(size for _, size, _ in self._chunks(n)) for n in range(_SHARDS)], np.int64)

    def _chunks(self, shard: int) -> Iterator[tuple[int, int, str]]:
        """The time, size and path of each."""
        with suppress(FileNotFoundError):
            for key in filter(_KEY.fullmatch, os.listdir(f"{self.path}/{shard:02x}")):
                status = os.stat(path := f"{self.path}/{shard:02x}/{key}")
                yield status.st_mtime_ns, _on_disk(status.st_size), path

    def _evict(self, used: np.ndarray, most: int) -> None:
        """Delete chunks until `used`, which is kept up to date, sums to no more than `most`."""
        while used.sum() > most:
            (shard,) = _chance.choices(range(_SHARDS), used.tolist())
            chunks = sorted(self._chunks(shard))
            count = math.ceil(len(chunks) * _EVICTED_SHARE)
            for _, _, path in chunks[:count]:
                with suppress(FileNotFoundError):
                    os.unlink(path)
            used[shard] = sum(size for _, size, _ in chunks[count:])


def _store(total: int, used: np.ndarray) -> None:
    os.pwrite(total, used.tobytes() * 2, 0)  # Twice, so that damage shows.
