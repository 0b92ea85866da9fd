"""What one rank holds of a tensor, and where that lies in the whole."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_64

from tensoryard._native import memory
from tensoryard.checkpoint._boxes import Shape, origin, slabs
from tensoryard.errors import SchemaError
from tensoryard.format import DType, dtype_of
from tensoryard.runtime import as_tensor, zeroed_pages
from tensoryard.transfer import host_bytes, is_plain_memory

_SLAB_BYTES = 4 << 20  # Small enough to stay in the cache between its checksum and its write.
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_ARRAY_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQefdFD"))

_Run = tuple[int, int]  # Start and length.


class _Cut(NamedTuple):
    """One mesh dimension's sharding."""

    shards: int
    place: int
    groups: int  # Of a strided one, each of which is cut by itself.


class Region(NamedTuple):
    """A box of the whole tensor that a shard holds."""

    offsets: Shape
    sizes: Shape
    local_offsets: Shape  # Where it lies in the local tensor.


@dataclass(slots=True)
class Shard:
    local: torch.Tensor
    dtype: DType
    shape: Shape  # Of the whole tensor.
    regions: tuple[Region, ...]  # One, unless the shard is empty or strided.
    mesh: Any = None  # A DTensor's.
    has_replicas: bool = False  # Whether other ranks of the mesh should hold the same values.

    def identity(self) -> tuple[Any, ...]:
        """Equal for tied tensors."""
        local = self.local
        lazily = local.is_conj(), local.is_neg()
        return local.data_ptr(), local.device, local.stride(), lazily, self.dtype, self.shape, self.regions

    def is_expanded(self) -> bool:
        steps = self.local.stride()
        return 0 in steps and any(step == 0 and size > 1 for step, size in zip(steps, self.local.shape))

    def view(self, offsets: Shape, sizes: Shape) -> torch.Tensor:
        """The local values of a box that lies inside one region."""
        if sizes == self.local.shape:
            return self.local
        for starts, lengths, local_starts in self.regions:
            if all(start <= at < start + length for at, start, length in zip(offsets, starts, lengths)):
                firsts = [at - start + local for at, start, local in zip(offsets, starts, local_starts)]
                return self.local.detach()[tuple(slice(at, at + size) for at, size in zip(firsts, sizes))]
        raise AssertionError(f"no region holds {offsets}")

    def checksum(self) -> int:
        digest = xxh3_64()
        for piece in stream_bytes(self.local):
            digest.update(piece)
        return digest.intdigest()


def is_array(value: Any) -> bool:
    """Whether a value is a NumPy array that a tensor can hold."""
    return type(value) in (np.ndarray, np.memmap) and value.dtype in _ARRAY_DTYPES


def can_share(array: np.ndarray) -> bool:
    """Whether torch can make a tensor over the array's memory."""
    return array.flags.writeable and all(step >= 0 and step % array.itemsize == 0 for step in array.strides)


def array_as_tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.view(array.dtype.name))  # Torch knows one of NumPy's two uint64s.


def is_dtensor(value: Any) -> bool:
    # Importing it takes a second, and whoever has a DTensor has done so.
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_of(tensor: Any) -> torch.Tensor:
    """The tensor that has this rank's values, inside a DTensor and any subclass that only wraps it."""
    local = tensor._local_tensor if is_dtensor(tensor) else tensor
    if type(local) in PLAIN_TENSORS:
        return local
    if type(local).__name__ == "AsyncCollectiveTensor":
        local = local.wait()
    if hasattr(local, "__tensor_flatten__"):
        # torchao's float8 training computes that scale anew from the weight after each step.
        names = [name for name in local.__tensor_flatten__()[0] if name != "_precomputed_scale"]
        inner = getattr(local, names[0]) if len(names) == 1 else None
        if inner is not None and (inner.shape, inner.dtype) == (local.shape, local.dtype):
            return local_of(inner)
    return local


def shard_of(tensor: Any) -> Shard:
    """SchemaError, without the key, for a tensor that cannot be stored or filled."""
    local = tensor
    if type(tensor) not in PLAIN_TENSORS and type(local := local_of(tensor)) not in PLAIN_TENSORS:
        remedy = "run the module once first" if torch.nn.parameter.is_lazy(local) else "use a plain tensor"
        raise SchemaError(f"it is a {type(local).__name__}; {remedy}")
    if local.is_meta:
        raise SchemaError("it is on the meta device; only loading into its module gives it values")
    if local.layout != torch.strided or local.is_nested:
        raise SchemaError("it is sparse or nested; use a dense tensor")
    if local is tensor:
        shard = Shard(local, *_described(tensor.dtype, tensor.shape))
    else:
        shard = shard_of_local(tensor, local)
    if local.data_ptr() == local.storage_offset() * shard.dtype.itemsize and local.numel():
        raise SchemaError("its memory has been freed, as FSDP does with gathered weights; use the module")
    return shard


