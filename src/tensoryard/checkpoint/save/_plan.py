"""The first rank's work: merge all ranks' states into one layout, and decide who writes each chunk."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from tensoryard.checkpoint._assignment import Assigner, Assignment, Sharding
from tensoryard.checkpoint._grouping import split_by, starts_of
from tensoryard.checkpoint._index import ChunkTable
from tensoryard.checkpoint._layout import WITH_TENSOR, Entry, Layout, TensorType, Variant
from tensoryard.checkpoint.save._describe import Description, Form
from tensoryard.checkpoint.save._merge import Merged
from tensoryard.checkpoint.save._orders import encode_orders
from tensoryard.format import counted_from, dtype_of

_BUNDLE_BYTES = 64 << 10  # Small tensors stay together, so that a load finds them in few parts.


@dataclass
class Plan:
    world_size: int
    entries: list[Entry]  # The detail of a small value is still its number among its lowest holder's.
    tensors: list[TensorType]
    entry_numbers: np.ndarray  # For every entry of every rank, the one that it is merged into.
    chunks: ChunkTable  # They are written rank by rank, as in the orders.
    orders: list[bytes]  # For each rank.

    def layout(self, descriptions: Sequence[Description]) -> Layout:
        """The layout, with the small values of `descriptions` filled in."""
        values_of = cache(lambda rank: json.loads(descriptions[rank].values))
        lowest = cache(min)

        def filled(variant: Variant) -> Variant:
            if variant.kind != "value":
                return variant
            return Variant(variant.holders, "value", values_of(lowest(variant.holders))[variant.detail])

        entries = list(self.entries)
        for number, entry in enumerate(entries):
            if len(entry.variants) > 1 or entry.variants[0].kind == "value":
                entries[number] = Entry(entry.parent, entry.key, [*map(filled, entry.variants)])
        return Layout(self.world_size, entries, self.tensors)


def make_plan(descriptions: Sequence[Description], chunk_bytes: int) -> Plan:
    merged = Merged(descriptions)
    entries = [Entry(parent, key, []) for parent, key in merged.tree]
    tensors = _Tensors(merged, len(descriptions))
    # Equal sets are one object, which is quick to compare.
    holders_of = cache(lambda ranks: frozenset(np.frombuffer(ranks, merged.ranks.dtype).tolist()))
    for copies in merged.distinct_values():
        first = copies[0]
        form, holders = merged.form(first), holders_of(merged.ranks[copies].tobytes())
        if form.kind in WITH_TENSOR:
            detail = tensors.add(form, copies, holders)
        else:
            detail = merged.details.item(first) if form.kind == "value" else form.detail
        entries[merged.keys[first]].variants.append(Variant(holders, form.kind, detail))
    return Plan(len(descriptions), entries, tensors.types, merged.keys_by_rank, *tensors.assign(chunk_bytes))


class _Tensors:
    """The tensors to store."""

    def __init__(self, merged: Merged, world_size: int) -> None:
        self.types: list[TensorType] = []
        self._shardings: list[Sharding] = []
        self._copies: list[np.ndarray] = []
        self._merged, self._world_size, self._assigner = merged, world_size, Assigner(world_size)
        self._numbers: dict[object, int] = {}  # By the shards that a tensor consists of.
        self._by_footprints: dict[bytes, tuple[TensorType, Sharding]] = {}

    def add(self, form: Form, copies: np.ndarray, holders: frozenset[int]) -> int:
        """Return the tensor's number, which is an earlier one if the two are tied."""
        merged = self._merged
        shards: object
        if form.mesh is None:
            shards = merged.ranks.item(copies[0]), merged.details.item(copies[0])
        else:  # DTensors are tied only if they are so on every rank.
            shards = holders, merged.details[copies].tobytes()
        number = self._numbers.setdefault(shards, len(self.types))
        if number == len(self.types):
            footprints = merged.footprints[copies].tobytes()
            if footprints not in self._by_footprints:
                self._by_footprints[footprints] = self._type_and_sharding(form, copies)
            tensor_type, sharding = self._by_footprints[footprints]
            self.types.append(tensor_type)
            self._shardings.append(sharding)
            self._copies.append(copies)
        return number

    def _type_and_sharding(self, form: Form, copies: np.ndarray) -> tuple[TensorType, Sharding]:
        merged, tensor_type = self._merged, TensorType(dtype_of(form.dtype), tuple(form.shape))
        shape, itemsize = tensor_type.shape, tensor_type.dtype.itemsize
        if form.mesh is None:
            return tensor_type, self._assigner.whole(shape, itemsize, merged.ranks[copies].tolist())
        name, (ranks, boxes) = merged.name(merged.keys[copies[0]]), merged.regions(copies, len(shape))
        return tensor_type, self._assigner.sharded(name, shape, itemsize, ranks, boxes)

    def assign(self, chunk_bytes: int) -> tuple[ChunkTable, list[bytes]]:
        """All chunks, and each rank's orders."""
        chunks = self._assigner.assign(self._shardings, chunk_bytes, _BUNDLE_BYTES)
        entries = self._writers_entries(chunks)
        widths = np.array([2 * len(tensor.shape) for tensor in self.types], np.int64)[chunks.tensors]
        box_starts = starts_of(widths)
        small_first = np.argsort(~chunks.is_small, kind="stable")  # They then share a part.
        by_rank = [small_first[own] for own in split_by(chunks.writers[small_first], self._world_size)]
        orders = [
            encode_orders(entries[own], chunks.boxes[counted_from(box_starts[own], widths[own])])
            for own in by_rank
        ]
        order_of_writing = np.empty_like(chunks.tensors)
        order_of_writing[np.concatenate(by_rank)] = np.arange(len(chunks.tensors))
        return ChunkTable(chunks.tensors, chunks.boxes, order_of_writing), orders

    def _writers_entries(self, chunks: Assignment) -> np.ndarray:
        """For each chunk, its tensor's entry on the rank that writes it."""
        merged, size = self._merged, self._world_size
        copies = np.concatenate([np.empty(0, np.int64), *self._copies])
        tensors = np.repeat(np.arange(len(self._copies)), [len(own) for own in self._copies])
        # Pairs of a tensor and a rank, as single numbers. Those of the copies are sorted.
        places = np.searchsorted(
            tensors * size + merged.ranks[copies], chunks.tensors * size + chunks.writers
        )
        return merged.entries[copies[places]]
