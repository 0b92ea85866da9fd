"""How a range of steps becomes batches.

Python's cost is per call, and holds the GIL. So the records are found and the draws are made for a whole
group of steps at once, and a worker then makes a chunk of that group: one large batch, or many small ones.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from tensoryard.format import Output
from tensoryard.loader._batch import Batch, labelled
from tensoryard.loader.orders import Epoch, Order, Share
from tensoryard.runtime import Claim
from tensoryard.table import Reader
from tensoryard.text import add_model_arguments
from tensoryard.transforms import Draws, Pipeline, Plan

_CHUNK_BYTES, _CHUNK_STEPS = 24 << 20, 64
_LEAST_CHUNK_SAMPLES = 96  # For these a chunk may take three times the bytes.
# A chunk holds the GIL about as long as two photos take to make. So that all workers together hold it no
# more than half of the time, a chunk has this many samples for each worker.
_SAMPLES_FOR_A_WORKER = 4
_GROUP_SAMPLES = 16384
# One worker finds a group's records. It checks them only the first time, so later it can take more.
_GROUP_BYTES, _WARM_GROUP_BYTES = 256 << 20, 1 << 30
_GROUP_BYTES_FOR_A_WORKER = 12 << 20  # Many workers take more at once, so that they seldom wait for the GIL.
_WORKERS_FOR_A_GROUP = 10  # So many make photos as fast as one checks them for the first time.
_WARM_GROWTH, _COLD_GROWTH = 63, 7  # Of the first groups. Records that need no reading are found far sooner.
_USEFUL_WORKERS = 16  # Copies and Python steps gain nothing from more.


def default_workers(pipeline: Pipeline, record_bytes: int, batch_size: int, cores: int, memory: int) -> int:
    """One for each core. Many help only to decode images, and then their chunks must fit in `memory`."""
    sample_bytes, fitting = pipeline.sample_bytes(record_bytes), 0
    if sample_bytes is not None and pipeline.decodes_files:
        fitting = memory // max(batch_size * sample_bytes, 3 * _CHUNK_BYTES)
    return max(1, min(cores, max(fitting, _USEFUL_WORKERS)))


class Samples(NamedTuple):
    """The samples of consecutive steps."""

    ids: np.ndarray  # In the table.
    draws: Draws
    labels: dict[str, np.ndarray]  # What become the attributes of their batches.
    records: np.ndarray  # The ids to read, in a row for each sample: its own, and then its partners'.

    def cut(self, rows: slice) -> Samples:
        labels = {name: values[rows] for name, values in self.labels.items()}
        return Samples(self.ids[rows], self.draws[rows], labels, self.records[rows])


@dataclass(frozen=True)
class EpochPlan:
    """All that is needed to make any of this rank's remaining batches."""

    reader: Reader
    indices: np.ndarray | None
    record_bytes: int
    order: Order
    epoch: Epoch
    share: Share
    pipeline: Pipeline
    seed: int
    buffers: Claim
    device: torch.device | None
    workers: int
    chunk_memory: int  # For the chunks of all workers.
    group_memory: int  # For the records of the group in use and of all groups ahead.

    @property
    def output(self) -> Output:
        return Output(self.buffers.take)

    def ids_at(self, places: np.ndarray) -> np.ndarray:
        return places if self.indices is None else self.indices[places]

    def samples(self, steps: range) -> Samples:
        positions, valid = self.share.positions(steps)
        picks = self.order.pick(self.epoch, positions)
        ids, draws = self.ids_at(picks.places), Draws((self.seed, self.epoch.number), picks.keys)
        records = ids[:, None]
        if count := self.pipeline.partners:
            uniform = Draws((self.seed, self.epoch.number, "partners"), positions).uniform(count).T
            records = np.hstack([records, self.ids_at(self.order.partners(self.epoch, positions, uniform))])
        return Samples(ids, draws, {**self.order.labels(ids), "valid": valid}, records)

    def group_bytes(self, warm: bool) -> int:
        """How many bytes of records a group may have. At least two groups fit in `group_memory`."""
        cold_bytes = max(_GROUP_BYTES, self.workers * _GROUP_BYTES_FOR_A_WORKER)
        return min(_WARM_GROUP_BYTES if warm else cold_bytes, self.group_memory // 2)

    def groups_ahead(self, group_bytes: int) -> int:
        """How many groups to prepare beyond the one in use: what the workers need, as far as they fit."""
        fitting = self.group_memory // max(group_bytes, 1)
        return max(1, min(self.workers // _WORKERS_FOR_A_GROUP, fitting - 1))

    def groups(self, steps: range, most_bytes: int, warm: bool) -> Iterator[range]:
        """Whole chunks, of up to `most_bytes` of records if that is more than one."""
        strips = self.reader.strips(self.pipeline.fields)
        if sum(strip.cell_bytes or 0 for strip in strips) > self.record_bytes:
            most_bytes = 0  # The view computes its cells as they are found, which workers should share.
        samples = min(most_bytes // max(self.record_bytes * (1 + self.pipeline.partners), 1), _GROUP_SAMPLES)
        chunks = max(1, samples // self.share.batch_size // self._chunk_steps)
        growth = _WARM_GROWTH if warm else _COLD_GROWTH
        for stretch in self.share.stretches(steps):
            yield from _cut(stretch, chunks * self._chunk_steps, growth)

    @property
    def worker_samples(self) -> int:
        """How many samples it takes to keep one worker busy."""
        mean = self.share.mean_batch_size
        return max(mean, min(self._chunk_steps * mean, _SAMPLES_FOR_A_WORKER * self.workers))

    def chunks(self, group: range) -> Iterator[range]:
        return _cut(group, self._chunk_steps, growth=1)

    @cached_property
    def _chunk_steps(self) -> int:
        sample_bytes = self.pipeline.sample_bytes(self.record_bytes)
        if sample_bytes is None:
            return 1
        decoded_bytes = sum(field.decoded_bytes or 0 for field in self.pipeline.fields.values())
        sample_bytes = max(sample_bytes, decoded_bytes)
        # Each sample also costs several arrays of int64 on the way.
        fitting = _CHUNK_BYTES // (sample_bytes + 64)
        samples = max(fitting, min(3 * fitting, _LEAST_CHUNK_SAMPLES))
        affordable = self.chunk_memory // (max(self.workers, 1) * (sample_bytes + 64))
        samples = max(samples, min(_SAMPLES_FOR_A_WORKER * self.workers, affordable))
        return min(max(1, samples // self.share.batch_size), _CHUNK_STEPS)


def _cut(steps: range, most: int, growth: int) -> Iterator[range]:
    """Pieces of up to `most` steps. Those at an iterator's start are small, since the first is awaited."""
    start = steps.start
    while start < steps.stop:
        stop = min(start + min(most, max(growth * start, 1)), steps.stop)
        yield range(start, stop)
        start = stop


class Group:
    """Samples whose draws are made. The time of each step is added to `seconds`."""

    def __init__(self, planned: Plan, samples: Samples, seconds: list[float]) -> None:
        self._planned, self._samples, self._seconds = planned, samples, seconds
        # Cut here in one loop, which costs far less than after each render.
        size = planned.batch_size
        self._labels = [
            {name: values[start : start + size] for name, values in samples.labels.items()}
            for start in range(0, len(samples.ids), size)
        ]

    def make_batches(self, rows: slice) -> list[Batch]:
        planned, samples, batches = self._planned, self._samples, []
        pipeline, size = planned.pipeline, planned.batch_size
        for step, columns in enumerate(planned.batches(rows, self._seconds), rows.start // size):
            batch = labelled(columns, self._labels[step])
            if pipeline.batch_steps:
                own = slice(step * size, (step + 1) * size)
                finished = pipeline.finish(
                    batch, samples.ids[own], samples.draws[own], planned.output, self._seconds
                )
                batch = labelled(finished, self._labels[step])
            add_model_arguments(batch)
            batches.append(batch)
        return batches
