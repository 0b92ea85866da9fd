"""The loader: its arguments, and its face to training loops."""

from __future__ import annotations

import inspect
import sys
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_hexdigest

from tensoryard.conversion import converted, converted_for_batches
from tensoryard.fields import LazyColumn, Schema
from tensoryard.loader._adapters import load_adapters
from tensoryard.loader._arguments import (
    check_budgeted_field,
    checked_batch_size,
    checked_device,
    checked_drop_last,
    checked_pad,
    integer,
    rank_and_world_size,
)
from tensoryard.loader._iterator import LoaderIterator
from tensoryard.loader._plan import EpochPlan, default_workers
from tensoryard.loader._prefetch import Prefetcher
from tensoryard.loader._processes import Processes
from tensoryard.loader._progress import Phase, Progress, Tracker
from tensoryard.loader._rank_check import RankCheck, Settings, has_other_ranks
from tensoryard.loader._read_ahead import ReadAhead
from tensoryard.loader._sampler import Sampler
from tensoryard.loader._state import resumed, state_of
from tensoryard.loader._stats import Stats
from tensoryard.loader.orders import (
    Dataset,
    Grouped,
    Keys,
    Numbers,
    Order,
    OrderName,
    Sampling,
    Share,
    order_of,
)
from tensoryard.runtime import BufferPool, Claim, local_ranks, rank_cores, usable_memory
from tensoryard.storage import Location
from tensoryard.table import Ids, Table, checked_ids, reader_of
from tensoryard.table import open as open_table
from tensoryard.transfer import pool_for
from tensoryard.transforms import ColumnTransforms, Pipeline, RecordMap, Step

_RECORDS_CHECKED = 32  # For the mistakes that only the data shows.

# The loaders of one device share their buffers, so one that is rebuilt each epoch need not pin new ones.
_pools: weakref.WeakValueDictionary[torch.device | None, BufferPool] = weakref.WeakValueDictionary()


