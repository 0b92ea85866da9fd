"""The storage side of one save: make room, name the parts, commit, and remove what the commit replaced."""

from __future__ import annotations

import errno
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensoryard.checkpoint._index import KIND, ChunkTable, write_index
from tensoryard.checkpoint._layout import Layout
from tensoryard.checkpoint.save._freeing import freed_later, wait_for_freeing
from tensoryard.errors import Error
from tensoryard.format import (
    Change,
    FencedError,
    Manifest,
    PartEntry,
    clean,
    commit,
    mark,
    marker_name,
    new_writer_id,
    part_name,
    read_manifest,
    unmark,
    writer_id,
)
from tensoryard.runtime import for_each, polls
from tensoryard.storage import Storage

LATE_FILE_SECONDS = 10.0  # How long a network disk may take to show another machine's file.
_THREADS = 3


class Written(NamedTuple):
    """What one rank reports."""

    parts: list[PartEntry]
    places: np.ndarray  # For each chunk, the number of its part among these and its start there.

    @staticmethod
    def by_all(reports: Iterable[Written]) -> Written:
        parts: list[PartEntry] = []
        places = [np.empty((0, 2), np.int64)]
        for report in reports:
            places.append(report.places + np.array([len(parts), 0]))
            parts += report.parts
        return Written(parts, np.concatenate(places))


def _replaceable(storage: Storage, head: Manifest) -> Manifest:
    return head if head.kind is None else head.expect(KIND, storage)


class Draft:
    """A checkpoint that is being written. The other ranks join the first one's under its `writer`.

    It sets its writer's marker before the first file, and `commit` removes it.
    """

    def __init__(self, storage: Storage, writer: str | None = None) -> None:
        self.storage, self.writer = storage, writer or new_writer_id()
        self._marker = marker_name(self.writer)
        self._is_marked = self._is_shared = writer is not None
        self._own: list[str] = []  # Files to delete if the save fails before its commit.

    @contextmanager
    def deleted_on_failure(self) -> Iterator[None]:
        """For steps before which no rank can commit. It gives a full disk its room back at once."""
        try:
            yield
        except BaseException:
            with suppress(OSError):
                for name in self._own:
                    self.storage.delete(name)
                if self._is_marked and not self._is_shared:  # Or other ranks may have files under it.
                    unmark(self.storage, self.writer)
            raise

    def mark(self) -> None:
        if not self._is_marked:
            mark(self.storage, self.writer)
            self._is_marked = True

    def new_file(self, *numbers: int) -> str:
        self.mark()
        self._own.append(part_name(self.writer, *numbers))
        return part_name(self.writer, *numbers)

    def make_room(self) -> None:
        wait_for_freeing()
        _replaceable(self.storage, read_manifest(self.storage))
        clean(self.storage)  # Or a job that dies in every save would fill the disk.

    def share(self) -> None:
        """Let other ranks join. They look for the marker in `check_shared`."""
        self._is_shared = True
        self.mark()

    def check_shared(self, timeout: float) -> None:
        self._await_file(
            self._marker,
            min(timeout, LATE_FILE_SECONDS),
            "This rank cannot see the file that the first rank has just written; "
            "save to a folder that is shared between all ranks, or to S3",
        )

    def _await_file(self, name: str, timeout: float, complaint: str) -> None:
        for _ in polls(timeout):
            with suppress(FileNotFoundError):
                self.storage.size(name)
                return
        raise FileNotFoundError(errno.ENOENT, complaint, self.storage.where(name))

    def check_marked(self) -> None:
        """A part that came after another job removed this save would look like a committed one."""
        try:
            self.storage.size(self._marker)
        except FileNotFoundError:
            raise FencedError(
                f"{self.storage.where()} was cleaned during this save; use a folder that no other job does"
            ) from None

    def commit(
        self, layout: Layout, chunks: ChunkTable, written: Written, hashes: bytes = b"", **content: Any
    ) -> None:
        """Make the checkpoint the folder's own. `written` is all ranks'; `content` is for the manifest."""
        with self.deleted_on_failure():
            index = write_index(self.storage, self.new_file(1), layout, chunks, written.places, hashes)
            parts = [*written.parts, index]
            head = _replaceable(self.storage, read_manifest(self.storage))
            for name in {part["name"] for part in parts}.difference(self.storage.names()):
                complaint = "A file of this save is gone; use a folder that all ranks share, and no other job"
                self._await_file(name, LATE_FILE_SECONDS, complaint)

        def replace(newest: Manifest) -> Change:
            _replaceable(self.storage, newest)
            return Change(KIND, {"world_size": layout.world_size, "index": len(parts) - 1, **content}, parts)

        commit(self.storage, head, replace)
        for_each(partial(unmark, self.storage), {writer_id(part["name"]) for part in parts}, _THREADS)
        with after_commit(self.storage), freed_later(self.storage, head.parts):
            clean(self.storage)


@contextmanager
def after_commit(storage: Storage) -> Iterator[None]:
    """The save has succeeded, whatever happens inside."""
    try:
        yield
    except (OSError, Error) as error:
        warnings.warn(
            f"saved, but old files remain in {storage.where()} until the next save: {error}",
            stacklevel=1,
        )
