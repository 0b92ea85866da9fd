"""The one interface between the format and the places that hold its files."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensoryard.errors import Error

Location = str | os.PathLike[str]
Buffer = bytes | bytearray | memoryview
NameTest = Callable[[str], bool]


class FencedError(Error):
    """A clean-up deleted files that a writer had not yet committed."""


class Range(NamedTuple):
    """A request to fill `into` with a file's bytes from `start` on."""

    name: str
    start: int
    into: memoryview


class FileInfo(NamedTuple):
    name: str
    size: int
    version: int | str  # Changes with the content: the time of the last change on a disk, the ETag on S3.


class Repeatable:
    """Chunks that can be made again from the first, so that an upload of any size can begin anew."""

    def __init__(self, make: Callable[[], Iterable[Buffer]]) -> None:
        self._make = make

    def __iter__(self) -> Iterator[Buffer]:
        return iter(self._make())


def cut(chunks: Iterable[Buffer], most_bytes: int) -> Iterator[Buffer]:
    """The same bytes, with each longer chunk as several views."""
    for chunk in chunks:
        if len(chunk) <= most_bytes:
            yield chunk
        else:
            yield from (memoryview(chunk)[at : at + most_bytes] for at in range(0, len(chunk), most_bytes))


def pieces_of(ranges: Iterable[Range], most_bytes: int) -> Iterator[Range]:
    for name, start, into in ranges:
        for at in range(0, len(into), most_bytes):
            yield Range(name, start + at, into[at : at + most_bytes])


class Storage(ABC):
    """A folder of files. It pickles, threads may share it, and a missing file is a FileNotFoundError."""

    is_local = False  # `where` gives paths that the operating system can open.
    is_remote = False  # Each request is a round trip over the network.
    in_ram = False  # The files end with this process.
    is_fork_safe = False  # A forked child can use it, and its parent sees what it writes.

    @abstractmethod
    def where(self, name: str = "") -> str:
        """The path or URL of a file, or of the folder."""

    @abstractmethod
    def subfolder(self, name: str) -> Storage: ...

    @abstractmethod
    def names(self, prefix: str = "") -> list[str]:
        """The files and sub-folders whose names start with `prefix`; none if the folder does not exist."""

    def names_from(self, after: str) -> tuple[list[str], bool]:
        """`names` in pages, for a caller that can skip: those behind `after`, and whether more may follow.

        A page that is not the last is sorted. Where a listing is one call, all names come at once.
        """
        return self.names(), False

    @abstractmethod
    def stat(self, name: str) -> FileInfo: ...

    def size(self, name: str) -> int:
        return self.stat(name).size

    @abstractmethod
    def walk(self, skip: NameTest = lambda path: False) -> Iterator[FileInfo]:
        """The files at any depth, in no order, without the files and sub-folders whose path is to `skip`."""

    @abstractmethod
    def read(self, name: str) -> bytes: ...

    @abstractmethod
    def read_ranges(self, ranges: Sequence[Range]) -> None:
        """Fill every range. A file that ends too soon is an EOFError whose argument is `where(name)`."""

    def read_checked(
        self, ranges: Sequence[Range], check: Callable[[], None], sizes: Mapping[str, int] | None = None
    ) -> None:
        """`read_ranges`, and then `check`, which raises CorruptError unless all those bytes are right.

        Only such reads go through a cache, since nothing else could tell that it is damaged or out of date.
        The files' `sizes`, by name, spare it a request for each.
        """
        self.read_ranges(ranges)
        check()

    def map(self, name: str) -> np.ndarray | None:
        """The file as read-only uint8 in memory, or None if it has to be read by ranges."""
        return None

    def origin(self) -> Storage:
        """The files themselves, where this is a cache of them."""
        return self

    def uncached(self) -> Storage:
        """The same files, for bytes that pass once: many ranges at a time, and past the page cache."""
        return self

    @abstractmethod
    def write(self, name: str, chunks: Iterable[Buffer], size: int) -> None:
        """Durably create or replace a file of `size` bytes, which appears whole or not at all.

        Each chunk is consumed before the next is asked for. After a passing fault, `chunks` is read again if
        it is no iterator: see `Repeatable`.
        """

    def touch(self, name: str) -> None:
        """Create an empty file, or leave one. It is durable once a later `write` to the folder is."""
        self.write(name, [], 0)

    @abstractmethod
    def create(self, name: str, data: bytes, check: Callable[[], None] = lambda: None) -> None:
        """Like `write`, but atomically fail with FileExistsError if the name is taken.

        `check` is called just before the file appears, on a disk once its draft is there, and may raise.
        """

    def check_create(self, name: str) -> None:  # noqa: B027
        """Raise OSError if `create` cannot work in this kind of place. Nothing is left behind."""

    @abstractmethod
    def copy(self, name: str, source: Storage, source_name: str) -> None:
        """Like `write`, with a file of the same disk or bucket that never changes, and moving no bytes.

        Either of the two can be deleted afterwards. Where the storage cannot do it, this is an OSError.
        """

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file if it exists."""