class Loader:
    """Batches of a table for one rank.

        loader = ty.Loader("animals", 64, order="random", transforms={"image": [ty.RandomResizedCrop(224)]})
        for epoch in range(loader.epoch, 90):
            loader.set_epoch(epoch)
            for batch in loader:
                train(batch["image"], batch["label"])

    For one seed and one global batch size (`batch_size` times the ranks), the global batches are the same on
    any number of ranks and workers, and a resume from `state_dict` loses and repeats no sample. Every rank
    takes `len(loader)` steps. Each iterator starts the next epoch.

    Args:
        table_or_path: A table, a view, a `ty.mix`, or a table's path.
        batch_size: Samples in a batch of this rank. With a `budget` it is the most, and may be None.
        order: "sequential", "random", or "quasi_random" for tables on S3 or larger than memory.
        seed: Of the order and of all random transforms. It is the same on all ranks.
        drop_last: Leave out a last global batch that is not full.
        indices: The record ids to load; they may repeat. By default all.
        fields: The fields to load. By default all.
        transforms: A list of steps for each column. A plain function gets one sample's value.
        map: `map(record, rng) -> record`, for each sample after its transforms.
        workers: How many make batches; with 0, your own thread does. By default this rank's share of the
            cores; over 16 only if they decode images, and their batches fit in an eighth of the memory.
        device: Where every tensor goes. CUDA copies run ahead, on a side stream.
        rank, world_size: By default those of the process group, whose ranks must then all run this loader.
            `world_size=1` is for one rank that loads all samples.
        read_ahead: The most bytes read ahead. By default this rank's share of a quarter of the memory.
        batch_transforms: Steps for whole batches, which run last. A function is `f(batch, rng) -> batch`.
        processes: By default the workers are threads for native steps, and for Python steps processes that
            each iterator forks. 0 asks for threads, and a number for that many processes that last.
        id_columns: Also put "ids" and "valid" into the dict, where a framework cannot lose them.
        pad: Repeat a few samples, which `batch.valid` marks, so that all ranks' last batches have one size.
            Random orders always do. By default the sequential order does not, and its last batches differ.
        weights: One for each sample. An epoch then draws as many samples as there are, with replacement.
        repeats: A global batch holds each of its samples this many times. An epoch keeps its length.
        bucket_by: A variable array's name, or a number for each sample. A global batch gets similar ones.
        budget: A rank's batch holds as many samples as keep count times longest, by `bucket_by`, within it.
        group_by: A field's name, or a key for each sample. Each global batch has one key.

    Of the arguments, only `transforms` may be assigned later.
    """

    workers: int
    processes: int
    batch_sampler = None  # Lightning reads this of whatever has a sampler.

    def __init__(
        self,
        table_or_path: Table | Dataset | Location,
        batch_size: int | None = None,
        order: OrderName = "sequential",
        seed: int = 0,
        drop_last: bool = False,
        indices: Ids | None = None,
        fields: Iterable[str] | None = None,
        transforms: ColumnTransforms | None = None,
        map: RecordMap | None = None,
        workers: int | None = None,
        device: torch.device | str | int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        read_ahead: int | None = None,
        batch_transforms: Sequence[Step] = (),
        processes: int | None = None,
        id_columns: bool = False,
        pad: bool | None = None,
        weights: Numbers | None = None,
        repeats: int = 1,
        bucket_by: str | Numbers | None = None,
        budget: float | None = None,
        group_by: str | Keys | None = None,
    ) -> None:
        self.seed, self.id_columns = integer("seed", seed), bool(id_columns)
        self.batch_size = checked_batch_size(batch_size, budget)
        self.drop_last = checked_drop_last(drop_last, budget)
        self._budgeted_field = bucket_by if budget is not None and isinstance(bucket_by, str) else None
        self.device = checked_device(device)
        self.rank, self.world_size = rank_and_world_size(rank, world_size)
        # The group's ranks as the loader found them, unless it was given its own.
        self._group_ranks = (self.rank, self.world_size) if world_size is None else None
        self._given_processes = None if processes is None else integer("processes", processes, least=0)
        self._given_workers = None if workers is None else integer("workers", workers, least=0)
        self._memory = usable_memory()
        self._batch_memory = self._memory // 8 // local_ranks()
        self._group_memory = self._memory // 16 // local_ranks()
        read_ahead = self._memory // 4 // local_ranks() if read_ahead is None else read_ahead
        self.read_ahead = integer("read_ahead", read_ahead, least=0)

        data = table_or_path if isinstance(table_or_path, Table | Dataset) else open_table(table_or_path)
        self.table = data.table if isinstance(data, Dataset) else data
        self._reader = reader_of(self.table)
        self._summary = self._reader.summary()
        self._record_bytes = self._summary.content_bytes // max(self._summary.records, 1)
        self._indices = None if indices is None else checked_ids(indices, len(self.table), from_end=False)
        self._fields = fields if fields is None or isinstance(fields, str) else list(fields)
        self._map, self._batch_transforms = map, converted_for_batches(batch_transforms)
        pipeline, repeats = self._pipeline_of(transforms), integer("repeats", repeats, least=1)
        self._shapes = self._shapes_of(pipeline)
        sampling = Sampling(
            weights, repeats if repeats > 1 else None, bucket_by, budget, group_by, self._shapes
        )
        self._dataset, self._order_name = data if isinstance(data, Dataset) else None, order
        if not isinstance(data, Dataset):
            chosen = order_of(order, self.seed, data, self._indices, sampling)
        elif indices is not None:
            raise ValueError("a mixture has its own order, and takes no indices")
        elif sampling.given:
            raise ValueError(
                f"a mixture has its own order, and takes no {sampling.given[-1]}; load a ty.concat of its "
                "sources instead, in which a source counts more if it is listed several times"
            )
        else:
            chosen = self._order_of(data)
        self.pad = checked_pad(pad, order)
        # Any batch size above this gives the same single step, and would only make arrays larger.
        self._step_size = min(self.batch_size or sys.maxsize, chosen.size * repeats + 1)
        self.has_one_batch_size = not isinstance(chosen, Grouped)
        if order == "random" and repeats == 1 and any(each.parts.remote for each in self._reader.sources()):
            warnings.warn(
                'order="random" makes S3 requests for every sample; order="quasi_random" mixes nearly as '
                "well, and reads whole runs of neighbours",
                stacklevel=2,
            )
        self._split(chosen)

        self._pool = _pools.setdefault(self.device, pool_for(self.device))
        self._use(pipeline, transforms)
        self._made = True
        load_adapters()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_made" in vars(self):
            raise AttributeError(
                f"a loader's {name} cannot be changed; make a new loader, and pass it this one's state_dict()"
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_processes": None, "_settings": None}

    def __len__(self) -> int:
        """The steps of a whole epoch."""
        return self._tracker.whole_share.steps

    def __iter__(self) -> LoaderIterator:
        check_ranks = self._check_ranks if self._has_peers() else None
        prefetch = partial(self._prefetch, self._pipeline, self.processes, self._stats)
        uploads = self.device is not None
        return LoaderIterator(self._tracker, prefetch, check_ranks, self._stats, self.id_columns, uploads)

    @property
    def transforms(self) -> ColumnTransforms | None:
        """Assign to this to change the steps from the next iterator on, as progressive resizing does."""
        return self._transforms

    @transforms.setter
    def transforms(self, transforms: ColumnTransforms | None) -> None:
        pipeline = self._pipeline_of(transforms)
        if not np.array_equal(self._shapes_of(pipeline), self._shapes):  # type: ignore[arg-type]
            raise ValueError(
                "these transforms put the records into other buckets, which changes the batches; make a new "
                "loader, and call its set_epoch"
            )
        self._use(pipeline, transforms)

    @property
    def num_samples(self) -> int:
        """The samples of an epoch over all ranks, before `drop_last` and padding."""
        return self._tracker.whole_share.size

    @property
    def epoch(self) -> int:
        """The epoch in progress or, between epochs, the one that the next iterator will serve."""
        current = self._tracker.current
        return current.start.number + (current.phase is Phase.FINISHED)

    @property
    def sampler(self) -> Sampler:
        """For code that was written for a DataLoader, and calls `loader.sampler.set_epoch`."""
        return Sampler(self._tracker, partial(self._plan, self._pipeline))

    def set_epoch(self, epoch: int) -> None:
        """Make the next iterator serve `epoch`. A position that was loaded for that epoch is kept."""
        self._tracker.set_epoch(integer("epoch", epoch, least=0))

    def skip(self, steps: int) -> None:
        """Make the next iterator start `steps` later, in constant time. They may reach into later epochs."""
        self._tracker.skip(integer("steps", steps, least=0))

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed out so far, as JSON values that are equal on all ranks."""
        current = self._tracker.current
        return state_of(self._identity(current.order), current.order, current.position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iterator go on from `state`, which may come from another world or batch size."""
        self._tracker.load(*resumed(state, self._identity(self._order), self._order))

    def stats(self) -> dict[str, Any]:
        """Where the time has gone, since the loader was made or `transforms` was assigned.

        "wait_seconds" is how long the training loop waited for batches, and "samples" how many it got.
        "steps" has a dict for each step: its "column" and "name", its "seconds" summed over the workers, and
        whether it is "native". Native image steps run inside their column's "decode".
        """
        return self._stats.as_dict()

    def _order_of(self, dataset: Dataset) -> Order:
        multiple = (self.batch_size or 1) * self.world_size if self.drop_last else 1
        return dataset.order(self._order_name, self.seed, multiple)

    def _split(self, order: Order) -> None:
        """Give this rank its share of `order`, from the beginning."""
        share = Share(order.size, 0, self._step_size, self.rank, self.world_size, self.drop_last, self.pad)
        share = order.share(share, self.batch_size)
        share.check_steps()
        self._order, self._tracker = order, Tracker(order, share)
        self._settings: Settings | None = None
        self._has_peers()

    def _has_peers(self) -> bool:
        """Whether other ranks must run this loader too."""
        if self._group_ranks is None:
            return False
        if self._group_ranks != (now := rank_and_world_size(None, None)):
            raise ValueError(
                f"this loader was made {'before the' if self._group_ranks[1] == 1 else 'in another'} process "
                f"group, as rank {self._group_ranks[0]} of {self._group_ranks[1]}, and runs as rank {now[0]} "
                f"of {now[1]}, so samples would be repeated or lost; make it after init_process_group (under "
                "Lightning, in train_dataloader), or pass world_size=1 if this rank is to load all samples"
            )
        if not has_other_ranks():
            return False
        if self._settings is None:
            sizes = {"batch_size": self.batch_size, "drop_last": self.drop_last, "pad": self.pad}
            self._settings = Settings({**self._records_identity, **self._order.settings(), **sizes})
        return True

    def _check_ranks(self, progress: Progress) -> RankCheck:
        assert self._settings is not None
        start = state_of({}, progress.order, progress.start)
        if self._order_name == "sequential" and self._dataset is None:  # All of its epochs are split alike.
            del start["epoch"]
        return RankCheck(self._settings, start)

    def _identity(self, order: Order) -> dict[str, Any]:
        return {**self._records_identity, **order.identity()}

    @cached_property
    def _records_identity(self) -> dict[str, Any]:
        if self._dataset is not None:  # Its order knows its records.
            return {}
        indices = self._indices
        return {
            "records": f"{self._summary.records}:{self._summary.digest:016x}",
            "indices": None if indices is None else f"{len(indices)}:{xxh3_64_hexdigest(indices.data)}",
        }

    def _plan(self, pipeline: Pipeline, progress: Progress) -> EpochPlan:
        return EpochPlan(
            self._reader,
            self._indices,
            self._record_bytes,
            progress.order,
            progress.start.after(0, progress.share.global_batch),
            progress.share,
            pipeline,
            self.seed,
            self._buffers,
            self.device,
            self.workers,
            self._batch_memory,
            self._group_memory,
        )

    def _pipeline_of(self, transforms: ColumnTransforms | None) -> Pipeline:
        # Threads share the global generators, and so cannot seed them.
        seed_globals = self._given_processes != 0 or self._given_workers == 0
        steps = converted(transforms, self.table, self._fields)
        pipeline = Pipeline(
            self._reader.schema, self._fields, steps, self._map, self._batch_transforms, seed_globals
        )
        pipeline.check_records(self._first_records)
        if self._budgeted_field is not None:
            check_budgeted_field(pipeline, self._budgeted_field)
        return pipeline

    def _shapes_of(self, pipeline: Pipeline) -> np.ndarray | None:
        if pipeline.grouping is None:
            return None
        return pipeline.grouping.groups_of(self._reader.sizes(pipeline.grouping.field))

    def _use(self, pipeline: Pipeline, transforms: ColumnTransforms | None) -> None:
        workers, processes = self._workers_for(pipeline)
        self._pipeline, self._transforms = pipeline, transforms
        vars(self).update(workers=workers, processes=processes)
        self._stats = Stats(pipeline.steps, python_on_threads=pipeline.runs_python and not processes)
        self._processes: Processes | None = None
        self._buffers = Claim(self._pool)

    def _first_records(self, fields: Schema) -> dict[str, LazyColumn]:
        ids = np.arange(min(len(self.table), _RECORDS_CHECKED)) if self._indices is None else self._indices
        return self._reader.lazy_columns(fields, ids[:_RECORDS_CHECKED])

    def _workers_for(self, pipeline: Pipeline) -> tuple[int, int]:
        """The numbers of workers and of processes."""
        workers, processes = self._given_workers, self._given_processes
        if workers is None:
            batch_size = self.batch_size or self._tracker.whole_share.mean_batch_size
            workers = default_workers(
                pipeline, self._record_bytes, batch_size, rank_cores(), self._batch_memory
            )
        if processes is None:
            holds_gil = pipeline.runs_python or any(f.leaf.holds_gil for f in pipeline.fields.values())
            processes = workers if holds_gil else 0
        if processes and sys.platform != "linux":
            raise ValueError("worker processes need Linux; pass processes=0, and threads make the batches")
        return workers, processes

    def _processes_for(self, pipeline: Pipeline, count: int, steps: int) -> Processes | None:
        if not count or not steps:
            return None
        if self._given_processes is None:  # Forked anew, so that steps see what the program has changed.
            return Processes(min(count, steps), pipeline, self._step_size, lasting=False)
        kept = self._processes if pipeline is self._pipeline else None
        if kept and kept.available:
            return kept
        processes = Processes(count, pipeline, self._step_size, lasting=True)
        if pipeline is self._pipeline and not (kept and kept.in_use):
            self._processes = processes
        return processes

    def _prefetch(self, pipeline: Pipeline, count: int, stats: Stats, progress: Progress) -> Prefetcher:
        plan = self._plan(pipeline, progress)
        processes = self._processes_for(pipeline, count, progress.share.steps)
        threads = self.workers if processes is None else processes.channels
        reads = ReadAhead(plan, self.read_ahead, self._memory, threads).reads()
        return Prefetcher(plan, reads, threads, processes, stats)


def assign_ranks(loader: Loader, rank: int, world_size: int) -> None:
    """For a framework that knows the data-parallel ranks. A loader that was given its own keeps them."""
    ranks, group_ranks = rank_and_world_size(rank, world_size), rank_and_world_size(None, None)
    if loader._group_ranks is None:
        return
    loader._group_ranks = group_ranks
    if ranks == (loader.rank, loader.world_size):
        return
    state, current = loader.state_dict(), loader._tracker.current
    vars(loader).update(rank=ranks[0], world_size=ranks[1])
    loader._split(loader._order if loader._dataset is None else loader._order_of(loader._dataset))
    order, start = resumed(state, loader._identity(loader._order), loader._order)
    loader._tracker.load(order, start, has_history=current.has_history or current.has_begun)


_FIXED = {*inspect.signature(Loader).parameters, "table"} - {"transforms"}
