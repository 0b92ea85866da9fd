"""The loader, its iterators and its state."""

from __future__ import annotations

import operator
import os
import warnings
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

import numpy as np
import torch
import torch.distributed as dist
from xxhash import xxh3_64_hexdigest

from tensoryard.errors import MismatchError
from tensoryard.format import Output
from tensoryard.loader._batches import Batch, EpochPlan, Prepared, Samples, arrived
from tensoryard.loader._order import ORDER_VERSION, EpochOrder, OrderName, Segment, Share, run_length
from tensoryard.loader._portions import Portions
from tensoryard.loader._read_ahead import ReadAhead
from tensoryard.runtime import BufferPool, Prefetcher, resolve_device, usable_cores
from tensoryard.storage import Location, usable_memory
from tensoryard.table import Ids, Table, checked_ids
from tensoryard.table import open as open_table
from tensoryard.transforms import Pipeline, RecordMap, Transform

_MOST_DEFAULT_WORKERS = 16  # Each holds a batch in memory, and more would mostly wait for the GIL.


@dataclass
class _Progress:
    """How far an epoch has got. Its iterator counts here, so that the loader need not keep that alive."""

    epoch: int
    earlier: Sequence[Segment] = ()  # Steps taken before a resume.
    steps: int = 0  # Steps taken since.
    remaining: int | None = None  # None until an iterator takes this epoch on.
    exhausted: bool = False  # The iterator has raised StopIteration.

    def segments(self, global_batch: int) -> list[Segment]:
        """All steps taken, ending with a segment of `global_batch`, which may be empty."""
        if self.earlier and self.earlier[-1].global_batch == global_batch:
            return [*self.earlier[:-1], Segment(global_batch, self.earlier[-1].steps + self.steps)]
        return [*self.earlier, Segment(global_batch, self.steps)]


class Loader:
    """Batches of a table for one rank. docs/loader.md describes each argument.

    For one seed and one global batch size (`batch_size` times the ranks), the global batches are the same on
    any number of ranks and workers. Each new iterator starts the next epoch. Batches may be kept.
    """

    def __init__(
        self,
        table_or_path: Table | Location,
        batch_size: int,
        order: OrderName = "sequential",
        seed: int = 0,
        drop_last: bool = False,
        indices: Ids | None = None,
        fields: Iterable[str] | None = None,
        transforms: Mapping[str, Sequence[Transform]] | None = None,
        map: RecordMap | None = None,
        workers: int | None = None,
        device: torch.device | str | int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        read_ahead: int | None = None,
    ) -> None:
        if order not in get_args(OrderName):
            raise ValueError(f"order must be one of {get_args(OrderName)}; got {order!r}")
        self._order, self._seed, self._drop_last = order, _integer("seed", seed), bool(drop_last)
        self._batch_size = _integer("batch_size", batch_size, least=1)
        self._workers = _default_workers() if workers is None else _integer("workers", workers, least=0)
        self._rank, self._world_size = _rank_and_world_size(rank, world_size)
        self._global_batch = self._batch_size * self._world_size
        table = table_or_path if isinstance(table_or_path, Table) else open_table(table_or_path)
        ids = None if indices is None else checked_ids(indices, len(table), from_end=False)
        by_id = np.argsort(ids, kind="stable") if ids is not None and order == "quasi_random" else None
        self._samples = Samples(table, ids, by_id)
        self._summary = table._records.summary()
        self._pipeline = Pipeline(table, fields, transforms, map)
        self._record_bytes = self._summary.content_bytes // max(self._summary.records, 1)
        strips = [strip for name, field in self._pipeline.schema.items() for strip in field._strips(name)]
        memory = usable_memory()
        budget = (
            memory // 4 // _local_ranks() if read_ahead is None else _integer("read_ahead", read_ahead, 0)
        )
        self._portions = Portions(self._samples, strips, self._record_bytes, memory, budget)
        if order == "random" and self._portions.remote:
            warnings.warn(
                'order="random" makes S3 requests for every sample; order="quasi_random" mixes nearly as '
                "well, and reads whole runs of neighbours",
                stacklevel=2,
            )
        self._device = _checked_device(device)
        pinned = self._device is not None and self._device.type == "cuda"
        self._output = Output(BufferPool(pinned, self._device or "cpu").take)
        self._progress = _Progress(0)
        self._resumed: _Progress | None = None  # The rest of an epoch that an iterator has taken on.

    def __len__(self) -> int:
        return self._share(0).steps

    @property
    def epoch(self) -> int:
        """The epoch in progress or, between epochs, the one that the next iterator will serve."""
        return self._progress.epoch + self._progress.exhausted

    def set_epoch(self, epoch: int) -> None:
        """Make the next iterator serve `epoch`. A position just loaded for that epoch is kept."""
        epoch = _integer("epoch", epoch, least=0)
        if self._progress.remaining is not None or epoch != self._progress.epoch:
            self._progress = _Progress(epoch)

    def __iter__(self) -> Iterator[Batch]:
        if self._resumed is not None and self._resumed.remaining:
            warnings.warn(
                f"the iterator that resumed epoch {self._resumed.epoch} was dropped with "
                f"{self._resumed.remaining} steps left, and a new one starts an epoch from its beginning",
                stacklevel=2,
            )
        if self._progress.remaining is not None:
            self._progress = _Progress(self._progress.epoch + 1)
        progress = self._progress
        self._resumed = progress if progress.earlier else None
        return _Iterator(self._plan(progress), self._portions, progress, self._workers)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed out so far, as JSON values that are equal on all ranks."""
        progress = self._progress
        if progress.remaining == 0:
            progress = _Progress(progress.epoch + 1)
        segments = [list(segment) for segment in progress.segments(self._global_batch) if segment.steps]
        return {"version": ORDER_VERSION, **self._identity, "epoch": progress.epoch, "segments": segments}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iterator go on from `state`, which may come from another world or batch size."""
        try:
            if state["version"] != ORDER_VERSION:
                raise MismatchError(
                    f"the state has version {state['version']}, and this release knows {ORDER_VERSION}; "
                    "upgrade tensoryard"
                )
            for key, ours in self._identity.items():
                if state[key] != ours:
                    raise MismatchError(
                        f"the state has {key}={state[key]!r} and the loader has {key}={ours!r}; "
                        f"make the loader with the same {key} to resume"
                    )
            epoch = _integer("epoch", state["epoch"], least=0)
            segments = [
                Segment(*(_integer("segment", n, least=1) for n in pair)) for pair in state["segments"]
            ]
        except (LookupError, TypeError) as error:
            raise MismatchError(f"this is not a loader's state ({error!r})") from None
        if segments and _taken(segments) >= len(self._samples):
            raise MismatchError(
                f"the state has taken {_taken(segments)} of only {len(self._samples)} samples"
            )
        self._progress, self._resumed = _Progress(epoch, segments), None

    @cached_property
    def _identity(self) -> dict[str, Any]:
        indices = self._samples.indices
        return {
            "records": f"{self._summary.records}:{self._summary.digest:016x}",
            "indices": None if indices is None else f"{len(indices)}:{xxh3_64_hexdigest(indices.data)}",
            "order": self._order,
            "seed": self._seed,
        }

    def _share(self, taken: int) -> Share:
        return Share(
            len(self._samples), taken, self._batch_size, self._rank, self._world_size, self._drop_last
        )

    def _plan(self, progress: _Progress) -> EpochPlan:
        size, segments = len(self._samples), progress.segments(self._global_batch)
        run = run_length(size, size * self._record_bytes)
        order = EpochOrder(self._order, size, run, self._seed, progress.epoch, segments)
        return EpochPlan(
            self._samples,
            order,
            self._share(_taken(segments)),
            self._pipeline,
            (self._seed, progress.epoch),
            self._output,
            self._device,
            self._record_bytes,
        )