def shard_of_local(tensor: Any, local: torch.Tensor) -> Shard:
    """Where `local`, which is `local_of(tensor)`, lies in the whole."""
    dtype, shape, whole = _described(tensor.dtype, tensor.shape)
    if not is_dtensor(tensor):
        return Shard(local, dtype, shape, whole)
    mesh, placements = tensor.device_mesh, tuple(tensor.placements)
    if (coordinate := mesh.get_coordinate()) is None:
        return Shard(local, dtype, shape, (), mesh)
    regions, local_shape, has_replicas = _regions(shape, placements, tuple(mesh.shape), tuple(coordinate))
    if local.shape != local_shape and (regions or local.numel()):
        remedy = "shard it as torch.chunk does, and pass `shape` and `stride` to from_local"
        if any(hasattr(placement, "split_factor") for placement in placements):
            remedy = (
                "make its size a multiple of the number of shards, since strided ones are uneven otherwise"
            )
        raise SchemaError(
            f"its local shape is {tuple(local.shape)}, but {placements} of {shape} gives this rank "
            f"{local_shape}; {remedy}"
        )
    return Shard(local, dtype, shape, regions, mesh, has_replicas)


@lru_cache(4096)
def _described(dtype: torch.dtype, size: torch.Size) -> tuple[DType, Shape, tuple[Region, ...]]:
    return dtype_of(dtype), tuple(size), _whole(tuple(size))


def _whole(shape: Shape) -> tuple[Region, ...]:
    return () if 0 in shape else (Region(origin(shape), shape, origin(shape)),)


@lru_cache(4096)
def _regions(
    shape: Shape, placements: tuple[Any, ...], mesh_shape: Shape, coordinate: Shape
) -> tuple[tuple[Region, ...], Shape, bool]:
    """A rank's regions and local shape, and whether other ranks have the same."""
    cuts: list[list[_Cut]] = [[] for _ in shape]
    has_replicas = False
    for placement, count, place in zip(placements, mesh_shape, coordinate):
        kind = type(placement).__name__
        if kind in ("Shard", "_StridedShard"):
            cuts[placement.dim].append(_Cut(count, place, int(getattr(placement, "split_factor", 1))))
        elif kind == "Replicate":
            has_replicas |= count > 1
        else:
            raise SchemaError(f"its placement is {placement!r}; redistribute it to Shard or Replicate")
    runs = [_held(length, of_dim, placements) for length, of_dim in zip(shape, cuts)]
    located, local_shape = [], []
    for of_dim in runs:
        filled, with_local_starts = 0, []
        for start, length in of_dim:
            with_local_starts.append((start, length, filled))
            filled += length
        located.append(with_local_starts)
        local_shape.append(filled)
    regions = tuple(Region(*zip(*sides)) for sides in product(*located)) if shape else _whole(shape)
    return regions, tuple(local_shape), has_replicas


def _held(length: int, cuts: list[_Cut], placements: tuple[Any, ...]) -> list[_Run]:
    """A rank's runs of one dimension. Each cut subdivides what the one before has left."""
    nested = _in_order_of_sharding(cuts)
    if nested is None and sum(cut.groups > 1 for cut in cuts) > 1:
        raise SchemaError(
            f"its placements are {placements}, whose rows torch's own distribute_tensor and full_tensor put "
            "in different orders; let each split_factor be the number of shards that were cut before it"
        )
    runs = [(0, length)] if length else []
    for count, place, groups in nested or cuts:
        pieces = [_chunk(_chunk(runs, groups, group), count, place) for group in range(groups)]
        runs = _joined([run for piece in pieces for run in piece])
    return runs


def _in_order_of_sharding(cuts: list[_Cut]) -> list[_Cut] | None:
    """Plain cuts, if the strides only say that later mesh dimensions were sharded first, as FSDP's do."""
    ordered: list[_Cut] = []
    for cut in reversed(cuts):
        before = [math.prod(earlier.shards for earlier in ordered[:n]) for n in range(len(ordered) + 1)]
        if cut.groups not in before:
            return None
        ordered.insert(before.index(cut.groups), cut._replace(groups=1))
    return ordered


def _chunk(runs: list[_Run], count: int, place: int) -> list[_Run]:
    """The piece that torch.chunk would give of the runs laid end to end."""
    size = -(-sum(length for _, length in runs) // count)
    first, piece = place * size, []
    for start, length in runs:
        low, high = max(first, 0), min(first + size, length)
        if low < high:
            piece.append((start + low, high - low))
        first -= length
    return piece


def _joined(runs: list[_Run]) -> list[_Run]:
    joined = runs[:1]
    for start, length in runs[1:]:
        if sum(joined[-1]) == start:
            joined[-1] = joined[-1][0], joined[-1][1] + length
        else:
            joined.append((start, length))
    return joined


def stream_bytes(tensor: torch.Tensor) -> Iterator[memoryview]:
    """A tensor's bytes in row-major order and bounded memory. Use each piece before asking for the next."""
    if is_plain_memory(tensor):
        address, size = tensor.data_ptr(), tensor.nbytes
        for start in range(0, size, _SLAB_BYTES):
            yield memory.view(address + start, min(_SLAB_BYTES, size - start))
    elif tensor.is_cuda:
        yield from host_bytes(tensor)
    elif tensor.numel():
        # One mapping for all slabs, since the heap would keep several for each thread.
        whole, buffer = shard_of(tensor), zeroed_pages(min(tensor.nbytes, _SLAB_BYTES))
        for box in slabs(origin(whole.shape), whole.shape, _SLAB_BYTES // tensor.element_size()):
            values = whole.view(*box).detach()
            piece = buffer[: values.nbytes]
            as_tensor(piece, values.shape, values.dtype).copy_(values.resolve_conj().resolve_neg())
            yield piece.data


def finish_device_work(shards: list[Shard]) -> None:
    """Our threads copy on streams of their own, which do not wait for the caller's."""
    for device in {shard.local.device for shard in shards if shard.local.is_cuda}:
        torch.cuda.synchronize(device)
