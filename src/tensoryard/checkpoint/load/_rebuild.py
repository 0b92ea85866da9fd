"""Stored entries as new values."""

from __future__ import annotations

from typing import Any

import torch

from tensoryard.checkpoint._containers import CONTAINER_BY_KIND
from tensoryard.checkpoint._generators import GENERATOR_BY_KIND, state_in
from tensoryard.checkpoint._index import CHUNK_BYTES, Index
from tensoryard.checkpoint._layout import BYTES, GENERATORS, MAPPINGS, SEQUENCES, SUBCLASS, TENSORS, Variant
from tensoryard.checkpoint._shards import shard_of
from tensoryard.checkpoint.load._memory import new_tensor
from tensoryard.checkpoint.load._reads import Reads, read_tensor
from tensoryard.errors import Error, MismatchError
from tensoryard.format import decode, from_tree, path_text

_ENTRIES_READ_AHEAD = 256
# For each kind whose children have keys, what makes the value from a dict of them.
FROM_ITEMS = (
    MAPPINGS | {SUBCLASS: dict} | {kind: container.make for kind, container in CONTAINER_BY_KIND.items()}
)


class Rebuilder:
    """Makes the value of an entry that is no container. Its tensors hold nothing until `reads` has run."""

    def __init__(self, index: Index) -> None:
        self.index, self.layout, self.reads = index, index.layout, Reads(index)
        self._made: dict[int, torch.Tensor] = {}  # So that tied tensors stay tied.
        self._read_ahead: dict[int, torch.Tensor] = {}

    def leaf(self, number: int, variant: Variant) -> Any:
        kind, detail = variant.kind, variant.detail
        if kind == "value":
            return from_tree(detail)
        if kind in TENSORS:
            if detail not in self._made:
                self._made[detail] = self._room_for(detail, self.reads)
            return self._made[detail].numpy() if kind == "ndarray" else self._made[detail]
        if kind == "generator":
            return torch.Generator().set_state(read_tensor(self.index, detail))
        if kind == "device generator":  # This machine may lack the device.
            return read_tensor(self.index, detail)
        if kind in GENERATOR_BY_KIND:
            return GENERATOR_BY_KIND[kind].make(state_in(read_tensor(self.index, detail).numpy().data))
        where = f"{path_text(self.layout.path(number))!r} in {self.index.where}"
        if kind not in BYTES:
            raise Error(f"{where} is of the kind {kind!r}, which this release lacks; upgrade tensoryard")
        data = self._bytes(number, detail).numpy().data
        if kind == "encoded":
            return decode(data, where)
        return bytearray(data) if kind == "bytearray" else bytes(data)

    def _room_for(self, tensor: int, reads: Reads) -> torch.Tensor:
        room = new_tensor(self.layout.tensors[tensor])
        reads.add(tensor, shard_of(room))
        return room

    def _bytes(self, number: int, tensor: int) -> torch.Tensor:
        """Read at once, with the small values of the next entries: each would cost its own requests."""
        if tensor not in self._read_ahead:
            wanted, reads = {tensor}, Reads(self.index)
            for entry in self.layout.entries[number + 1 : number + _ENTRIES_READ_AHEAD]:
                first, *others = entry.variants
                is_bytes = first.kind in BYTES and not others
                if is_bytes and self.layout.tensors[first.detail].nbytes < CHUNK_BYTES // _ENTRIES_READ_AHEAD:
                    wanted.add(first.detail)
            self._read_ahead |= {n: self._room_for(n, reads) for n in wanted - self._read_ahead.keys()}
            reads.run()
        return self._read_ahead.pop(tensor)


class WholeState(Rebuilder):
    """Every rank's keys, with the lowest rank's buffers and generators. Nothing else may differ."""

    def __init__(self, index: Index) -> None:
        super().__init__(index)
        self.per_rank: list[str] = []

    def variant(self, number: int) -> Variant:
        first, *others = self.layout.variants(number)
        if others:
            name = path_text(self.layout.path(number))
            if not all(variant.kind in GENERATORS | {"buffer"} for variant in (first, *others)):
                raise MismatchError(
                    f"the ranks saved different values under {name!r} in {self.index.where}; pass rank= to "
                    "take one rank's, or key= to take a part that they share"
                )
            self.per_rank.append(name)
        return first

    def value(self, number: int) -> Any:
        variant, children = self.variant(number), self.layout.children(number)
        if variant.kind in FROM_ITEMS:
            return FROM_ITEMS[variant.kind]({key: self.value(child) for key, child in children.items()})
        if variant.kind in SEQUENCES:
            return SEQUENCES[variant.kind](self.value(children[place]) for place in range(variant.detail))
        return self.leaf(number, variant)
