"""A local disk on which chunks wait for their turn to go to a slower place."""

from __future__ import annotations

import errno
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from xxhash import xxh3_64

from tensoryard.checkpoint.save._chunk_writer import DISK_WRITERS, ChunkData
from tensoryard.errors import CorruptError
from tensoryard.runtime import for_each
from tensoryard.storage import Location, is_url, write_directly

_READ_BYTES = 2 << 20
_LEAST_FILE_BYTES = 16 << 20


class Stage:
    """A folder for files without names, which nothing else can meet, and which go when their process does."""

    def __init__(self, folder: Location) -> None:
        if not isinstance(folder, (str, os.PathLike)) or not os.fspath(folder) or is_url(folder):
            raise ValueError(f"stage must be the path of a folder on this host's own disk, not {folder!r}")
        self._folder = os.path.abspath(os.path.expanduser(folder))
        with self._named_in_errors("the stage must be a folder that this process can write to"):
            self._new_file().close()  # A folder that cannot serve should not show only at the first save.

    def put(self, chunks: Sequence[ChunkData], files: ExitStack) -> None:
        """Move the values of `chunks` here, until `files` is closed. Nothing needs a sync."""
        with self._named_in_errors("the save could not be written to the stage"):
            shares = []
            for share in _even_shares(chunks):
                file = files.enter_context(self._new_file())
                files.callback(_empty, file)
                shares.append((file, share))
            for_each(lambda share: self._fill(*share), shares, DISK_WRITERS)

    def _new_file(self) -> BinaryIO:
        os.makedirs(self._folder, exist_ok=True)
        return tempfile.TemporaryFile(buffering=0, dir=self._folder)

    def _fill(self, file: BinaryIO, chunks: Sequence[ChunkData]) -> None:
        def content() -> Iterator[memoryview]:
            start = 0
            for chunk in chunks:
                digest = xxh3_64()
                for piece in chunk.pieces():
                    digest.update(piece)
                    yield piece
                chunk.values = _Staged(self._folder, file, start, chunk.values.nbytes, digest.intdigest())
                start += chunk.values.nbytes

        write_directly(file.fileno(), content())

    @contextmanager
    def _named_in_errors(self, cause: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                cause = "the stage needs room for what all ranks of this host write in one save"
            raise OSError(error.errno, f"{error.strerror}; {cause}", self._folder) from None


def _empty(file: BinaryIO) -> None:
    """Closing would not give the room back while a forked child, such as a loader's worker, has the file."""
    with suppress(OSError):
        file.truncate(0)


def _even_shares(chunks: Sequence[ChunkData]) -> list[list[ChunkData]]:
    """A share of the chunks for each writer's own file, since the writes to one file wait for each other."""
    share_bytes = max(sum(chunk.values.nbytes for chunk in chunks) // DISK_WRITERS + 1, _LEAST_FILE_BYTES)
    shares: dict[int, list[ChunkData]] = {}
    start = 0
    for chunk in chunks:
        shares.setdefault(start // share_bytes, []).append(chunk)
        start += chunk.values.nbytes
    return list(shares.values())


@dataclass(slots=True)
class _Staged:
    folder: str
    file: BinaryIO
    start: int
    nbytes: int
    checksum: int

    def pieces(self) -> Iterator[memoryview]:
        """Damage is raised in place of the last piece, so no part that holds it is ever finished."""
        buffer, digest = np.empty(min(self.nbytes, _READ_BYTES), np.uint8).data, xxh3_64()
        for done in range(0, self.nbytes, _READ_BYTES):
            piece = buffer[: self.nbytes - done]
            self._read(self.start + done, piece)
            digest.update(piece)
            if done + len(piece) == self.nbytes and digest.intdigest() != self.checksum:
                raise self._damaged("gave back other bytes than were written")
            yield piece

    def _read(self, start: int, into: memoryview) -> None:
        try:
            count = os.preadv(self.file.fileno(), [into], start)
        except OSError as error:
            raise self._damaged(f"cannot be read ({error.strerror})") from None
        if count < len(into):
            raise self._damaged("has lost the end of a file")
        # Leave the page cache to the job's data: drop each stretch once a read has reached its end.
        first, stop = (at - at % _READ_BYTES for at in (start, start + len(into)))
        if first < stop and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.file.fileno(), first, stop - first, os.POSIX_FADV_DONTNEED)

    def _damaged(self, cause: str) -> CorruptError:
        return CorruptError(
            f"the stage {self.folder} {cause}, so this save is not committed; check that disk"
        )
