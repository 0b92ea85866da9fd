"""What each rank tells the first of its state."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from tensoryard.checkpoint._boxes import Box, Shape
from tensoryard.checkpoint._index import to_json
from tensoryard.checkpoint._layout import WITH_TENSOR
from tensoryard.checkpoint.save._flatten import FlatState


class Form(NamedTuple):
    """A rank's shard of a tensor, without its values."""

    dtype: str
    shape: Shape  # Of the whole tensor.
    boxes: tuple[Box, ...]
    mesh: int | None  # Stands for the ranks of a DTensor's mesh.


class Description(NamedTuple):
    structure: bytes  # JSON: the entries, the distinct forms, and each shard's form by its number.
    values: bytes  # JSON: the small plain values.
    fingerprints: np.ndarray  # For each entry, a hash of its value, or 0 where none needs comparing.


def describe(state: FlatState, group_ranks: Collection[int]) -> Description:
    """`group_ranks` are the global ranks that save."""

    @cache
    def about_mesh(mesh: Any) -> tuple[int | None, bool]:
        """A number for the mesh, and whether ranks outside it might hold other values under the same key."""
        if mesh is None:
            return None, len(group_ranks) > 1
        ranks = sorted(mesh.mesh.flatten().tolist())
        return xxh3_64_intdigest(to_json(ranks)), not set(ranks).issuperset(group_ranks)

    forms: dict[Form, int] = {}  # Layers repeat, so there are few.
    form_numbers, checksums = [], []
    for shard in state.shards:
        mesh, needs_comparing = about_mesh(shard.mesh)
        boxes = tuple([(region.offsets, region.sizes) for region in shard.regions])
        form_numbers.append(forms.setdefault(Form(shard.dtype.name, shard.shape, boxes, mesh), len(forms)))
        checksums.append(shard.checksum() if needs_comparing else 0)
    fingerprints = np.zeros(len(state.entries), np.uint64)
    for number, entry in enumerate(state.entries):
        if entry.kind in WITH_TENSOR:
            fingerprints[number] = checksums[entry.detail]
        elif entry.kind == "value":
            fingerprints[number] = xxh3_64_intdigest(state.values[entry.detail])
    structure = to_json([state.entries, list(forms), form_numbers])
    return Description(structure, b"[%b]" % b",".join(state.values), fingerprints)
