"""The one way from chunks to parts, for every kind of save."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch

from tensoryard.checkpoint._boxes import Shape
from tensoryard.checkpoint._collector import collector_paused
from tensoryard.checkpoint._layout import TensorType
from tensoryard.checkpoint._shards import Shard, stream_bytes
from tensoryard.checkpoint.save._draft import Draft, Written
from tensoryard.format import CHECKSUMS, PART_BYTES, DType, NewTensor, PartEntry, write_part
from tensoryard.runtime import for_each
from tensoryard.storage import Repeatable, suits_direct_writes

DISK_WRITERS = 8  # Each waits for its own writes, so it takes several to keep a disk busy.
_BUFFERED_WRITERS = 3  # On S3 each has several uploads under way.
_BLOCKS_PER_PART = 64  # Blocks of a full part are large enough for xxhash to release the GIL.
_SMALLEST_BLOCK_BYTES, _LARGEST_BLOCK_BYTES = 8 << 10, 1 << 20
# Together these keep the header of a part of tiny tensors under safetensors' limit.
_LEAST_CHUNK_BYTES, _LONGEST_NAME = 2048, 200


class StoredValues(Protocol):
    """A chunk's values, where they are no longer in a tensor."""

    @property
    def nbytes(self) -> int: ...

    def pieces(self) -> Iterator[memoryview]: ...


@dataclass(slots=True, eq=False)
class ChunkData:
    name: str  # In its part. Only people and other tools read that.
    dtype: DType
    sizes: Shape
    values: torch.Tensor | StoredValues

    @staticmethod
    def of(
        name: str, whole: TensorType | Shard, offsets: Sequence[int], sizes: Shape, values: torch.Tensor
    ) -> ChunkData:
        name = name[-_LONGEST_NAME:]
        if not name.isascii():
            name = name.encode(errors="replace").decode()
        if sizes != whole.shape:
            name = f"{name}@{','.join(map(str, offsets))}"
        return ChunkData(name, whole.dtype, sizes, values)

    def pieces(self) -> Iterator[memoryview]:
        """The chunk's bytes, in bounded memory. Use each piece before asking for the next."""
        return stream_bytes(self.values) if isinstance(self.values, torch.Tensor) else self.values.pieces()


class ChunkWriter:
    """Writes one rank's chunks into parts of a draft.

    On this host's own disk they go past the page cache, unless `keep_cached`.
    """

    def __init__(self, draft: Draft, rank: int, keep_cached: bool = False) -> None:
        self._draft, self._rank, self._keep_cached = draft, rank, keep_cached
        self._written = Written.by_all([])

    def write(self, chunks: Sequence[ChunkData]) -> Written:
        """Returns where the chunks of all calls so far lie, in order. A failure deletes this rank's files."""
        draft, first = self._draft, len(self._written.parts)
        parts, places = _pack_into_parts(chunks), np.empty((len(chunks), 2), np.int64)

        def write(number: int) -> PartEntry:
            part, name = parts[number], draft.new_file(self._rank, first + number)
            places[part.chunks, 0], places[part.chunks, 1] = number, part.starts
            entry = write_part(storage, name, part.tensors, part.block_size)
            draft.check_marked()
            return entry

        with draft.deleted_on_failure():
            draft.mark()
            storage = draft.storage
            is_direct = storage.is_local and suits_direct_writes(storage.where()) and not self._keep_cached
            storage = storage.uncached() if is_direct else storage
            entries = for_each(write, range(len(parts)), DISK_WRITERS if is_direct else _BUFFERED_WRITERS)
        self._written = Written.by_all([self._written, Written(entries, places)])
        return self._written


class _NewPart(NamedTuple):
    chunks: list[int]  # By their numbers.
    tensors: list[NewTensor]
    starts: list[int]
    block_size: int


@collector_paused()
def _pack_into_parts(chunks: Sequence[ChunkData]) -> list[_NewPart]:
    groups: list[list[int]] = []
    room = 0
    for number, chunk in enumerate(chunks):
        weight = max(chunk.values.nbytes, _LEAST_CHUNK_BYTES)
        if weight > room:
            groups.append([])
            room = PART_BYTES
        groups[-1].append(number)
        room -= weight
    return [_new_part(chunks, group) for group in groups]


def _unique_name(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name = f"{name}#{len(taken)}"
    return name


def _new_part(chunks: Sequence[ChunkData], numbers: list[int]) -> _NewPart:
    numbers.sort(key=lambda number: -chunks[number].dtype.itemsize)  # As write_part will.
    tensors, starts, names = [], [0], {CHECKSUMS, "__metadata__"}
    for chunk in map(chunks.__getitem__, numbers):
        names.add(name := _unique_name(chunk.name, names))
        tensors.append(NewTensor(name, chunk.dtype, chunk.sizes, Repeatable(chunk.pieces)))
        starts.append(starts[-1] + chunk.values.nbytes)
    block_size = max(1 << (starts.pop() // _BLOCKS_PER_PART).bit_length(), _SMALLEST_BLOCK_BYTES)
    return _NewPart(numbers, tensors, starts, min(block_size, _LARGEST_BLOCK_BYTES))
