"""Other people's files, on a disk or on S3: listing them and reading them."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tensoryard.errors import CorruptError
from tensoryard.storage._protocol import Range, Storage

_LITTER = ("@eaDir", "__MACOSX")  # Thumbnails of Synology disks; resource forks from a Mac's archives.
_REMOTE_READ_BYTES = 8 << 20
_SMALL_READ_BYTES = 64 << 10
_GAP_BYTES = 256  # Spans this close are read as one.


class File(NamedTuple):
    storage: Storage
    name: str  # Relative to the storage. Messages call the file by it.
    size: int
    version: int | str = 0  # As in FileInfo.

    @property
    def where(self) -> str:
        return self.storage.where(self.name)

    def open(self, small_reads: bool = False) -> BinaryIO:
        if self.storage.is_local:
            return open(self.where, "rb")
        return io.BufferedReader(_RangeReader(self), _SMALL_READ_BYTES if small_reads else _REMOTE_READ_BYTES)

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


class _RangeReader(io.RawIOBase):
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
    with suppress(OSError if storage.is_local else FileNotFoundError):  # A failure of S3 is no bad file.
        return File(storage, *storage.stat(name))
    return File(storage, name, 0)


def is_hidden(path: str) -> bool:
    return any(name in _LITTER or (name[:1] == "." and name not in (".", "..")) for name in path.split("/"))


def walk(storage: Storage, folder: str = "") -> Iterator[File]:
    """The files at any depth that are not hidden, in no order."""
    prefix = folder and folder + "/"
    for name, size, version in (storage.subfolder(folder) if folder else storage).walk(is_hidden):
        yield File(storage, prefix + name, size, version)
