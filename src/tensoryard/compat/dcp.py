"""tensoryard's format, atomic commit and checksums behind torch.distributed.checkpoint.

dcp.save(state, storage_writer=StorageWriter(path))
dcp.load(state, storage_reader=StorageReader(path))
"""

from __future__ import annotations

import dataclasses
import io
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from tensoryard.checkpoint import (
    CHUNK_BYTES,
    KIND,
    ROOT,
    Chunk,
    ChunkData,
    ChunkTable,
    Draft,
    Entry,
    Index,
    Layout,
    Reads,
    TensorType,
    Variant,
    WholeState,
    Written,
    finish_device_work,
    is_plain,
    new_tensor,
    origin,
    read_index,
    shard_of,
    slabs,
    storage_at,
)
from tensoryard.compat._dcp_convert import convert
from tensoryard.errors import MismatchError, SchemaError
from tensoryard.format import KeyPath, check_can_commit, from_tree, read_manifest, to_tree
from tensoryard.storage import Location

__all__ = ["StorageReader", "StorageWriter", "convert"]


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


class _AtPath:
    def __init__(self, path: Location) -> None:
        self._storage = storage_at(path)

    @property
    def checkpoint_id(self) -> str:
        return self._storage.where()

    def reset(self, checkpoint_id: Location | None = None) -> None:
        if checkpoint_id is not None:
            self._storage = storage_at(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Location) -> bool:
        return isinstance(checkpoint_id, (str, os.PathLike))


@dataclasses.dataclass
class _Report:
    """What one rank wrote."""

    types: dict[str, TensorType]  # By key, as are the chunks.
    chunks: list[tuple[str, Chunk]]  # Whose tensors are not numbered yet.
    written: Written


class StorageWriter(_AtPath, dcp.StorageWriter, BlockingAsyncStager):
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
        _AtPath.__init__(self, path)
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
                    values.append(ChunkData.of(fqn, whole_shape, offsets, shard.view(within, sizes)))
            results.append(WriteResult(item.index, data.nbytes, None))
        finish_device_work(shards)
        # A writer id of its own: a plan may be a cached one, so it cannot carry this save's.
        draft = Draft(self._storage)
        with draft.deleted_on_failure():
            report = _Report(types, chunks, draft.write(0, values))
        return _done(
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
        chunks = [c._replace(tensor=leaves[fqn].detail) for report in reports for fqn, c in report.chunks]
        content = {} if nested else {"planner_data": to_tree(metadata.planner_data, path=("planner_data",))}
        written = Written.by_all(report.written for report in reports)
        Draft(self._storage).commit(layout, ChunkTable(chunks), written, b"", **content)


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


class _Skeleton(WholeState):
    """The state with a stand-in for each stored tensor, for torch to flatten by its own rules."""

    def __init__(self, index: Index) -> None:
        super().__init__(index)
        self.stored: dict[int, tuple[str, int]] = {}  # By the stand-in's id: the kind, the tensor's number.

    def leaf(self, number: int, variant: Variant) -> Any:
        _, kind, detail = variant
        if kind not in ("tensor", "buffer", "moment", "opaque", "ndarray"):
            return super().leaf(number, variant)
        stand_in = np.empty(0) if kind == "ndarray" else torch.empty(0)
        self.stored[id(stand_in)] = kind, detail
        return stand_in


class StorageReader(_AtPath, dcp.StorageReader):
    """Reads what StorageWriter or tensoryard.save wrote. Torch unpickles the values that are not tensors.

    The arguments are those of torch's FileSystemReader; no stored file needs an extension.

        dcp.load(state, storage_reader=StorageReader("runs/final"))
    """

    def __init__(self, path: Location, _extension_registry: Any = None) -> None:
        super().__init__(path)

    def read_metadata(self) -> dcp.Metadata:  # type: ignore[override]
        manifest = read_manifest(self._storage).expect(KIND, self._storage)
        index = self._index = read_index(self._storage, manifest.content, manifest.parts)
        skeleton = _Skeleton(index)
        if not isinstance(state := skeleton.value(ROOT), dict):
            raise MismatchError(f"{self._storage.where()} holds a {type(state).__name__}, not a dict")
        self._values, self._paths = flatten_state_dict(state)
        self._stored = {fqn: skeleton.stored.get(id(value), ("", 0)) for fqn, value in self._values.items()}
        described: dict[str, Any] = {}
        for fqn, (kind, number) in self._stored.items():
            described[fqn] = dcp.BytesStorageMetadata()
            if kind in ("tensor", "buffer", "moment"):
                # As one chunk, since `Reads` finds the overlaps faster than torch's planner does.
                size = torch.Size(index.layout.tensors[number].shape)
                chunks = [dcp.ChunkStorageMetadata(torch.Size(origin(size)), size)]
                properties = TensorProperties(index.layout.tensors[number].dtype.in_torch)
                described[fqn] = dcp.TensorStorageMetadata(properties, size, chunks)
        if "planner_data" in manifest.content:
            return dcp.Metadata(described, from_tree(manifest.content["planner_data"]))
        return dcp.Metadata(described, dict(self._paths))

    def set_up_storage_reader(self, metadata: dcp.Metadata, is_coordinator: bool) -> None:  # type: ignore[override]
        pass

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return dataclasses.replace(plan, storage_data=self._index.parts[-1]["name"])

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise MismatchError(f"the ranks see different checkpoints at {self._storage.where()}; load again")
        return plans

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        index, reads = self._index, Reads(self._index)
        entries = [self._entry(self._paths[item.storage_index.fqn]) for item in plan.items]
        tensors, opaque = [], []
        for item, entry in zip(plan.items, entries):
            kind, number = self._stored[item.storage_index.fqn]
            if kind == "opaque":
                opaque.append((item, data := new_tensor(index.layout.tensors[number])))
                reads.add(number, shard_of(data))
            elif item.type.name == "BYTE_IO":
                planner.load_bytes(item, self._pickled(self._values[item.storage_index.fqn], entry))
            else:
                tensors.append((item, target := planner.resolve_tensor(item).detach()))
                offsets, sizes = tuple(item.storage_offsets), tuple(item.lengths)
                if target.shape != sizes:
                    raise MismatchError(
                        f"{item.storage_index.fqn!r} needs {sizes}, not {tuple(target.shape)}"
                    )
                reads.add_box(number, offsets, target)
        reads.run()
        for item, target in tensors:
            planner.commit_tensor(item, target)
        for item, data in opaque:
            planner.load_bytes(item, io.BytesIO(data.numpy().data))
        return _done(None)

    def _entry(self, path: KeyPath) -> int:
        """The entry at or around a path of torch's, in which dicts' keys have become text."""
        layout, number = self._index.layout, ROOT
        for key in path:
            if not (children := layout.children(number)):
                break
            number = children.get(key) or next(child for name, child in children.items() if str(name) == key)
            if len(layout.variants(number)) > 1:
                raise MismatchError(
                    f"ranks saved different values under {'.'.join(map(str, path))!r}; use tensoryard.load"
                )
        return number

    def _pickled(self, value: Any, entry: int) -> io.BytesIO:
        """A value that tensoryard.save wrote, as torch expects to find it."""
        if not is_plain(value):
            whole = WholeState(self._index)
            value = whole.value(entry)
            whole.reads.run()
        torch.save(value, data := io.BytesIO())
        data.seek(0)
        return data
