"""Which rank writes what. Pure: no I/O and no process group. The types mirror torch's own."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import torch

from tensoryard.checkpoint._assignment import Assigner, Sharding, cover_error
from tensoryard.checkpoint._boxes import Box, origin
from tensoryard.errors import MismatchError

__all__ = [
    "BytesIOWriteData",
    "ChunkStorageMetadata",
    "MetadataIndex",
    "TensorProperties",
    "TensorWriteData",
    "WriteItem",
    "WriteItemType",
    "plan_writes",
]


@dataclass(frozen=True, slots=True, init=False)
class MetadataIndex:
    """Names a value, or its chunk at `offset`. `index` is a hint that equality ignores."""

    fqn: str
    offset: torch.Size | None = None
    index: int | None = field(default=None, compare=False)

    def __init__(self, fqn: str, offset: Sequence[int] | None = None, index: int | None = None) -> None:
        if offset is not None and type(offset) is not torch.Size:
            offset = torch.Size(offset)
        object.__setattr__(self, "fqn", fqn)
        object.__setattr__(self, "offset", offset)
        object.__setattr__(self, "index", index)


@dataclass(slots=True)
class ChunkStorageMetadata:
    """A box within the whole tensor."""

    offsets: torch.Size
    sizes: torch.Size


@dataclass(slots=True)
class TensorProperties:
    dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    layout: torch.layout = torch.strided
    requires_grad: bool = False
    memory_format: torch.memory_format = torch.contiguous_format
    pin_memory: bool = False

    @staticmethod
    def create_from_tensor(tensor: torch.Tensor) -> TensorProperties:
        """The memory format is always contiguous, as the stored bytes are."""
        return TensorProperties(
            tensor.dtype, tensor.layout, tensor.requires_grad, pin_memory=tensor.is_pinned()
        )


@dataclass(frozen=True, slots=True)
class TensorWriteData:
    chunk: ChunkStorageMetadata
    properties: TensorProperties
    size: torch.Size  # Of the whole tensor.


@dataclass(frozen=True, slots=True)
class BytesIOWriteData:
    nbytes: int


class WriteItemType(enum.Enum):
    TENSOR = enum.auto()
    SHARD = enum.auto()
    BYTE_IO = enum.auto()


@dataclass(frozen=True, slots=True)
class WriteItem:
    """Something that a rank could write."""

    index: MetadataIndex
    type: WriteItemType
    bytes_io_data: BytesIOWriteData | None = None
    tensor_data: TensorWriteData | None = None

    def tensor_storage_size(self) -> int | None:
        """The bytes that this item writes, which for a shard is its own chunk; None for a non-tensor."""
        data = self.tensor_data
        return None if data is None else math.prod(data.chunk.sizes) * data.properties.dtype.itemsize


def plan_writes(
    items_by_rank: Sequence[Iterable[WriteItem]], max_chunk_bytes: int | None = None
) -> list[list[WriteItem]]:
    """Give every distinct item to one of the ranks that hold it, so that all write about equal bytes.

    Items with equal indexes are copies. Chunks over `max_chunk_bytes` are cut, and so are copies too large to
    spread evenly; empty chunks are dropped. MismatchError if a tensor's chunks do not cover it exactly.
    """
    if max_chunk_bytes is not None and max_chunk_bytes <= 0:
        raise ValueError(f"max_chunk_bytes must be positive, or None for no limit, not {max_chunk_bytes}")
    values = _values(items_by_rank)
    assigner = Assigner(len(items_by_rank))
    chunks = assigner.assign([value.sharding(assigner) for value in values], max_chunk_bytes, bundle_bytes=0)
    plans: list[list[WriteItem]] = [[] for _ in items_by_rank]
    numbers = iter(chunks.boxes.tolist())
    for place, rank in zip(chunks.tensors.tolist(), chunks.writers.tolist()):
        plans[rank].append(values[place].next_item(numbers))
    return plans


@dataclass
class _Value:
    """The items that all ranks have under one name."""

    first_rank: int
    first: WriteItem
    items: dict[Box, WriteItem] = field(default_factory=dict)
    held: dict[tuple[int, Box], None] = field(default_factory=dict)  # An ordered set of ranks with boxes.

    def add(self, rank: int, item: WriteItem) -> None:
        fqn, data = item.index.fqn, item.tensor_data
        if _form(item) != _form(self.first):
            raise MismatchError(
                f"{fqn!r} is {_form(self.first)} on rank {self.first_rank} and {_form(item)} on rank {rank}"
            )
        offsets, sizes = box = (tuple(data.chunk.offsets), tuple(data.chunk.sizes)) if data else ((), ())
        if 0 in sizes:
            return
        if data and not len(offsets) == len(sizes) == len(data.size):
            raise cover_error(fqn, data.size, "a chunk has another number of dimensions")
        self.items.setdefault(box, item)
        self.held[rank, box] = None

    def sharding(self, assigner: Assigner) -> Sharding:
        ranks, data = [rank for rank, _ in self.held], self.first.tensor_data
        if data is None:  # As one element, which cannot be cut.
            nbytes = self.first.bytes_io_data.nbytes if self.first.bytes_io_data else 1
            return assigner.whole((), max(nbytes, 1), ranks)
        shape, itemsize = tuple(data.size), data.properties.dtype.itemsize
        if list(self.items) == [(origin(shape), shape)]:
            return assigner.whole(shape, itemsize, ranks)
        boxes = np.array([box for _, box in self.held], np.int64).reshape(len(ranks), 2, len(shape))
        return assigner.sharded(self.first.index.fqn, shape, itemsize, np.array(ranks, np.int64), boxes)

    def next_item(self, numbers: Iterator[int]) -> WriteItem:
        """The item for the box whose offsets and sizes come next. It is the caller's own if uncut."""
        data = self.first.tensor_data
        if data is None:
            return self.first
        offsets, sizes = tuple(islice(numbers, len(data.size))), tuple(islice(numbers, len(data.size)))
        if item := self.items.get((offsets, sizes)):
            return item
        chunk = ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
        piece = TensorWriteData(chunk, data.properties, data.size)
        return WriteItem(MetadataIndex(self.first.index.fqn, chunk.offsets), WriteItemType.SHARD, None, piece)


def _values(items_by_rank: Sequence[Iterable[WriteItem]]) -> list[_Value]:
    values: dict[str, _Value] = {}
    for rank, items in enumerate(items_by_rank):
        for item in items:
            if item.index.fqn not in values:
                values[item.index.fqn] = _Value(rank, item)
            values[item.index.fqn].add(rank, item)
    return list(values.values())


def _form(item: WriteItem) -> object:
    data = item.tensor_data
    return "bytes" if data is None else (data.properties.dtype, data.size)
