"""A checkpoint's tensors as one ordinary safetensors file."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from tensoryard.checkpoint._boxes import origin, slabs
from tensoryard.checkpoint._index import CHUNK_BYTES, Index
from tensoryard.checkpoint._layout import MAPPINGS, SEQUENCES, TENSORS
from tensoryard.checkpoint._shards import stream_bytes
from tensoryard.checkpoint.load import Reads, WholeState
from tensoryard.errors import SchemaError
from tensoryard.format import KeyPath, path_text, safetensors_header
from tensoryard.storage import Buffer, Storage


class Exported(NamedTuple):
    tensors: int
    bytes: int
    left_out: list[str]  # Keys whose values are not tensors.
    per_rank: list[str]  # Keys under which the lowest rank's copy was taken.


def _leaves(state: WholeState, number: int, path: KeyPath) -> Iterator[tuple[KeyPath, int | None]]:
    """Paths, each with the number of its tensor if it has one."""
    _, kind, detail = state.variant(number)
    if kind in MAPPINGS or kind in SEQUENCES:
        for key, child in state.layout.children(number).items():
            if kind in MAPPINGS or key in range(detail):
                yield from _leaves(state, child, (*path, key))
    else:
        yield path, detail if kind in TENSORS else None


def _stream(index: Index, numbers: list[int]) -> Iterator[Buffer]:
    reads, batch, size = Reads(index), [], 0
    for number in numbers:
        dtype, shape = index.layout.tensors[number]
        for offsets, sizes in slabs(origin(shape), shape, CHUNK_BYTES // dtype.itemsize):
            batch.append(torch.empty(sizes, dtype=dtype.in_torch))
            reads.add_box(number, offsets, batch[-1])
            if (size := size + batch[-1].nbytes) >= 2 * CHUNK_BYTES:
                yield from _filled(reads, batch)
                reads, batch, size = Reads(index), [], 0
    yield from _filled(reads, batch)


def _filled(reads: Reads, batch: list[torch.Tensor]) -> Iterator[Buffer]:
    reads.run()
    for tensor in batch:
        yield from stream_bytes(tensor)


def export(index: Index, key: str, storage: Storage, name: str) -> Exported:
    """Write the tensors under `key`, named by the rest of their paths joined by dots, in bounded memory."""
    state = WholeState(index)
    leaves = list(_leaves(state, index.layout.find(key, index.where), ()))
    named = [(".".join(map(str, path)) or key or "state", n) for path, n in leaves if n is not None]
    if not named:
        raise SchemaError(f"{index.storage.where()} has no tensors{f' under {key!r}' if key else ''}")
    named.sort(
        key=lambda pair: -index.layout.tensors[pair[1]].dtype.itemsize
    )  # Which keeps all of them aligned.
    described = [(text, *index.layout.tensors[number]) for text, number in named]
    header = safetensors_header(described, metadata={"format": "pt"})  # transformers asks for this.
    size = len(header) + sum(index.layout.tensors[number].nbytes for _, number in named)

    def content() -> Iterator[Buffer]:
        yield header
        yield from _stream(index, [number for _, number in named])

    storage.write(name, content(), size)
    return Exported(len(named), size, [path_text(path) for path, n in leaves if n is None], state.per_rank)
