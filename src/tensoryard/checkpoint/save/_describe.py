"""What each rank tells the first of its state."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cache
from json.encoder import encode_basestring_ascii
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from tensoryard.checkpoint._collector import collector_paused
from tensoryard.checkpoint._index import to_json
from tensoryard.checkpoint._layout import WITH_TENSOR
from tensoryard.checkpoint._shards import Region
from tensoryard.checkpoint.save._flatten import FlatEntry, FlatState
from tensoryard.format import encode


class Description(NamedTuple):
    structure: bytes  # An encoded Structure.
    values: bytes  # JSON: the small plain values.
    fingerprints: np.ndarray  # For each entry, a hash of its value, or 0 where none needs comparing.


class Form(NamedTuple):
    """What an entry holds, without its value or its regions. So most are the same on all ranks."""

    kind: str
    detail: Any = None  # A list's length, or a description.
    dtype: str | None = None
    shape: Sequence[int] = ()
    mesh: int | None = None  # Stands for a DTensor's ranks.
    replicas: int | None = None  # Stands for the ranks that must have equal values in equal regions.


class Structure(NamedTuple):
    """A state without its values. The first rank can compare its lines with others' without parsing them.

    A *footprint* is a form with the regions that this rank holds. Layers repeat, so there are few.
    """

    paths: bytes  # A line for each entry: the JSON of each key from the root down, with tabs between.
    footprints: bytes  # int32: for each entry, the number of its footprint.
    details: bytes  # int32: for each entry, the number of its shard or its small value.
    forms: bytes  # A line of JSON for each footprint.
    region_counts: bytes  # int64, for each footprint.
    region_hashes: bytes  # uint64, for each footprint.
    boxes: bytes  # int64: the offsets and sizes of all footprints' regions.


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

    checksums: dict[int, int] = {}  # By shard, so that tied tensors are read once.
    footprints: dict[tuple[Form, tuple[Region, ...]], int] = {}
    rows = []
    for _, _, kind, detail in state.entries:
        regions: tuple[Region, ...] = ()
        if kind in WITH_TENSOR:
            shard, replicas = state.shards[detail], state.replicas.get(detail)
            mesh, needs_comparing = about_mesh(shard.mesh)
            if detail not in checksums:
                checksums[detail] = shard.checksum() if needs_comparing or replicas is not None else 0
            form, regions = Form(kind, None, shard.dtype.name, shard.shape, mesh, replicas), shard.regions
            fingerprint = checksums[detail]
        elif kind == "value":
            form, fingerprint = Form(kind), xxh3_64_intdigest(state.values[detail])
        else:
            form, detail, fingerprint = Form(kind, detail), 0, 0
        rows.append((footprints.setdefault((form, regions), len(footprints)), detail, fingerprint))
    numbers, details, fingerprints = zip(*rows)
    boxes = [_boxes(regions) for _, regions in footprints]
    structure = Structure(
        _paths(state.entries),
        np.array(numbers, np.int32).tobytes(),
        np.array(details, np.int32).tobytes(),
        b"\n".join(to_json(form) for form, _ in footprints),
        np.array([len(regions) for _, regions in footprints], np.int64).tobytes(),
        b"".join(map(xxh3_64_digest, boxes)),
        b"".join(boxes),
    )
    values = b"[%b]" % b",".join(state.values)
    return Description(encode(tuple(structure)), values, np.array(fingerprints, np.uint64))


def _boxes(regions: Sequence[Region]) -> bytes:
    return np.array([(region.offsets, region.sizes) for region in regions], np.int64).tobytes()


def _paths(entries: Sequence[FlatEntry]) -> bytes:
    paths: list[str] = []
    for parent, key, _, _ in entries:
        text = encode_basestring_ascii(key) if type(key) is str else to_json(key).decode()
        paths.append(f"{paths[parent]}\t{text}" if parent >= 0 else text)
    return "\n".join(paths).encode()
