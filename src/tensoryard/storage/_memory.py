"""Files in this process's memory."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from tensoryard.storage._protocol import Buffer, FileInfo, NameTest, Range, Storage


class Memory(Storage):
    in_ram = True

    def __init__(self) -> None:
        self.files: dict[str, np.ndarray] = {}

    def where(self, name: str = "") -> str:
        return f"<RAM>/{name}" if name else "<RAM>"

    def subfolder(self, name: str) -> Storage:
        raise NotADirectoryError(errno.ENOTDIR, "RAM has no sub-folders", self.where(name))

    def names(self, prefix: str = "") -> list[str]:
        return [name for name in list(self.files) if name.startswith(prefix)]

    def stat(self, name: str) -> FileInfo:
        return FileInfo(name, len(content := self.map(name)), id(content))

    def walk(self, skip: NameTest = lambda path: False) -> Iterator[FileInfo]:
        return (self.stat(name) for name in self.names() if not skip(name))

    def read(self, name: str) -> bytes:
        return self.map(name).tobytes()

    def read_ranges(self, ranges: Sequence[Range]) -> None:
        for name, start, into in ranges:
            found = self.map(name)[start : start + len(into)]
            if len(found) < len(into):
                raise EOFError(self.where(name))
            into[:] = found.data

    def map(self, name: str) -> np.ndarray:
        if name not in self.files:
            raise FileNotFoundError(errno.ENOENT, "No such file", self.where(name))
        return self.files[name]

    def write(self, name: str, chunks: Iterable[Buffer], size: int) -> None:
        content = np.empty(size, np.uint8)
        filled = 0
        for chunk in chunks:
            content[filled : filled + len(chunk)] = np.frombuffer(chunk, np.uint8)
            filled += len(chunk)
        self.files[name] = content

    def create(self, name: str, data: bytes, check: Callable[[], None] = lambda: None) -> None:
        check()
        content = np.frombuffer(data, np.uint8)
        if self.files.setdefault(name, content) is not content:
            raise FileExistsError(errno.EEXIST, "File exists", self.where(name))

    def copy(self, name: str, source: Storage, source_name: str) -> None:
        self.files[name] = np.frombuffer(source.read(source_name), np.uint8)

    def delete(self, name: str) -> None:
        self.files.pop(name, None)
