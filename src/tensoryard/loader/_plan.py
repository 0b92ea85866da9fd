"""How a range of steps becomes batches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from tensoryard.format import Blocks, Output
from tensoryard.loader._batch import Batch, labelled, map_tensors
from tensoryard.loader.orders import Epoch, Order, Share
from tensoryard.table import Reader
from tensoryard.transfer import Upload, upload
from tensoryard.transforms import Draws, Pipeline

# Small batches are made many at a time, since Python's cost is per call, and so is that of passing the GIL.
_CHUNK_BYTES = 24 << 20
_CHUNK_STEPS = 64


class Prepared(NamedTuple):
    """A batch on the host, with its copy to the device if one is under way."""

    batch: Batch
    upload: Upload | None

    def arrived(self) -> Batch:
        if self.upload is None:
            return self.batch
        on_device = iter(self.upload.wait())
        return map_tensors(self.batch, lambda _: next(on_device))


@dataclass(frozen=True)
class EpochPlan:
    """All that a worker needs in order to make any of this rank's remaining batches."""

    reader: Reader
    indices: np.ndarray | None
    record_bytes: int
    order: Order
    epoch: Epoch
    share: Share
    pipeline: Pipeline
    seed: int
    output: Output
    device: torch.device | None

    def ids_at(self, places: np.ndarray) -> np.ndarray:
        return places if self.indices is None else self.indices[places]

    def chunks(self, steps: range) -> Iterator[range]:
        """`steps`, cut into those that one worker makes at a time."""
        sample_bytes, most = self.pipeline.sample_bytes(self.record_bytes), 1
        if sample_bytes is not None:  # Each sample also costs several arrays of int64 on the way.
            most = min(max(1, _CHUNK_BYTES // ((sample_bytes + 64) * self.share.batch_size)), _CHUNK_STEPS)
        start = steps.start
        while start < steps.stop:
            stop = min(start + min(most, max(start, 1)), steps.stop)  # Begin small: the first is awaited.
            yield range(start, stop)
            start = stop

    def make(self, steps: range, blocks: Blocks | None) -> list[Prepared]:
        positions, valid = self.share.positions(steps)
        picks = self.order.pick(self.epoch, positions)
        ids, draws = self.ids_at(picks.places), Draws((self.seed, self.epoch.number), picks.keys)
        labels = {**self.order.labels(ids), "valid": valid}
        planned = self.pipeline.plan(self.reader.lazy_columns(self.pipeline.fields, ids, blocks), ids, draws)
        size, prepared = self.share.batch_size, []
        for step, columns in enumerate(planned.batches(slice(None), size, self.output)):
            rows = slice(step * size, (step + 1) * size)
            own_labels = {name: values[rows] for name, values in labels.items()}
            batch = labelled(columns, own_labels)
            if self.pipeline.batch_steps:
                batch = labelled(self.pipeline.finish(batch, ids[rows], draws[rows], self.output), own_labels)
            prepared.append(Prepared(batch, None if self.device is None else _upload(batch, self.device)))
        return prepared


def _upload(batch: Batch, device: torch.device) -> Upload:
    tensors: list[torch.Tensor] = []
    map_tensors(batch, lambda tensor: tensors.append(tensor) or tensor)  # type: ignore[func-returns-value]
    if device.type == "cuda":  # Stacked columns were made in pinned memory, and stay where they are.
        tensors = [tensor.pin_memory() if tensor.is_cpu else tensor for tensor in tensors]
    return upload(tensors, device)
