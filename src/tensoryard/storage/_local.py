"""Files in a folder on a local or network disk."""

from __future__ import annotations

import errno
import os
import resource
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import BinaryIO

import numpy as np

from tensoryard._native import memory
from tensoryard.storage._protocol import Buffer, Range

# Half of Linux's default vm.max_map_count: the allocator and libraries need mappings too.
MAX_MAPPINGS = 32768
_WRITE_BUFFER_BYTES, _WRITE_BEHIND_BYTES = 256 << 10, 4 << 20

_mapping_sizes: dict[int, int] = {}


def _may_map(size: int) -> bool:
    if len(_mapping_sizes) >= MAX_MAPPINGS:
        return False
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    unlimited = address_space == resource.RLIM_INFINITY
    return unlimited or sum(list(_mapping_sizes.values())) + size <= address_space // 8


def _sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network disks cannot sync a folder, and need not.
            raise
    finally:
        os.close(descriptor)


def _make_folder(path: str) -> None:
    if not os.path.isdir(path):
        _make_folder(os.path.dirname(path))
        with suppress(FileExistsError):
            os.mkdir(path)
        _sync_folder(os.path.dirname(path))


def _write_behind(file: BinaryIO, chunks: Iterable[Buffer]) -> None:
    """Keep the disk busy while the file grows, so that little is left for fsync."""
    started = written = 0
    for chunk in chunks:
        written += file.write(chunk)
        if written - started >= _WRITE_BEHIND_BYTES and hasattr(os, "posix_fadvise"):
            # Linux starts to write these pages and, since they are not clean yet, keeps them cached.
            with suppress(OSError):
                os.posix_fadvise(file.fileno(), started, written - started, os.POSIX_FADV_DONTNEED)
            started = written


class LocalFolder:
    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))

    def where(self, name: str = "") -> str:
        return os.path.join(self.path, name) if name else self.path

    def names(self, prefix: str = "") -> list[str]:
        try:
            return [name for name in os.listdir(self.path) if name.startswith(prefix)]
        except FileNotFoundError:
            return []

    def size(self, name: str) -> int:
        return os.stat(self.where(name)).st_size

    def read(self, name: str) -> bytes:
        with open(self.where(name), "rb") as file:
            return file.read()

    def read_ranges(self, ranges: Sequence[Range]) -> None:
        for name, of_file in groupby(ranges, lambda request: request.name):
            with open(self.where(name), "rb", buffering=0) as file:
                for _, start, into in of_file:
                    while len(into):
                        count = os.preadv(file.fileno(), [into], start)
                        if count == 0:
                            raise EOFError(self.where(name))
                        start, into = start + count, into[count:]

    def map(self, name: str) -> np.ndarray | None:
        with open(self.where(name), "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            if size == 0:
                return np.empty(0, np.uint8)
            try:
                mapping = memory.map_file(file.fileno(), size) if _may_map(size) else None
            except OSError as error:
                if error.errno not in (errno.ENOMEM, errno.ENODEV):
                    raise
                mapping = None
        if mapping is None:
            warnings.warn(
                f"this process cannot map more files of {self.path}; the rest are read more slowly",
                stacklevel=1,
            )
            return None
        _mapping_sizes[id(mapping)] = size
        weakref.finalize(mapping, _mapping_sizes.pop, id(mapping), None).atexit = False
        return mapping

    def write(self, name: str, chunks: Iterable[Buffer], size: int) -> None:
        self._publish(name, chunks, os.replace)

    def create(self, name: str, data: bytes) -> None:
        # Unlike a rename, a link fails if the name is taken, and it is atomic on network disks too.
        self._publish(name, [data], os.link)

    def delete(self, name: str) -> None:
        if os.path.isdir(self.where(name)):
            with suppress(OSError):  # Only if it is empty, as a prefix on S3 would vanish by itself.
                os.rmdir(self.where(name))
            return
        with suppress(FileNotFoundError):
            os.unlink(self.where(name))

    def _publish(self, name: str, chunks: Iterable[Buffer], give_name: Callable[[str, str], None]) -> None:
        _make_folder(self.path)
        draft = f"{name}.{uuid.uuid4().hex[:8]}.tmp"
        try:
            with open(self.where(draft), "xb", buffering=_WRITE_BUFFER_BYTES) as file:
                _write_behind(file, chunks)
                file.flush()
                os.fsync(file.fileno())
            give_name(self.where(draft), self.where(name))
        except OSError as error:
            error.filename = error.filename or self.where(name)
            raise
        finally:
            self.delete(draft)
        _sync_folder(self.path)
