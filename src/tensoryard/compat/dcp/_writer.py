"""The writer for dcp.save and dcp.async_save."""

from __future__ import annotations

import dataclasses
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from tensoryard.checkpoint import (
    CHUNK_BYTES,
    Chunk,
    ChunkData,
    ChunkTable,
    ChunkWriter,
    Draft,
    Entry,
    Layout,
    TensorType,
    Variant,
    Written,
    finish_device_work,
    origin,
    shard_of,
    slabs,
)
from tensoryard.compat.dcp._common import AtPath, done
from tensoryard.errors import SchemaError
from tensoryard.format import check_can_commit, read_manifest, to_tree
from tensoryard.storage import Location


@dataclasses.dataclass
class _Report:
    """What one rank wrote."""

    types: dict[str, TensorType]  # By key, as are the chunks.
    chunks: list[tuple[str, Chunk]]  # Whose tensors are not numbered yet.
    written: Written


class StorageWriter(AtPath, dcp.StorageWriter, BlockingAsyncStager):
    """Replaces the checkpoint at `path` atomically. Values other than tensors are kept as torch's bytes.

    The arguments are those of torch's FileSystemWriter. `cache_staged_state_dict` and `overwrite` act as they
    do there. The others only tune torch's own files, and change nothing here: every file is synced.

        dcp.async_save(state, storage_writer=StorageWriter("runs/final")).result()
    """

    def __init__(
        self,
        path: Location,
        single_file_per_rank: bool = True,
        sync_files: bool = True,
        thread_count: int = 1,
        per_thread_copy_ahead: int = 10_000_000,
        cache_staged_state_dict: bool = False,
        overwrite: bool = True,
        _extensions: Sequence[Any] | None = None,
        serialization_format: Any = None,
    ) -> None:
        if _extensions:
            raise ValueError("our parts are plain safetensors files, so leave out torch's _extensions")
        AtPath.__init__(self, path)
        BlockingAsyncStager.__init__(self, cache_staged_state_dict=cache_staged_state_dict)
        self.overwrite = overwrite

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True) and dist.is_initialized() and dist.get_world_size() > 1:
            raise ValueError("an atomic commit needs the ranks to agree; leave use_collectives on")

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        if not self.overwrite and read_manifest(self._storage).kind:
            raise RuntimeError(f"Checkpoint already exists in {self._storage.where()}, and overwrite=False")
        check_can_commit(self._storage)
        Draft(self._storage).make_room()
        return plans

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        types, chunks, values, shards, results = {}, [], [], [], []
        for item in plan.items:
            fqn, data = item.index.fqn, planner.resolve_data(item)
            if isinstance(data, io.BytesIO):
                data = torch.from_numpy(np.frombuffer(data.getbuffer(), np.uint8))
            try:
                shards.append(shard := shard_of(data))
            except SchemaError as error:
                raise SchemaError(f"cannot save {fqn!r}: {error}") from None
            corner = item.tensor_data.chunk.offsets if item.tensor_data else (0,)
            whole_shape = item.tensor_data.size if item.tensor_data else shard.shape
            types[fqn] = TensorType(shard.dtype, tuple(whole_shape))
            for within, sizes in slabs(origin(corner), shard.shape, CHUNK_BYTES // shard.dtype.itemsize):
                if 0 not in sizes:
                    offsets = tuple(map(sum, zip(corner, within)))
                    chunks.append((fqn, Chunk(0, offsets, sizes)))
                    values.append(ChunkData.of(fqn, types[fqn], offsets, sizes, shard.view(within, sizes)))
            results.append(WriteResult(item.index, data.nbytes, None))
        finish_device_work(shards)
        # A writer id of its own: a plan may be a cached one, so it cannot carry this save's.
        report = _Report(types, chunks, ChunkWriter(Draft(self._storage), 0).write(values))
        return done(
            [*(dataclasses.replace(first, storage_data=report) for first in results[:1]), *results[1:]]
        )

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        reports: list[_Report] = [of_rank[0].storage_data for of_rank in results if of_rank]
        types = {fqn: stored for report in reports for fqn, stored in report.types.items()}
        everyone, leaves = frozenset(range(len(results))), {}
        for number, (fqn, about) in enumerate(metadata.state_dict_metadata.items()):
            kind = "tensor" if isinstance(about, dcp.TensorStorageMetadata) else "opaque"
            leaves[fqn] = Variant(everyone, kind, number)
        nested, entries = _nested(leaves, metadata.planner_data), list[Entry]()
        _add_entries(entries, everyone, -1, None, nested or leaves)
        layout = Layout(len(results), entries, [types[fqn] for fqn in leaves])
        chunks = [
            dataclasses.replace(c, tensor=leaves[fqn].detail)
            for report in reports
            for fqn, c in report.chunks
        ]
        content = {} if nested else {"planner_data": to_tree(metadata.planner_data, path=("planner_data",))}
        written = Written.by_all(report.written for report in reports)
        Draft(self._storage).commit(layout, ChunkTable.of(chunks), written, b"", **content)


def _nested(leaves: dict[str, Any], paths: Any) -> dict[Any, Any] | None:
    """The state as it was before the default planner flattened it, if `paths` is that planner's record."""
    if not isinstance(paths, dict) or paths.keys() != leaves.keys():
        return None
    root: dict[Any, Any] = {}
    for fqn, path in paths.items():
        if not isinstance(path, tuple) or ".".join(map(str, path)) != fqn:
            return None
        node = root
        for key in path[:-1]:
            if not isinstance(node := node.setdefault(key, {}), dict):
                return None
        if node.setdefault(path[-1], leaves[fqn]) is not leaves[fqn]:
            return None
    return root


def _add_entries(entries: list[Entry], holders: frozenset[int], parent: int, key: Any, node: Any) -> None:
    variant = Variant(holders, "dict", None) if isinstance(node, dict) else node
    if isinstance(node, dict) and node and all(type(place) is int for place in node):  # Others became text.
        variant = Variant(holders, "list", max(node) + 1)
        node = {place: node.get(place, {}) for place in range(variant.detail)}
    number = len(entries)
    entries.append(Entry(parent, key, [variant]))
    for name, child in node.items() if isinstance(node, dict) else ():
        _add_entries(entries, holders, number, name, child)
