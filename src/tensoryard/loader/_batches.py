"""Batches, and how a range of steps becomes some."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree

from tensoryard.format import Output, dtype_of, host_array
from tensoryard.image import Column
from tensoryard.loader._order import EpochOrder, Share
from tensoryard.table import Table
from tensoryard.transfer import Upload, upload
from tensoryard.transforms import Draws, Pipeline

# Small batches are made many at a time, since Python's cost is per call, and so is that of passing the GIL.
_CHUNK_BYTES = 24 << 20
_CHUNK_STEPS = 64


class Batch(dict[str, Any]):
    """A dict of columns. `ids` are the records' int64 ids, and `valid` is False where one is padding."""

    _ids: np.ndarray
    _valid: np.ndarray

    # Made on demand: a tensor costs as much as copying a small batch.
    @cached_property
    def ids(self) -> torch.Tensor:
        return torch.from_numpy(self._ids)

    @cached_property
    def valid(self) -> torch.Tensor:
        return torch.from_numpy(self._valid)

    def copy(self) -> Batch:
        return copy.copy(self)


def _unflatten(columns: Iterable[Any], context: tuple[list[str], dict[str, Any]]) -> Batch:
    batch = Batch(zip(context[0], columns))
    vars(batch).update(context[1])
    return batch


# Or torch's tree_map would take a batch for one leaf, where it looks inside a dict.
_pytree.register_pytree_node(
    Batch, lambda batch: (list(batch.values()), (list(batch), vars(batch))), _unflatten
)


# A batch on the host, with its copy to the device if one is under way.
Prepared = tuple[Batch, Upload | None]


@dataclass(frozen=True)
class Samples:
    """What an order ranges over: a table's records, or `indices` of them."""

    table: Table
    indices: np.ndarray | None
    by_id: np.ndarray | None  # The places of `indices` sorted by id, where neighbours should be near on disk.

    def __len__(self) -> int:
        return len(self.table if self.indices is None else self.indices)

    def at(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For places that an order gave: the places in the table or in `indices`, and the record ids."""
        places = places if self.by_id is None else self.by_id[places]
        return places, places if self.indices is None else self.indices[places]


@dataclass(frozen=True)
class EpochPlan:
    """All that a worker needs in order to make any of this rank's remaining batches."""

    samples: Samples
    order: EpochOrder
    share: Share
    pipeline: Pipeline
    purpose: tuple[int, int]  # Seed and epoch.
    output: Output
    device: torch.device | None
    record_bytes: int

    def tasks(self, steps: range) -> Iterator[Callable[[], list[Prepared]]]:
        sample_bytes = self.pipeline.sample_bytes(self.record_bytes)
        most = 1
        if sample_bytes is not None:  # Each sample also costs several arrays of int64 on the way.
            most = min(max(1, _CHUNK_BYTES // ((sample_bytes + 64) * self.share.batch_size)), _CHUNK_STEPS)
        start = steps.start
        while start < steps.stop:
            stop = min(start + min(most, max(start, 1)), steps.stop)  # Begin small: the first is awaited.
            yield partial(self._prepare, range(start, stop))
            start = stop

    def _prepare(self, steps: range) -> list[Prepared]:
        positions, valid = self.share.positions(steps)
        places, ids = self.samples.at(self.order.places(positions))
        columns = self.pipeline.columns(self.samples.table, ids, Draws(self.purpose, places), self.output)
        cuts = [
            slice(start, start + self.share.batch_size) for start in range(0, len(ids), self.share.batch_size)
        ]
        batches = [Batch() for _ in cuts]
        for name, column in columns.items():
            for batch, piece in zip(batches, _split(column, cuts)):
                batch[name] = piece
        for batch, cut in zip(batches, cuts):
            batch._ids, batch._valid = ids[cut], valid[cut]
        return [(batch, self._upload(batch, self.device) if self.device else None) for batch in batches]

    @staticmethod
    def _upload(batch: Batch, device: torch.device) -> Upload:
        tensors: list[torch.Tensor] = []
        _replace_tensors(batch, lambda tensor: tensors.append(tensor) or tensor)  # type: ignore[func-returns-value]
        if device.type == "cuda":  # Stacked columns were made in pinned memory, and stay where they are.
            tensors = [tensor.pin_memory() if tensor.is_cpu else tensor for tensor in tensors]
        return upload(tensors, device)


def _split(column: Column, cuts: Sequence[slice]) -> list[Column]:
    if len(cuts) == 1:
        return [column]
    if isinstance(column, list):
        return [column[cut] for cut in cuts]
    # Through NumPy, so that each batch has its own storage and version counter, as if made alone.
    array, as_tensor = host_array(column), dtype_of(column.dtype).tensor
    return [as_tensor(array[cut]) for cut in cuts]


def _replace_tensors(batch: Batch, replace: Callable[[torch.Tensor], torch.Tensor]) -> None:
    def replaced(value: Any) -> Any:
        if isinstance(value, list):
            return [replaced(item) for item in value]
        return replace(value) if isinstance(value, torch.Tensor) else value

    for name, column in batch.items():
        batch[name] = replaced(column)
    batch.ids, batch.valid = replace(batch.ids), replace(batch.valid)


def arrived(batch: Batch, transfer: Upload) -> Batch:
    on_device = iter(transfer.wait())
    _replace_tensors(batch, lambda _: next(on_device))
    return batch
