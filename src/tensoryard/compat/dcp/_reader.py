"""The reader for dcp.load."""

from __future__ import annotations

import dataclasses
import io
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.futures import Future

from tensoryard.checkpoint import (
    KIND,
    ROOT,
    Index,
    Reads,
    Variant,
    WholeState,
    is_plain,
    new_tensor,
    origin,
    read_index,
    shard_of,
)
from tensoryard.compat.dcp._common import AtPath, done
from tensoryard.errors import MismatchError
from tensoryard.format import KeyPath, from_tree, read_manifest
from tensoryard.storage import Location


class _Skeleton(WholeState):
    """The state with a stand-in for each stored tensor, for torch to flatten by its own rules."""

    def __init__(self, index: Index) -> None:
        super().__init__(index)
        self.stored: dict[int, tuple[str, int]] = {}  # By the stand-in's id: the kind, the tensor's number.

    def variant(self, number: int) -> Variant:
        return self.layout.variants(number)[0]  # Ranks' values may differ where torch asks for none.

    def leaf(self, number: int, variant: Variant) -> Any:
        kind, detail = variant.kind, variant.detail
        if kind not in ("tensor", "buffer", "moment", "opaque", "ndarray"):
            return super().leaf(number, variant)
        stand_in = np.empty(0) if kind == "ndarray" else torch.empty(0)
        self.stored[id(stand_in)] = kind, detail
        return stand_in


class StorageReader(AtPath, dcp.StorageReader):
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
        return done(None)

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