class _Iterator:
    def __init__(self, plan: EpochPlan, portions: Portions, progress: _Progress, workers: int) -> None:
        self._progress = progress
        self._ready: deque[Prepared] = deque()
        self._failed = False
        self._read_ahead = ReadAhead(plan, portions.of(plan), workers)
        self._prefetcher = Prefetcher(self._read_ahead, workers)
        # The reader has to stop first, since the workers may be waiting for it.
        self._stop_reading = weakref.finalize(self, self._read_ahead.reader.close)
        progress.remaining = plan.share.steps

    def __iter__(self) -> _Iterator:
        return self

    def __next__(self) -> Batch:
        progress = self._progress
        if not progress.remaining:
            self._stop_reading()
            self._prefetcher.close()
            progress.exhausted = True
            raise StopIteration
        if not self._ready:
            self._refill()
        batch, copy = self._ready.popleft()
        if copy is not None:
            batch = arrived(batch, copy)
        progress.steps += 1
        progress.remaining -= 1
        return batch

    def _refill(self) -> None:
        if self._failed:  # Going on would silently skip the batch that failed.
            raise RuntimeError(
                "this iterator has failed; to try that batch again, call "
                "loader.load_state_dict(loader.state_dict()) and make a new one"
            )
        self._failed = True
        try:
            self._ready.extend(self._prefetcher.take())
        except StopIteration as error:  # It would look like the end of the epoch.
            raise RuntimeError("a transform or map raised StopIteration") from error
        self._read_ahead.advance(self._progress.steps + len(self._ready))
        self._prefetcher.fill()
        self._failed = False


def _taken(segments: Sequence[Segment]) -> int:
    return sum(global_batch * steps for global_batch, steps in segments)


def _integer(name: str, value: Any, least: int | None = None) -> int:
    if not hasattr(value, "__index__") or (least is not None and value < least):
        raise ValueError(
            f"{name} must be an integer{'' if least is None else f' from {least} up'}; got {value!r}"
        )
    return operator.index(value)


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _default_workers() -> int:
    return min(max(1, usable_cores() // _local_ranks()), _MOST_DEFAULT_WORKERS)


def _rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        if dist.is_available() and dist.is_initialized():
            return dist.get_rank(), dist.get_world_size()
        if int(os.environ.get("WORLD_SIZE") or 1) > 1:
            raise ValueError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but there is no process group, so every rank "
                "would load the same samples; call init_process_group first, or pass rank and world_size"
            )
        return 0, 1
    if rank is None and world_size == 1:
        return 0, 1
    if rank is None or world_size is None:
        raise ValueError(f"pass both rank and world_size, or neither; got {rank} and {world_size}")
    rank, world_size = _integer("rank", rank, least=0), _integer("world_size", world_size, least=1)
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size; got {rank} and {world_size}")
    return rank, world_size


def _checked_device(device: torch.device | str | int | None) -> torch.device | None:
    """The device to copy batches to, or None if they stay on the host."""
    if device is None or torch.device(device).type == "cpu":
        return None
    if torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device={device!r}, but torch finds no CUDA device; pass device=None")
    return resolve_device(device)
