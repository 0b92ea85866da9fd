"""From every rank's description of its state to one layout, and to what each rank writes."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from xxhash import xxh3_64_intdigest

from tensoryard.checkpoint._flatten import FlatState
from tensoryard.checkpoint._index import CHUNK_BYTES, Chunk, Layout, Variant, unique_name
from tensoryard.checkpoint._kinds import WITH_TENSOR
from tensoryard.checkpoint.planner import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorWriteData,
    WriteItem,
    WriteItemType,
    plan_writes,
)
from tensoryard.format import dtype_of, from_tree


def describe(state: FlatState, group_ranks: Collection[int]) -> tuple[list[Any], ...]:
    """What the other ranks must know of a state, fit for JSON. `group_ranks` are global."""

    @cache
    def about_mesh(mesh: Any) -> tuple[int | None, bool]:
        """A number for the mesh, and whether ranks outside it might hold other values under the same key."""
        if mesh is None:
            return None, len(group_ranks) > 1
        ranks = sorted(mesh.mesh.flatten().tolist())
        return xxh3_64_intdigest(json.dumps(ranks).encode()), not set(ranks).issuperset(group_ranks)

    forms: dict[tuple[Any, ...], int] = {}  # Layers repeat, so there are few.
    form_numbers, checksums = [], []
    for shard in state.shards:
        mesh, compare = about_mesh(shard.mesh)
        form_numbers.append(
            forms.setdefault((shard.dtype.name, shard.shape, shard.regions, mesh), len(forms))
        )
        checksums.append(shard.checksum() if compare else 0)
    return state.entries, list(forms), form_numbers, checksums


class _Form(NamedTuple):
    identity: tuple[str, torch.Size, int | None]  # The dtype, the whole shape and the mesh.
    chunks: list[TensorWriteData]


def _form(dtype: str, shape: Sequence[int], regions: Sequence[Any], mesh: int | None) -> _Form:
    size, properties = torch.Size(shape), TensorProperties(dtype_of(dtype).in_torch)
    # An empty chunk tells the planner of the tensor, so that it notices if no rank holds any of it.
    boxes = [region[:2] for region in regions] or [([0] * len(size), [0] * max(len(size), 1))]
    chunks = [ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)) for offsets, sizes in boxes]
    return _Form((dtype, size, mesh), [TensorWriteData(chunk, properties, size) for chunk in chunks])


# The ranks that hold one value under a key, each with its own number for the tensor or the value's detail.
_Copies = dict[int, Any]


def merge(descriptions: Iterable[Sequence[list[Any]]]) -> tuple[Layout, list[list[Chunk]], list[list[int]]]:
    """The layout; for each rank the chunks that it writes; and its own numbers for their tensors."""
    merger = _Merger()
    for description in descriptions:
        merger.add(description)
    return merger.plan()


class _Merger:
    def __init__(self) -> None:
        self._numbers: dict[tuple[int, Any], int] = {}
        self._entries: list[tuple[int, Any, dict[tuple[Any, ...], _Copies]]] = []
        self._forms: list[list[_Form]] = []  # By rank and tensor, as are the checksums.
        self._checksums: list[list[int]] = []

    def add(self, description: Sequence[list[Any]]) -> None:
        entries, distinct_forms, form_numbers, checksums = description
        distinct = [_form(*form) for form in distinct_forms]
        rank, forms = len(self._forms), [distinct[number] for number in form_numbers]
        self._forms.append(forms)
        self._checksums.append(checksums)
        merged: list[int] = []
        for parent, key, kind, detail in entries:
            parent = merged[parent] if parent >= 0 else -1
            place = parent, key if type(key) is str else (json.dumps(key),)
            number = self._numbers.setdefault(place, len(self._entries))
            if number == len(self._entries):
                self._entries.append((parent, key, {}))
            merged.append(number)
            if kind not in WITH_TENSOR:
                content: tuple[Any, ...] = kind, None, json.dumps(detail)
            else:
                identity = forms[detail].identity
                content = kind, identity, checksums[detail] if identity[2] is None else None
            self._entries[number][2].setdefault(content, {})[rank] = detail

    def plan(self) -> tuple[Layout, list[list[Chunk]], list[list[int]]]:
        layout = Layout(len(self._forms))
        items: list[list[WriteItem]] = [[] for _ in self._forms]
        stored: dict[object, int] = {}
        by_name: dict[str, tuple[int, _Copies]] = {}
        texts: list[str] = []
        for parent, key, contents in self._entries:
            text = key if type(key) is str else str(from_tree(key))
            texts.append(f"{texts[parent]}/{text}" if parent > 0 else text if parent == 0 else "state")
            variants: list[Variant] = []
            for (kind, identity, _), copies in self._distinct(contents):
                first = next(iter(copies.items()))
                detail = first[1]
                if identity is not None:
                    # Tied keys meet here. Shards are the same tensor only if they are so on every rank.
                    tie = first if identity[2] is None else tuple(copies.items())
                    detail = stored.setdefault(tie, len(layout.tensors))
                    if detail == len(layout.tensors):
                        layout.tensors.append(identity[:2])
                        name = unique_name(texts[-1], by_name)
                        by_name[name] = detail, copies
                        self._offer(name, copies, identity[2] is None, items)
                variants.append((layout.holders_number(copies), kind, detail))
            layout.entries.append((parent, key, variants))
        chunks: list[list[Chunk]] = [[] for _ in items]
        sources: list[list[int]] = [[] for _ in items]
        for rank, plan in enumerate(plan_writes(items, CHUNK_BYTES)):
            for item in plan:
                name, data = item.index.fqn, item.tensor_data
                assert data is not None
                number, copies = by_name[name]
                chunks[rank].append((number, name, data.chunk.offsets, data.chunk.sizes))
                sources[rank].append(copies[rank])
        return layout, chunks, sources

    def _distinct(self, contents: dict[tuple[Any, ...], _Copies]) -> Collection[tuple[Any, _Copies]]:
        """The values under one key, with DTensors on separate meshes joined if their shards are equal."""
        if len(contents) == 1:
            return contents.items()
        joined: dict[object, tuple[Any, _Copies]] = {}
        for content, copies in contents.items():
            kind, identity, _ = fingerprint = content
            if identity is not None and identity[2] is not None:
                shards: dict[object, int] = {}
                for rank, number in copies.items():
                    boxes = [
                        (data.chunk.offsets, data.chunk.sizes) for data in self._forms[rank][number].chunks
                    ]
                    shards.setdefault(tuple(boxes), self._checksums[rank][number])
                fingerprint = kind, identity[:2], frozenset(shards.items())
            joined.setdefault(fingerprint, (content, {}))[1].update(copies)
        return joined.values()

    def _offer(self, name: str, copies: _Copies, whole: bool, items: list[list[WriteItem]]) -> None:
        kind, offered = WriteItemType.TENSOR if whole else WriteItemType.SHARD, None
        for rank, number in copies.items():
            if offered is None or not whole:
                offered = []
                for data in self._forms[rank][number].chunks:
                    offered.append(WriteItem(MetadataIndex(name, data.chunk.offsets), kind, None, data))
            items[rank] += offered
