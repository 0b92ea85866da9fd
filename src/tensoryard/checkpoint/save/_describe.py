"""What each rank tells the first of its state."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from tensoryard.checkpoint._collector import collector_paused
from tensoryard.checkpoint._index import to_json
from tensoryard.checkpoint._layout import WITH_TENSOR
from tensoryard.checkpoint.save._flatten import FlatState


class Description(NamedTuple):
    structure: bytes  # JSON: the entries, the shards' distinct forms, and each shard's form by its number.
    values: bytes  # JSON: the small plain values.
    fingerprints: np.ndarray  # For each entry, a hash of its value, or 0 where none needs comparing.


@collector_paused()
def describe(state: FlatState, group_ranks: Collection[int]) -> Description:
    """`group_ranks` are the global ranks that save."""

    @cache
    def about_mesh(mesh: Any) -> tuple[int | None, bool]:
        """A number for the mesh, and whether ranks outside it might hold other values under the same key."""
        if mesh is None:
            return None, len(group_ranks) > 1
        ranks = sorted(mesh.mesh.flatten().tolist())
        return xxh3_64_intdigest(to_json(ranks)), not set(ranks).issuperset(group_ranks)

    forms: dict[tuple[Any, ...], int] = {}  # Layers repeat, so there are few.
    form_numbers, checksums = [], []
    for number, shard in enumerate(state.shards):
        mesh, needs_comparing = about_mesh(shard.mesh)
        replicas = state.replicas.get(number)
        form = shard.dtype.name, shard.shape, shard.regions, mesh, replicas
        form_numbers.append(forms.setdefault(form, len(forms)))
        checksums.append(shard.checksum() if needs_comparing or replicas is not None else 0)
    hashes = dict.fromkeys(WITH_TENSOR, checksums) | {"value": [*map(xxh3_64_intdigest, state.values)]}
    fingerprints = np.array(
        [hashes[e.kind][e.detail] if e.kind in hashes else 0 for e in state.entries], np.uint64
    )
    structure = to_json([state.entries, list(forms), form_numbers])
    return Description(structure, b"[%b]" % b",".join(state.values), fingerprints)
