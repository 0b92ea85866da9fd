"""The one protocol between the format and the places that hold its files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

Location = str | os.PathLike[str]
Buffer = bytes | bytearray | memoryview


class Range(NamedTuple):
    """A request to fill `into` with a file's bytes from `start` on."""

    name: str
    start: int
    into: memoryview


class Storage(Protocol):
    """A flat folder of files. It pickles, threads may share it, and a missing file is a FileNotFoundError."""

    def where(self, name: str = "") -> str:
        """The path or URL of a file, or of the folder."""

    def names(self, prefix: str = "") -> list[str]:
        """The entries whose names start with `prefix`; none if the folder does not exist."""

    def size(self, name: str) -> int: ...

    def read(self, name: str) -> bytes: ...

    def read_ranges(self, ranges: Sequence[Range]) -> None:
        """Fill every range. A file that ends too soon is an EOFError whose argument is `where(name)`."""

    def map(self, name: str) -> np.ndarray | None:
        """The file as read-only uint8 in memory, or None if it has to be read by ranges."""

    def write(self, name: str, chunks: Iterable[Buffer], size: int) -> None:
        """Durably create or replace a file of `size` bytes, which appears whole or not at all.

        Each chunk is consumed before the next is asked for.
        """

    def create(self, name: str, data: bytes) -> None:
        """Like `write`, but atomically fail with FileExistsError if the name is taken."""

    def delete(self, name: str) -> None:
        """Remove a file if it exists."""


def pieces_of(ranges: Iterable[Range], most: int) -> Iterator[Range]:
    for name, start, into in ranges:
        for at in range(0, len(into), most):
            yield Range(name, start + at, into[at : at + most])
