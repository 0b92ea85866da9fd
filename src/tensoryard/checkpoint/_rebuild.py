"""Stored entries as new nested values, and the choice between the values that several ranks saved."""

from __future__ import annotations

from typing import Any

import torch

from tensoryard.checkpoint._index import CHUNK_BYTES, Index, Variant
from tensoryard.checkpoint._kinds import BYTES, MAPPINGS, SEQUENCES, TENSORS
from tensoryard.checkpoint._reading import Reads, new_tensor, read_whole
from tensoryard.checkpoint._shards import shard_of
from tensoryard.errors import Error
from tensoryard.format import decode, from_tree, path_text

_AHEAD = 256  # Entries.


class Rebuilder:
    """Makes the value of an entry that is no container. Its tensors hold nothing until `reads` has run."""

    def __init__(self, index: Index) -> None:
        self.index, self.reads = index, Reads(index)
        self._made: dict[int, torch.Tensor] = {}  # So that tied tensors stay tied.
        self._read_ahead: dict[int, torch.Tensor] = {}

    def leaf(self, number: int, kind: str, detail: Any) -> Any:
        if kind == "value":
            return from_tree(detail)
        if kind in TENSORS:
            if (tensor := self._made.get(detail)) is None:
                tensor = self._made[detail] = new_tensor(self.index, detail)
                self.reads.add(detail, shard_of(tensor))
            return tensor.numpy() if kind == "ndarray" else tensor
        if kind == "generator":
            return torch.Generator().set_state(read_whole(self.index, detail))
        if kind == "device generator":  # This machine may lack the device.
            return read_whole(self.index, detail)
        where = f"{path_text(self.index.path(number))!r} in {self.index.storage.where()}"
        if kind not in BYTES:
            raise Error(f"{where} is of the kind {kind!r}, which this release lacks; upgrade tensoryard")
        data = self._bytes(number, detail).numpy().data
        if kind == "encoded":
            return decode(data, where)
        return bytearray(data) if kind == "bytearray" else bytes(data)

    def _bytes(self, number: int, stored: int) -> torch.Tensor:
        """Needed at once. The entries that follow bring theirs along, or each would cost its own requests."""
        if stored not in self._read_ahead:
            index, reads = self.index, Reads(self.index)
            following = (
                variants[0] for variants in index.variants[number + 1 : number + _AHEAD] if len(variants) == 1
            )
            small = [
                n for _, kind, n in following if kind in BYTES and index.shapes[n] < (CHUNK_BYTES // _AHEAD,)
            ]
            for n in {stored, *small} - self._read_ahead.keys():
                self._read_ahead[n] = new_tensor(index, n)
                reads.add(n, shard_of(self._read_ahead[n]))
            reads.run()
        return self._read_ahead.pop(stored)


class WholeState(Rebuilder):
    """Every rank's keys, with the lowest rank's value where they differ."""

    def __init__(self, index: Index) -> None:
        super().__init__(index)
        self.per_rank: list[str] = []

    def variant(self, number: int) -> Variant:
        variants = self.index.variants[number]
        if len(variants) > 1:
            self.per_rank.append(path_text(self.index.path(number)))
        return variants[0]

    def value(self, number: int) -> Any:
        _, kind, detail = self.variant(number)
        children = self.index.children(number)
        if kind in MAPPINGS:
            return MAPPINGS[kind]({key: self.value(child) for key, child in children.items()})
        if kind in SEQUENCES:
            return SEQUENCES[kind](self.value(children[place]) for place in range(detail))
        return self.leaf(number, kind, detail)
