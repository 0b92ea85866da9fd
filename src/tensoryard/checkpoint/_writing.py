"""The storage side of one save: make room, write parts, commit, and remove what the commit replaced."""

from __future__ import annotations

import errno
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from tensoryard.checkpoint._index import KIND, Chunk, Layout, unique_name
from tensoryard.errors import Error
from tensoryard.format import (
    CHECKSUMS,
    PART_BYTES,
    Change,
    Manifest,
    NewTensor,
    PartEntry,
    clean,
    commit,
    new_writer_id,
    part_name,
    read_manifest,
    write_part,
)
from tensoryard.runtime import for_each
from tensoryard.storage import Storage
from tensoryard.store import polls

LATE_FILE_SECONDS = 10.0  # How long a network disk may take to show another machine's file.
_THREADS = 3  # Enough to keep a disk busy; on S3 each holds up to a part.
_BLOCKS_PER_PART = 64  # Blocks of a full part are large enough for xxhash to release the GIL.
_SMALLEST_BLOCK_BYTES = 8 << 10
# Together these keep the header of a part of tiny tensors under safetensors' limit.
_LEAST_CHUNK_WEIGHT, _LONGEST_NAME = 2048, 200


class Written(NamedTuple):
    """What one rank reports."""

    parts: list[PartEntry]
    places: np.ndarray  # For each chunk, the number of its part among these and its start there.


def chunk_name(name: str, offsets: Sequence[int], is_whole: bool) -> str:
    """What a chunk is called in its part. Only people and other tools read that."""
    name = name[-_LONGEST_NAME:]
    if not name.isascii():
        name = name.encode(errors="replace").decode()
    return name if is_whole else f"{name}@{','.join(map(str, offsets))}"


def _newest(storage: Storage) -> Manifest:
    return _replaceable(storage, read_manifest(storage))


def _replaceable(storage: Storage, head: Manifest) -> Manifest:
    return head if head.kind is None else head.expect(KIND, storage)


class Draft:
    """A checkpoint that is being written. The other ranks join the first one's under its `writer`."""

    def __init__(self, storage: Storage, writer: str | None = None) -> None:
        self.storage, self.writer = storage, writer or new_writer_id()
        self._beacon = part_name(self.writer, 0)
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
            raise

    def make_room(self) -> None:
        _newest(self.storage)
        clean(self.storage)  # Or a job that dies in every save would fill the disk.

    def light_beacon(self) -> None:
        """Write the file that the other ranks look for in `check_shared`."""
        self._own.append(self._beacon)
        self.storage.write(self._beacon, [], 0)

    def check_shared(self, timeout: float) -> None:
        if not self._appears(self._beacon, timeout):
            raise FileNotFoundError(
                errno.ENOENT,
                "This rank cannot see the file that the first rank has just written; "
                "save to a folder that is shared between all ranks, or to S3",
                self.storage.where(self._beacon),
            )

    def _appears(self, name: str, timeout: float) -> bool:
        for _ in polls(min(timeout, LATE_FILE_SECONDS)):
            with suppress(FileNotFoundError):
                self.storage.size(name)
                return True
        return False

    def write(self, rank: int, tensors: Sequence[NewTensor]) -> Written:
        """Pack chunks into parts, in order."""
        sizes = [math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors]
        groups: list[list[int]] = []
        room = 0
        for number, size in enumerate(sizes):
            if (weight := max(size, _LEAST_CHUNK_WEIGHT)) > room:
                groups.append([])
                room = PART_BYTES
            groups[-1].append(number)
            room -= weight
        places = np.empty((len(tensors), 2), np.int64)
        parts: list[PartEntry] = [{}] * len(groups)

        def write_group(part: int) -> None:
            # In the order that write_part gives them.
            numbers = sorted(groups[part], key=lambda number: -tensors[number].dtype.itemsize)
            stops = np.cumsum([sizes[number] for number in numbers])
            places[numbers, 0], places[numbers, 1] = part, [0, *stops[:-1]]
            named: dict[str, Any] = {CHECKSUMS: None, "__metadata__": None}
            for tensor in map(tensors.__getitem__, numbers):
                if tensor.name in named:
                    tensor = tensor._replace(name=unique_name(tensor.name, named))
                named[tensor.name] = tensor
            block_size = max(1 << (int(stops[-1]) // _BLOCKS_PER_PART).bit_length(), _SMALLEST_BLOCK_BYTES)
            self._own.append(name := part_name(self.writer, rank, part))
            parts[part] = write_part(self.storage, name, list(named.values())[2:], min(block_size, 1 << 20))

        for_each(write_group, range(len(groups)), _THREADS)
        return Written(parts, places)

    def commit(
        self, layout: Layout, chunks: Sequence[Sequence[Chunk]], reports: Sequence[Written], **content: Any
    ) -> None:
        """Make the checkpoint the folder's own. `chunks` and `reports` are by rank."""
        parts: list[PartEntry] = []
        places = [np.empty((0, 2), np.int64)]
        for own_parts, own_places in reports:
            places.append(own_places + np.array([len(parts), 0]))
            parts += own_parts
        all_chunks = [chunk for of_rank in chunks for chunk in of_rank]
        self._own.append(name := part_name(self.writer, 1))
        with self.deleted_on_failure():
            parts.append(layout.write(self.storage, name, all_chunks, np.concatenate(places)))
            self.storage.delete(self._beacon)
            head = _newest(self.storage)
            self._check_present(parts)

        def replace(newest: Manifest) -> Change:
            _replaceable(self.storage, newest)
            return Change(KIND, {"world_size": layout.world_size, "index": len(parts) - 1, **content}, parts)

        commit(self.storage, head, replace)
        with after_commit(self.storage):
            clean(self.storage)

    def _check_present(self, parts: Sequence[PartEntry]) -> None:
        listed = set(self.storage.names())
        for name in (part["name"] for part in parts):
            if name not in listed and not self._appears(name, LATE_FILE_SECONDS):
                raise FileNotFoundError(
                    errno.ENOENT,
                    "A file of this save is gone; use a folder that all ranks share, and no other job",
                    self.storage.where(name),
                )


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
