"""Files at any other URL that fsspec knows, such as hf://, for reading."""

from __future__ import annotations

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tensoryard.runtime import for_each
from tensoryard.storage._protocol import FileInfo, NameTest, Range, Storage, pieces_of
from tensoryard.storage._read_only import ReadOnly

_READS_AT_ONCE, _READ_BYTES = 16, 8 << 20
_VERSIONS = ("ETag", "etag", "blob_id", "mtime", "last_modified", "created")  # File systems differ.


def _info(name: str, about: dict[str, Any]) -> FileInfo:
    return FileInfo(name, about["size"], str(next(filter(None, map(about.get, _VERSIONS)), "")))


class FsspecFolder(ReadOnly):
    is_remote = True

    def __init__(self, url: str) -> None:
        import fsspec  # torch depends on it.

        scheme = url.partition("://")[0]
        if "::" in url:
            raise ValueError(f"{url!r} chains URLs, which is not supported; for a cache, pass cache=")
        if scheme not in {*fsspec.available_protocols(), *fsspec.registry}:
            raise ValueError(
                f"{scheme}:// paths are not supported; pass a local folder, an s3://, gs:// or az:// URL, or "
                "one that fsspec knows"
            )
        self.url = url.rstrip("/")
        self.is_fork_safe = scheme in ("memory", "file")  # Nothing is written, and these have no client.
        self._system, root = fsspec.url_to_fs(self.url)
        self._root = root.rstrip("/")

    def __reduce__(self) -> tuple[Any, ...]:
        return FsspecFolder, (self.url,)

    def where(self, name: str = "") -> str:
        return f"{self.url}/{name}" if name else self.url

    def subfolder(self, name: str) -> Storage:
        return FsspecFolder(self.where(name))

    def _relative(self, path: str) -> str:
        """Empty for the root itself, which is what a listing of a file gives."""
        return path[len(self._root) + 1 :].rstrip("/") if path.startswith(self._root + "/") else ""

    def names(self, prefix: str = "") -> list[str]:
        try:
            names = map(self._relative, self._system.ls(self._root, detail=False))
        except FileNotFoundError:
            return []
        return [name for name in names if name and name.startswith(prefix)]

    def stat(self, name: str) -> FileInfo:
        with self._file(name) as path:
            return _info(name, self._system.info(path))

    def walk(self, skip: NameTest = lambda path: False) -> Iterator[FileInfo]:
        for path, about in self._system.find(self._root, detail=True).items():
            if (name := self._relative(path)) and not skip(name):
                yield self.stat(name) if about["size"] is None else _info(name, about)

    def read(self, name: str) -> bytes:
        with self._file(name) as path:
            return bytes(self._system.cat_file(path))

    def read_ranges(self, ranges: Sequence[Range]) -> None:
        for_each(self._read_range, pieces_of(ranges, _READ_BYTES), _READS_AT_ONCE)

    def _read_range(self, request: Range) -> None:
        name, start, into = request
        with self._file(name) as path:
            data = self._system.cat_file(path, start=start, end=start + len(into))
        if len(data) < len(into):
            raise EOFError(self.where(name))
        if len(data) > len(into):
            raise OSError(
                errno.EOPNOTSUPP, "This server ignores ranges; download the files", self.where(name)
            )
        into[:] = data

    @contextmanager
    def _file(self, name: str) -> Iterator[str]:
        """Its path in the file system, whose errors need not say which file is missing."""
        try:
            yield f"{self._root}/{name}"
        except FileNotFoundError as error:
            raise FileNotFoundError(errno.ENOENT, "No such file", self.where(name)) from error
