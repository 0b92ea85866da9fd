"""A checkpoint's tensors as one safetensors file, or as the shards of a Hugging Face folder."""

from __future__ import annotations

import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import torch

from tensoryard.checkpoint._boxes import origin, slabs
from tensoryard.checkpoint._index import CHUNK_BYTES, Index
from tensoryard.checkpoint._layout import SEQUENCES, TENSORS, TensorType
from tensoryard.checkpoint._shards import stream_bytes
from tensoryard.checkpoint.load import FROM_ITEMS, Reads, WholeState, new_tensor
from tensoryard.errors import SchemaError
from tensoryard.format import DType, KeyPath, path_text, safetensors_header
from tensoryard.storage import Buffer, Repeatable, Storage

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SHARD = re.compile(r"model-[0-9]{5,}-of-[0-9]{5,}\.safetensors")


class Exported(NamedTuple):
    source: str  # The checkpoint that was read.
    files: list[str]
    tensors: int
    bytes: int
    left_out: list[str]  # Keys whose values are not tensors.
    per_rank: list[str]  # Keys under which the lowest rank's copy was taken.


class _Weight(NamedTuple):
    name: str
    tensor: int  # The stored one.
    type: TensorType  # As it is written.


class _Slab(NamedTuple):
    name: str  # Of the weight that it is part of.
    values: torch.Tensor
    may_overflow: bool


class Weights:
    """The tensors under an index's root, named by the rest of their paths joined by dots."""

    def __init__(self, index: Index, key: str | None, floats: DType | None) -> None:
        self._index, self._state, self._floats = index, WholeState(index), floats
        self._weights: list[_Weight] = []
        self._left_out: list[str] = []
        self._collect(index.root, (), key or "state")
        if not self._weights:
            raise SchemaError(f"{index.where} has no tensors{f' under {key!r}' if key else ''}")
        ((name, count),) = Counter(weight.name for weight in self._weights).most_common(1)
        if count > 1:
            raise SchemaError(f"two tensors are named {name!r}; export a key that holds only one of them")

    def _collect(self, number: int, path: KeyPath, root_name: str) -> None:
        variant = self._state.variant(number)
        kind, detail = variant.kind, variant.detail
        if kind in FROM_ITEMS or kind in SEQUENCES:
            for key, child in self._index.layout.children(number).items():
                if kind in FROM_ITEMS or key in range(detail):
                    self._collect(child, (*path, key), root_name)
        elif kind in TENSORS:
            stored = self._index.layout.tensors[detail]
            if self._floats and stored.dtype.in_torch.is_floating_point:
                stored = stored._replace(dtype=self._floats)
            self._weights.append(_Weight(".".join(map(str, path)) or root_name, detail, stored))
        else:
            self._left_out.append(path_text(path))

    def write_file(self, storage: Storage, name: str) -> Exported:
        """Tied tensors are written under each of their names."""
        return self._result([name], self._weights, self._write(storage, name, self._weights))

    def write_folder(self, storage: Storage, most_bytes: int) -> Exported:
        """Tied tensors are written under their first name. One over `most_bytes` gets its own shard."""
        first_names: dict[int, _Weight] = {}
        for weight in self._weights:
            first_names.setdefault(weight.tensor, weight)
        weights = list(first_names.values())
        shards = _named_shards(weights, most_bytes)
        # Without its index a folder does not load, so a failure cannot leave a mixture of two models.
        if len(shards) > 1:
            storage.delete(_INDEX)
        size = sum(self._write(storage, name, of_shard) for name, of_shard in shards.items())
        files = list(shards)
        if len(shards) > 1:
            listing = {
                "metadata": {"total_size": sum(weight.type.nbytes for weight in weights)},
                "weight_map": {weight.name: name for name, of_shard in shards.items() for weight in of_shard},
            }
            text = json.dumps(listing, indent=2).encode() + b"\n"
            storage.write(_INDEX, [text], len(text))
            files.append(_INDEX)
        for name in set(storage.names()) - set(files):  # An earlier export's, which a reader might prefer.
            if name in (_SINGLE, _INDEX) or _SHARD.fullmatch(name):
                storage.delete(name)
        return self._result(files, weights, size)

    def _result(self, files: list[str], weights: list[_Weight], size: int) -> Exported:
        return Exported(self._index.where, files, len(weights), size, self._left_out, self._state.per_rank)

    def _write(self, storage: Storage, name: str, weights: list[_Weight]) -> int:
        weights = sorted(weights, key=lambda weight: -weight.type.dtype.itemsize)  # Which keeps all aligned.
        described = [(weight.name, *weight.type) for weight in weights]
        header = safetensors_header(described, metadata={"format": "pt"})  # transformers asks for this.
        size = len(header) + sum(weight.type.nbytes for weight in weights)
        storage.write(name, Repeatable(lambda: chain([header], self._stream(weights))), size)
        return size

    def _stream(self, weights: list[_Weight]) -> Iterator[Buffer]:
        reads, batch, size = Reads(self._index), list[_Slab](), 0
        for name, tensor, (dtype, shape) in weights:
            may_overflow = (
                dtype.in_torch == torch.float16 and dtype is not self._index.layout.tensors[tensor].dtype
            )
            for offsets, sizes in slabs(origin(shape), shape, CHUNK_BYTES // dtype.itemsize):
                values = new_tensor(TensorType(dtype, sizes))  # The heap would keep large ones once freed.
                batch.append(_Slab(name, values, may_overflow and values.numel() > 0))
                reads.add_box(tensor, offsets, values)
                if (size := size + values.nbytes) >= 2 * CHUNK_BYTES:
                    yield from _filled(reads, batch)
                    reads, batch, size = Reads(self._index), [], 0
        yield from _filled(reads, batch)


def _filled(reads: Reads, batch: list[_Slab]) -> Iterator[Buffer]:
    reads.run()
    for name, values, may_overflow in batch:
        if may_overflow and any(extreme.isinf() for extreme in values.aminmax()):
            warnings.warn(
                f"{name!r} has infinite values as float16, which ends at 65,504; bfloat16 goes further",
                stacklevel=1,
            )
        yield from stream_bytes(values)


def _named_shards(weights: list[_Weight], most_bytes: int) -> dict[str, list[_Weight]]:
    shards: list[list[_Weight]] = []
    room = -1
    for weight in weights:
        if weight.type.nbytes > room:
            shards.append([])
            room = most_bytes
        shards[-1].append(weight)
        room -= weight.type.nbytes
    if len(shards) == 1:
        return {_SINGLE: weights}
    return {f"model-{n:05d}-of-{len(shards):05d}.safetensors": shard for n, shard in enumerate(shards, 1)}
