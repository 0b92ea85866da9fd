"""The first rank's work: merge all ranks' states into one layout, and decide who writes each chunk."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from tensoryard.checkpoint._boxes import origin
from tensoryard.checkpoint._index import Chunk, ChunkTable, key_of, to_json
from tensoryard.checkpoint._layout import MAPPINGS, ROOT, WITH_TENSOR, Entry, Layout, TensorType, Variant
from tensoryard.checkpoint.planner import (
    BytesIOWriteData,
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorWriteData,
    WriteItem,
    WriteItemType,
    plan_writes,
)
from tensoryard.checkpoint.save._describe import Description
from tensoryard.checkpoint.save._draft import unique_name
from tensoryard.errors import MismatchError
from tensoryard.format import dtype_of

_BUNDLE_BYTES = 64 << 10


@dataclass
class Plan:
    world_size: int
    entries: list[Entry]  # The detail of a small value is still its number among its lowest holder's.
    tensors: list[TensorType]
    entry_numbers: np.ndarray  # For every entry of every rank, the one that it is merged into.
    chunks: ChunkTable  # Rank by rank, as in the orders.
    orders: list[bytes]  # For each rank, as JSON: each chunk's shard, name, offsets and sizes.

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


class _Form:
    """A shard without its values. `mesh` stands for a DTensor's ranks, `replicas` for those that agree."""

    def __init__(
        self, dtype: str, shape: list[int], regions: list[Any], mesh: int | None, replicas: int | None
    ) -> None:
        self.type, self.mesh, self.replicas = TensorType(dtype_of(dtype), tuple(shape)), mesh, replicas
        self.nbytes = self.type.nbytes
        self.boxes = tuple((torch.Size(offsets), torch.Size(sizes)) for offsets, sizes, _ in regions)
        # An empty box tells the planner of the tensor, so that it notices if no rank holds any of it.
        empty = torch.Size(origin(shape)), torch.Size(origin(shape) or (0,))
        properties, size = TensorProperties(self.type.dtype.in_torch), torch.Size(shape)
        self.planner_boxes = [
            TensorWriteData(ChunkStorageMetadata(*box), properties, size) for box in self.boxes or [empty]
        ]


class _Content(NamedTuple):
    """Equal on ranks that hold the same value under a key, or shards of the same DTensor."""

    kind: str
    shape: Any  # A tensor's dtype and shape, or a list's length.
    mesh: int | None
    fingerprint: int


@dataclass(slots=True)
class _Copy:
    """One rank's copy of a value, or its shard."""

    detail: Any  # As in that rank's own entry.
    form: _Form | None
    fingerprint: int


_Copies = dict[int, _Copy]  # By rank.


@dataclass(slots=True)
class _Key:
    """One key of the merged state, and what the ranks hold under it."""

    parent: int
    key: Any
    name: str  # The path, as text.
    values: dict[_Content, _Copies] = field(default_factory=dict)


def make_plan(descriptions: Sequence[Description], chunk_bytes: int) -> Plan:
    entries, tensors = [], _Tensors(len(descriptions))
    holders_of: Any = cache(frozenset)  # Equal sets are one object, which is quick to compare.
    keys, entry_numbers = _merge_keys(descriptions)
    for key in keys:
        variants = []
        for content, copies in _distinct_values(key).items():
            first = next(iter(copies.values()))
            detail = tensors.add(key.name, copies) if first.form else first.detail
            variants.append(Variant(holders_of(tuple(copies)), content.kind, detail))
        entries.append(Entry(key.parent, key.key, variants))
    return Plan(len(descriptions), entries, tensors.types, entry_numbers, *tensors.assign(chunk_bytes))


def _merge_keys(descriptions: Sequence[Description]) -> tuple[list[_Key], np.ndarray]:
    keys: list[_Key] = []
    entry_numbers: list[int] = []
    content_of = cache(_Content)
    numbers: dict[tuple[int, str | bytes], int] = {}  # By the parent's number and the key.
    first_replicas: dict[object, tuple[int, int]] = {}  # The rank and the fingerprint.
    for rank, description in enumerate(descriptions):
        entries, forms, form_numbers = json.loads(description.structure)
        forms = [_Form(*form) for form in forms]
        merged: list[int] = []  # For each of this rank's entries, its number in `keys`.
        for (parent, tree, kind, detail), fingerprint in zip(entries, description.fingerprints.tolist()):
            parent = merged[parent] if parent >= 0 else -1
            number = numbers.setdefault((parent, tree if type(tree) is str else to_json(tree)), len(keys))
            if number == len(keys):
                key = key_of(tree)
                name = f"{keys[parent].name}/{key}" if parent > ROOT else str(key) if keys else "state"
                keys.append(_Key(parent, key, name))
            merged.append(number)
            form = forms[form_numbers[detail]] if kind in WITH_TENSOR else None
            if form is not None and form.replicas is not None:
                which = number, form.mesh, form.replicas, form.boxes
                first_rank, first = first_replicas.setdefault(which, (rank, fingerprint))
                if first != fingerprint:
                    raise _diverged(keys[number].name, first_rank, rank, form)
            if form is None:  # A module's description may differ between ranks, and the first one's counts.
                shape = None if kind == "value" or kind in MAPPINGS else detail
                content = content_of(kind, shape, None, fingerprint)
            else:  # The shards of one DTensor differ, and are one value nonetheless.
                content = content_of(kind, form.type, form.mesh, fingerprint if form.mesh is None else 0)
            keys[number].values.setdefault(content, {})[rank] = _Copy(detail, form, fingerprint)
        entry_numbers += merged
    return keys, np.array(entry_numbers, np.uint64)


