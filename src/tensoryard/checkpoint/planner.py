"""Which rank writes what. Pure: no I/O and no process group. The types mirror torch's own."""

from __future__ import annotations

import enum
import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from tensoryard.checkpoint._boxes import cover_fault, slabs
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

_SMALLEST_CUT_BYTES = 64 << 10
_CUTS_PER_RANK = 16  # Leaves ranks within about a sixteenth of each other.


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
    by_holders = _group_by_holders(items_by_rank)
    plans: list[list[WriteItem]] = [[] for _ in items_by_rank]
    loads = [0] * len(plans)
    # Those with the least choice go first, and the rest even them out.
    for holders in sorted(by_holders, key=len):
        items, limit = by_holders[holders], max_chunk_bytes or math.inf
        weights = [_weight(item) for item in items]
        if len(holders) > 1:
            limit = min(limit, max(sum(weights) // (len(holders) * _CUTS_PER_RANK), _SMALLEST_CUT_BYTES))
        if max(weights) > limit:
            items = [piece for item in items for piece in _cut(item, int(limit))]
            weights = [_weight(item) for item in items]
        if len(holders) == 1:
            plans[holders[0]] += items
            loads[holders[0]] += sum(weights)
            continue
        lightest = sorted((loads[rank], rank) for rank in holders)
        writers = [0] * len(items)
        for place in sorted(range(len(items)), key=weights.__getitem__, reverse=True):
            writers[place] = rank = lightest[0][1]
            loads[rank] += weights[place]
            heapq.heapreplace(lightest, (loads[rank], rank))
        for item, rank in zip(items, writers):  # In the state's order, which is how they are read.
            plans[rank].append(item)
    return plans


def _weight(item: WriteItem) -> int:
    return item.tensor_storage_size() or (item.bytes_io_data.nbytes if item.bytes_io_data else 1)


def _cut(item: WriteItem, limit: int) -> list[WriteItem]:
    data = item.tensor_data
    if data is None or _weight(item) <= limit:
        return [item]
    pieces = []
    for box in slabs(data.chunk.offsets, data.chunk.sizes, limit // data.properties.dtype.itemsize):
        chunk = ChunkStorageMetadata(*map(torch.Size, box))
        piece = TensorWriteData(chunk, data.properties, data.size)
        pieces.append(
            WriteItem(MetadataIndex(item.index.fqn, chunk.offsets), WriteItemType.SHARD, None, piece)
        )
    return pieces


def _group_by_holders(items_by_rank: Sequence[Iterable[WriteItem]]) -> dict[tuple[int, ...], list[WriteItem]]:
    """The distinct items, checked, by the ranks that hold them."""
    values: dict[str, tuple[int, WriteItem, object, dict[object, list]]] = {}
    for rank, items in enumerate(items_by_rank):
        for item in items:
            fqn, data = item.index.fqn, item.tensor_data
            if (known := values.get(fqn)) is None:
                known = values[fqn] = rank, item, _form(item), {}
            first_rank, first, form, chunks = known
            if data is not first.tensor_data and _form(item) != form:
                raise MismatchError(
                    f"{fqn!r} is {form} on rank {first_rank} and {_form(item)} on rank {rank}"
                )
            if data is None or 0 not in data.chunk.sizes:
                box = data and (data.chunk.offsets, data.chunk.sizes)
                if (copies := chunks.get(box)) is None:
                    chunks[box] = [item, rank]
                elif copies[-1] != rank:
                    copies.append(rank)
    by_holders = defaultdict(list)
    for fqn, (_, first, _, chunks) in values.items():
        if first.tensor_data and (fault := cover_fault(first.tensor_data.size, list(chunks))):  # type: ignore[arg-type]
            raise MismatchError(
                f"cannot save {fqn!r} of shape {tuple(first.tensor_data.size)}: {fault}; "
                "every rank that holds a shard of it must be in the group and save it under this key"
            )
        for copies in chunks.values():
            by_holders[tuple(copies[1:])].append(copies[0])
    return by_holders


def _form(item: WriteItem) -> object:
    data = item.tensor_data
    return "bytes" if data is None else (data.properties.dtype, data.size)
