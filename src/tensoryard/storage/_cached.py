"""Any storage, read through a cache on a local disk."""

from __future__ import annotations

import errno
import operator
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from xxhash import xxh3_128_hexdigest

from tensoryard.errors import CorruptError
from tensoryard.runtime import for_each
from tensoryard.storage._chunk_folder import ChunkFolder
from tensoryard.storage._protocol import FileInfo, Location, NameTest, Range, Storage
from tensoryard.storage._read_only import ReadOnly
from tensoryard.storage._urls import is_url, open_storage

CHUNK_BYTES = 1 << 20
_DOWNLOADS_AT_ONCE = 16  # For each call; the loader makes several at once.


def storage_opener(cache: Location | None, cache_bytes: int | None) -> Callable[[Location], Storage]:
    """Like `open_storage`, through the folder `cache` if there is one."""
    if cache is None:
        if cache_bytes is not None:
            raise ValueError("cache_bytes bounds a cache; pass its folder as cache=")
        return open_storage
    if not isinstance(cache, str | os.PathLike) or is_url(cache) or not open_storage(cache).is_local:
        raise ValueError(f"cache must be a folder on a local disk, not {cache!r}")
    if cache_bytes is not None and operator.index(cache_bytes) < CHUNK_BYTES:
        raise ValueError(f"cache_bytes counts bytes, and must be at least {CHUNK_BYTES}, not {cache_bytes}")
    try:
        chunks = ChunkFolder(os.fspath(cache), cache_bytes)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        _warn_of_downloads(os.fspath(cache), error)
        return open_storage
    return partial(_open_cached, chunks)


def _open_cached(chunks: ChunkFolder, path: Location) -> Storage:
    return Cached(open_storage(path), chunks)


def _warn_of_downloads(path: str, error: OSError) -> None:
    warnings.warn(f"cannot add to the cache {path} ({error.strerror}), so more is downloaded", stacklevel=1)


class Cached(ReadOnly):
    """Checked reads come from whole chunks of the files, which are downloaded once. Others pass through."""

    is_remote = True  # A miss is a round trip, whatever lies behind.

    def __init__(self, origin: Storage, chunks: ChunkFolder) -> None:
        self._origin, self._chunks, self.is_fork_safe = origin, chunks, origin.is_fork_safe

    def origin(self) -> Storage:
        return self._origin

    def where(self, name: str = "") -> str:
        return self._origin.where(name)

    def subfolder(self, name: str) -> Storage:
        return Cached(self._origin.subfolder(name), self._chunks)

    def names(self, prefix: str = "") -> list[str]:
        return self._origin.names(prefix)

    def names_from(self, after: str) -> tuple[list[str], bool]:
        return self._origin.names_from(after)

    def stat(self, name: str) -> FileInfo:
        return self._origin.stat(name)

    def walk(self, skip: NameTest = lambda path: False) -> Iterator[FileInfo]:
        return self._origin.walk(skip)

    def read(self, name: str) -> bytes:
        return self._origin.read(name)

    def read_ranges(self, ranges: Sequence[Range]) -> None:
        self._origin.read_ranges(ranges)

    def read_checked(
        self, ranges: Sequence[Range], check: Callable[[], None], sizes: Mapping[str, int] | None = None
    ) -> None:
        wanted: dict[tuple[str, int], list[Range]] = defaultdict(list)  # By file and chunk, from its start.
        for name, start, into in ranges:
            while len(into):
                number, within = divmod(start, CHUNK_BYTES)
                size = CHUNK_BYTES - within
                wanted[name, number].append(Range(name, within, into[:size]))
                start, into = start + size, into[size:]

        def download(chunk: tuple[str, int]) -> None:
            size = sizes[chunk[0]] if sizes else self._origin.size(chunk[0])
            self._download(*chunk, size, wanted[chunk])

        missing = [chunk for chunk, pieces in wanted.items() if not self._read_chunk(*chunk, pieces)]
        for_each(download, missing, _DOWNLOADS_AT_ONCE)
        try:
            check()
        except CorruptError:  # If it fails again, the files themselves are at fault.
            for_each(download, wanted, _DOWNLOADS_AT_ONCE)
            check()

    def _key(self, name: str, number: int) -> str:
        return xxh3_128_hexdigest(os.fsencode(self.where(name)), seed=number)

    def _read_chunk(self, name: str, number: int, pieces: list[Range]) -> bool:
        key = self._key(name, number)
        return all(self._chunks.read(key, start, into) for _, start, into in pieces)

    def _download(self, name: str, number: int, size: int, pieces: list[Range]) -> None:
        first = number * CHUNK_BYTES
        if any(first + start + len(into) > size for _, start, into in pieces):
            raise EOFError(self.where(name))
        data = memoryview(bytearray(min(CHUNK_BYTES, size - first)))
        self._origin.read_ranges([Range(name, first, data)])
        for _, start, into in pieces:
            into[:] = data[start : start + len(into)]
        try:
            self._chunks.write(self._key(name, number), data)
        except OSError as error:
            _warn_of_downloads(self._chunks.path, error)
        if self._chunks.is_outgrown:
            warnings.warn(
                f"this job reads more than the cache {self._chunks.path} holds, so chunks are downloaded "
                "again and again; raise cache_bytes, or leave the cache out",
                stacklevel=1,
            )