def _diverged(name: str, first_rank: int, rank: int, form: _Form) -> MismatchError:
    own = "the module inside DistributedDataParallel" if form.mesh is None else "its to_local()"
    return MismatchError(
        f"cannot save {name!r}: ranks {first_rank} and {rank} should hold replicas of it, but their values "
        "differ, as after unequal seeds or gradients that were not reduced; if each rank's own is meant, "
        f"save {own}, and pass rank= to load or export one"
    )


def _distinct_values(key: _Key) -> dict[_Content, _Copies]:
    """The values under a key. DTensors on separate meshes are one value if all their shards are equal."""
    if len(key.values) == 1:
        return key.values
    distinct: dict[_Content, _Copies] = {}
    first_with: dict[object, _Content] = {}
    for content, copies in key.values.items():
        if content.mesh is not None:
            shards: dict[object, int] = {}
            for copy in copies.values():
                shards.setdefault(copy.form and copy.form.boxes, copy.fingerprint)
            content = first_with.setdefault((content.kind, content.shape, frozenset(shards.items())), content)
        distinct.setdefault(content, {}).update(copies)
    return distinct


@dataclass(slots=True)
class _Stored:
    number: int
    name: str
    copies: _Copies


class _Tensors:
    """The tensors to store, and the chunks of them that each rank could write."""

    def __init__(self, world_size: int) -> None:
        self.types: list[TensorType] = []
        self._numbers: dict[object, int] = {}  # By the shards that a tensor consists of.
        self._by_name: dict[str, _Stored] = {}
        self._offers: list[list[WriteItem]] = [[] for _ in range(world_size)]
        # The planner gets small tensors in bundles, each under its first one's name, since they can be many.
        self._bundles: dict[str, list[_Stored]] = {}
        self._open_bundle: list[_Stored] = []
        self._room = 0

    def add(self, name: str, copies: _Copies) -> int:
        """Return the tensor's number, which is an earlier one if the two are tied."""
        first_rank, first = next(iter(copies.items()))
        assert first.form is not None
        is_whole = first.form.mesh is None
        # DTensors are tied only if they are so on every rank.
        shards = (first_rank, first.detail) if is_whole else tuple((r, c.detail) for r, c in copies.items())
        number = self._numbers.setdefault(shards, len(self.types))
        if number == len(self.types):
            self.types.append(first.form.type)
            name = unique_name(name, self._by_name)
            stored = self._by_name[name] = _Stored(number, name, copies)
            if is_whole and 0 < first.form.nbytes <= _BUNDLE_BYTES // 4:
                self._bundle(stored, first.form.nbytes)
            else:
                whole = _items(name, first, WriteItemType.TENSOR) if is_whole else None
                for rank, copy in copies.items():
                    self._offers[rank] += whole or _items(name, copy, WriteItemType.SHARD)
        return number

    def _bundle(self, stored: _Stored, nbytes: int) -> None:
        if nbytes > self._room or stored.copies.keys() != self._open_bundle[0].copies.keys():
            self._open_bundle = self._bundles[stored.name] = []
            self._room = _BUNDLE_BYTES
            item = WriteItem(
                MetadataIndex(stored.name), WriteItemType.BYTE_IO, BytesIOWriteData(_BUNDLE_BYTES)
            )
            for rank in stored.copies:
                self._offers[rank].append(item)
        self._open_bundle.append(stored)
        self._room -= nbytes

    def assign(self, chunk_bytes: int) -> tuple[ChunkTable, list[bytes]]:
        """All chunks, and each rank's orders."""
        chunks, orders = [], []
        for rank, items in enumerate(plan_writes(self._offers, chunk_bytes)):
            own = []
            for item in items:
                for stored in self._bundles.get(item.index.fqn) or [self._by_name[item.index.fqn]]:
                    copy = stored.copies[rank]
                    assert copy.form is not None
                    box = (item.tensor_data or copy.form.planner_boxes[0]).chunk
                    chunks.append(Chunk(stored.number, box.offsets, box.sizes))
                    own.append((copy.detail, stored.name, box.offsets, box.sizes))
            orders.append(to_json(own))
        return ChunkTable(chunks), orders


def _items(name: str, copy: _Copy, kind: WriteItemType) -> list[WriteItem]:
    boxes = copy.form.planner_boxes if copy.form else []
    return [WriteItem(MetadataIndex(name, box.chunk.offsets), kind, None, box) for box in boxes]
