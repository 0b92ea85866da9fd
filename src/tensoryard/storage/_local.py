"""Files in a folder on a local or network disk."""

from __future__ import annotations

import errno
import os
import resource
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import wraps
from itertools import groupby
from typing import BinaryIO, ParamSpec, TypeVar

import numpy as np

from tensoryard._native import memory
from tensoryard.runtime import for_each
from tensoryard.storage._direct import read_directly, write_directly
from tensoryard.storage._drafts import check_links, draft_of, link, new_file, touch, write_behind
from tensoryard.storage._protocol import Buffer, FileInfo, NameTest, Range, Storage, pieces_of

# Half of Linux's default vm.max_map_count: the allocator and libraries need mappings too.
MAX_MAPPINGS = 32768
_DIRECT_READS_AT_ONCE, _DIRECT_READ_BYTES = 8, 2 << 20
_SMALLEST_DIRECT_FILE = 4 << 20
_STALE_LOOKS = 3

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class _Mapping(weakref.ref[np.ndarray]):
    """Leaves `_mappings` when its array goes. A weakref.finalize made on a thread can break Python's exit."""

    __hash__, __eq__ = object.__hash__, object.__eq__


_mappings: dict[_Mapping, int] = {}  # Their sizes.


def _may_map(size: int) -> bool:
    if len(_mappings) >= MAX_MAPPINGS:
        return False
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    unlimited = address_space == resource.RLIM_INFINITY
    return unlimited or sum(list(_mappings.values())) + size <= address_space // 8


def _inode(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _again_if_stale(method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """NFS says ESTALE of what another host has replaced or deleted. A new look by name tells which."""

    @wraps(method)
    def looking_again(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        for _ in range(_STALE_LOOKS):
            try:
                return method(*arguments, **keywords)
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
        return method(*arguments, **keywords)

    return looking_again


class LocalFolder(Storage):
    is_local = is_fork_safe = True

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))

    def where(self, name: str = "") -> str:
        return os.path.join(self.path, name) if name else self.path

    def subfolder(self, name: str) -> Storage:
        return LocalFolder(self.where(name))

    @_again_if_stale
    def names(self, prefix: str = "") -> list[str]:
        try:
            names = os.listdir(self.path)
        except FileNotFoundError:
            return []
        return [name for name in names if name.startswith(prefix)] if prefix else names

    @_again_if_stale
    def stat(self, name: str) -> FileInfo:
        status = os.stat(self.where(name))
        return FileInfo(name, status.st_size, status.st_mtime_ns)

    def walk(self, skip: NameTest = lambda path: False) -> Iterator[FileInfo]:
        """Links are followed. A broken one is a file of size 0, which is reported when it is read."""
        todo = [("", frozenset([_inode(self.path)]))]
        while todo:
            folder, ancestors = todo.pop()
            with os.scandir(self.where(folder)) as entries:
                for entry in entries:
                    if skip(name := folder + entry.name):
                        continue
                    if not os.path.isdir(entry):
                        info = FileInfo(name, 0, 0)
                        with suppress(OSError):
                            info = self.stat(name)
                        yield info
                    elif (inode := _inode(entry.path)) not in ancestors:  # Or a link would loop.
                        todo.append((name + "/", ancestors | {inode}))

    @_again_if_stale
    def read(self, name: str) -> bytes:
        with open(self.where(name), "rb", buffering=0) as file:
            return file.readall()

    @_again_if_stale
    def read_ranges(self, ranges: Sequence[Range]) -> None:
        for name, of_file in groupby(ranges, lambda request: request.name):
            with open(self.where(name), "rb", buffering=0) as file:
                for _, start, into in of_file:
                    while len(into):
                        count = os.preadv(file.fileno(), [into], start)
                        if count == 0:
                            raise EOFError(self.where(name))
                        start, into = start + count, into[count:]

    @_again_if_stale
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
        _mappings[_Mapping(mapping, _mappings.pop)] = size
        return mapping

    def uncached(self) -> Storage:
        return _UncachedFolder(self.path)

    def write(self, name: str, chunks: Iterable[Buffer], size: int) -> None:
        with new_file(self.where(name), os.replace) as file:
            self._fill(file, chunks, size)

    def _fill(self, file: BinaryIO, chunks: Iterable[Buffer], size: int) -> None:
        write_behind(file, chunks)

    def touch(self, name: str) -> None:
        touch(self.where(name))

    def create(self, name: str, data: bytes, check: Callable[[], None] = lambda: None) -> None:
        with new_file(self.where(name), link) as file:
            file.write(data)
            check()

    def check_create(self, name: str) -> None:
        check_links(self.path, name)

    def copy(self, name: str, source: Storage, source_name: str) -> None:
        with draft_of(self.where(name), os.replace) as draft:
            os.link(source.where(source_name), draft)

    @_again_if_stale
    def delete(self, name: str) -> None:
        if os.path.isdir(path := self.where(name)):
            with suppress(OSError):  # Only if it is empty, as a prefix on S3 would vanish by itself.
                os.rmdir(path)
            return
        with suppress(FileNotFoundError):
            os.unlink(path)


class _UncachedFolder(LocalFolder):
    """The page cache would cost CPU time and push out what others need, and never have a hit."""

    def map(self, name: str) -> None:
        return None

    def read_ranges(self, ranges: Sequence[Range]) -> None:
        for_each(self._read_range, pieces_of(ranges, _DIRECT_READ_BYTES), _DIRECT_READS_AT_ONCE)

    @_again_if_stale
    def _read_range(self, request: Range) -> None:
        if not read_directly(self.where(request.name), request.start, request.into):
            super().read_ranges([request])

    def _fill(self, file: BinaryIO, chunks: Iterable[Buffer], size: int) -> None:
        if size < _SMALLEST_DIRECT_FILE:
            super()._fill(file, chunks, size)
        else:
            write_directly(file.fileno(), chunks)
