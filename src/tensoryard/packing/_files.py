"""Input files, on a disk or on S3: finding them and reading them."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from tensoryard.errors import CorruptError
from tensoryard.storage import LocalFolder, Range, S3Folder, Storage

_LITTER = ("@eaDir", "__MACOSX")  # Thumbnails of Synology disks; resource forks from a Mac's archives.
_REMOTE_READ_BYTES = 8 << 20
_SMALL_READ_BYTES = 64 << 10
_GAP_BYTES = 256  # Spans this close are read as one.


class File(NamedTuple):
    storage: Storage
    name: str  # Relative to the storage. Messages call the file by it.
    size: int
    version: int | str = 0  # The time of the last change on a disk, and the ETag on S3.

    @property
    def is_remote(self) -> bool:
        return not isinstance(self.storage, LocalFolder)

    @property
    def where(self) -> str:
        return self.storage.where(self.name)

    def open(self, small_reads: bool = False) -> BinaryIO:
        if self.is_remote:
            return io.BufferedReader(_Remote(self), _SMALL_READ_BYTES if small_reads else _REMOTE_READ_BYTES)
        return open(self.where, "rb")

    def read(self, start: int, size: int) -> np.ndarray:
        return self.read_spans([start], [size])[0]

    def read_spans(self, starts: Sequence[int], sizes: Sequence[int]) -> list[np.ndarray]:
        """Many runs of bytes as uint8, in one request to the storage."""
        end = max(map(sum, zip(starts, sizes)), default=0)
        if end > self.size:
            raise CorruptError(f"the file is cut or damaged: it has {self.size} bytes, and needs {end}")
        runs: list[list[int]] = []
        run_of_span = []
        for start, size in zip(starts, sizes):
            if not runs or not 0 <= start - runs[-1][1] <= _GAP_BYTES:
                runs.append([start, start])
            runs[-1][1] = start + size
            run_of_span.append(len(runs) - 1)
        data = [np.empty(stop - start, np.uint8) for start, stop in runs]
        self.storage.read_ranges([Range(self.name, run[0], into.data) for run, into in zip(runs, data)])
        return [data[n][start - runs[n][0] :][:size] for n, start, size in zip(run_of_span, starts, sizes)]


class _Remote(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        into = memoryview(buffer)[: max(0, self._file.size - self._position)]
        if len(into):
            self._file.storage.read_ranges([Range(self._file.name, self._position, into)])
        self._position += len(into)
        return len(into)


def file_in(storage: Storage, name: str) -> File:
    """A missing file, such as a broken link, has size 0 here, and is reported when it is read."""
    if isinstance(storage, S3Folder):
        with suppress(FileNotFoundError):
            return File(storage, *storage.about(name))
    else:
        with suppress(OSError):
            status = os.stat(storage.where(name))
            return File(storage, name, status.st_size, status.st_mtime_ns)
    return File(storage, name, 0)


def is_hidden(path: str) -> bool:
    return any(name in _LITTER or (name[:1] == "." and name not in (".", "..")) for name in path.split("/"))


def walk(storage: Storage, folder: str = "") -> Iterator[File]:
    """The files at any depth that are not hidden, in no order."""
    if isinstance(storage, S3Folder):
        yield from (File(storage, *listed) for listed in storage.walk() if not is_hidden(listed.name))
        return
    todo = [(folder, frozenset([_inode(storage.where(folder))]))]
    while todo:
        folder, ancestors = todo.pop()
        with os.scandir(storage.where(folder)) as entries:
            for entry in entries:
                if is_hidden(entry.name):
                    continue
                name = f"{folder}/{entry.name}" if folder else entry.name
                if not os.path.isdir(entry):
                    yield file_in(storage, name)
                elif (inode := _inode(entry.path)) not in ancestors:  # Or a link would loop.
                    todo.append((name, ancestors | {inode}))


def _inode(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def identity_of(files: Iterable[File]) -> dict[str, Any]:
    """A few JSON values that change with the files' names, order, sizes and versions."""
    digest, count, size = xxhash.xxh3_128(), 0, 0
    for file in files:
        digest.update(ascii(file[1:]).encode())
        count, size = count + 1, size + file.size
    return {"files": count, "bytes": size, "digest": digest.hexdigest()}
