"""The loader: its arguments, and its face to training loops."""

from __future__ import annotations

import inspect
import sys
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from xxhash import xxh3_64_hexdigest

from tensoryard.format import Output
from tensoryard.loader._arguments import checked_device, integer, rank_and_world_size
from tensoryard.loader._iterator import LoaderIterator
from tensoryard.loader._plan import EpochPlan, default_workers
from tensoryard.loader._prefetch import Prefetcher
from tensoryard.loader._processes import Processes
from tensoryard.loader._progress import Progress, Tracker
from tensoryard.loader._read_ahead import ReadAhead
from tensoryard.loader._sampler import Sampler
from tensoryard.loader._state import resumed, state_of
from tensoryard.loader._stats import Stats
from tensoryard.loader.orders import Dataset, Numbers, OrderName, Random, Sampling, Share, order_of
from tensoryard.runtime import BufferPool, local_ranks, usable_cores, usable_memory
from tensoryard.storage import Location
from tensoryard.table import Ids, Table, checked_ids, reader_of
from tensoryard.table import open as open_table
from tensoryard.transfer import pool_for
from tensoryard.transforms import ColumnTransforms, Pipeline, RecordMap, Step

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
    takes `len(loader)` steps; `batch.valid` marks what pads the last. Each iterator starts the next epoch.

    Args:
        table_or_path: A table, a view, a `ty.mix`, or a table's path.
        batch_size: Samples in a batch of this rank.
        order: "sequential", "random", or "quasi_random" for tables on S3 or larger than memory.
        seed: Of the order and of all random transforms. It must be equal on all ranks.
        drop_last: Leave out a last global batch that is not full.
        indices: The record ids to load; they may repeat. By default all.
        fields: The fields to load. By default all.
        transforms: A list of steps for each column. A plain function gets one sample's value.
        map: `map(record, rng) -> record`, for each sample after its transforms.
        workers: Threads that make batches. By default this rank's share of the cores; over 16 only if
            they decode images, and their batches fit in an eighth of the memory.
        device: Where every tensor goes. CUDA copies run ahead, on a side stream.
        rank, world_size: By default those of the process group.
        read_ahead: The most bytes read ahead. By default this rank's share of a quarter of the memory.
        batch_transforms: Steps for whole batches, which run last. A function is `f(batch, rng) -> batch`.
        processes: Make batches in this many forked processes, in place of threads. For Python steps.
        id_columns: Also put "ids" and "valid" into the dict, where a framework cannot lose them.
        weights: One for each sample. An epoch then draws as many samples as there are, with replacement.
        repeats: A global batch holds each of its samples this many times. An epoch keeps its length.
        bucket_by: A variable array's name, or a number for each sample. A global batch gets similar ones.

    The last three need `order="random"`. Of the arguments, only `transforms` may be assigned later.
    """

    batch_sampler = None  # Lightning reads this of whatever has a sampler.

    def __init__(
        self,
        table_or_path: Table | Dataset | Location,
        batch_size: int,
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
        processes: int = 0,
        id_columns: bool = False,
        weights: Numbers | None = None,
        repeats: int = 1,
        bucket_by: str | Numbers | None = None,
    ) -> None:
        self.seed, self.drop_last, self.id_columns = integer("seed", seed), bool(drop_last), bool(id_columns)
        self.batch_size, self.device = integer("batch_size", batch_size, least=1), checked_device(device)
        self.rank, self.world_size = rank_and_world_size(rank, world_size)
        self._assumed_alone = world_size is None and self.world_size == 1
        self.processes = integer("processes", processes, least=0)
        if self.processes and sys.platform != "linux":
            raise ValueError("processes= needs Linux; leave it out, and threads make the batches")
        self._memory = usable_memory()
        budget = self._memory // 4 // local_ranks() if read_ahead is None else read_ahead
        self.read_ahead = integer("read_ahead", budget, least=0)

        data = table_or_path if isinstance(table_or_path, Table | Dataset) else open_table(table_or_path)
        self.table = data.table if isinstance(data, Dataset) else data
        self._reader, self._is_dataset = reader_of(self.table), isinstance(data, Dataset)
        self._summary = self._reader.summary()
        self._record_bytes = self._summary.content_bytes // max(self._summary.records, 1)
        self._indices = None if indices is None else checked_ids(indices, len(self.table), from_end=False)
        sampling = Sampling(weights, integer("repeats", repeats, least=1), bucket_by)
        if not isinstance(data, Dataset):
            chosen = order_of(order, self.seed, data, self._indices, sampling)
        elif refused := ["indices"] * (indices is not None) + sampling.given:
            raise ValueError(f"a mixture has its own order, and takes no {refused[0]}")
        else:
            chosen = data.order(order, self.seed, self.batch_size * self.world_size if drop_last else 1)
        if isinstance(chosen, Random) and any(each.parts.remote for each in self._reader.sources()):
            warnings.warn(
                'order="random" makes S3 requests for every sample; order="quasi_random" mixes nearly as '
                "well, and reads whole runs of neighbours",
                stacklevel=2,
            )
        share = Share(chosen.size, 0, self.batch_size, self.rank, self.world_size, self.drop_last)
        self._tracker = Tracker(chosen, share)
        if sampling.repeats >= max(share.global_batch, 2):
            warnings.warn(
                f"with repeats={repeats}, a global batch of {share.global_batch} holds only copies of one "
                "sample; use a larger batch or fewer repeats",
                stacklevel=2,
            )

        fields = fields if fields is None or isinstance(fields, str) else list(fields)
        self._pipeline_with = partial(Pipeline, self._reader.schema, fields, record_map=map)
        self._batch_transforms, self.transforms = batch_transforms, transforms
        if workers is None:
            cores, memory = usable_cores() // local_ranks(), self._memory // 8 // local_ranks()
            workers = default_workers(self._pipeline, self._record_bytes, self.batch_size, cores, memory)
        self.workers = integer("workers", workers, least=0)
        self._output = Output(_pools.setdefault(self.device, pool_for(self.device)).take)
        self._made = True

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_made" in vars(self):
            raise AttributeError(
                f"a loader's {name} cannot be changed; make a new loader, and pass it this one's state_dict()"
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_processes": None}

    def __len__(self) -> int:
        """The steps of a whole epoch."""
        return self._tracker.share().steps

    def __iter__(self) -> LoaderIterator:
        if (
            self._assumed_alone
            and dist.is_available()
            and dist.is_initialized()
            and dist.get_world_size() > 1
        ):
            self._assumed_alone = False
            warnings.warn(
                "this loader was made before the process group, so every rank loads all samples; make it "
                "afterwards (under Lightning, in train_dataloader), or pass world_size=1 if that is meant",
                stacklevel=2,
            )
        prefetch = partial(self._prefetch, self._pipeline, self._stats)
        return LoaderIterator(self._tracker, prefetch, self._stats, self.id_columns, self.device is not None)

    @property
    def transforms(self) -> ColumnTransforms | None:
        """Assign to this to change the steps from the next iterator on, as progressive resizing does."""
        return self._transforms

    @transforms.setter
    def transforms(self, transforms: ColumnTransforms | None) -> None:
        self._pipeline = self._pipeline_with(
            transforms, batch_transforms=self._batch_transforms, seed_globals=self.processes > 0
        )
        self._transforms = transforms
        self._stats = Stats(self._pipeline.steps, on_threads=not self.processes)
        self._processes: Processes | None = None

    @property
    def num_samples(self) -> int:
        """The samples of an epoch over all ranks, before `drop_last` and padding."""
        return self._tracker.order.size

    @property
    def epoch(self) -> int:
        """The epoch in progress or, between epochs, the one that the next iterator will serve."""
        return self._tracker.current.start.number + self._tracker.current.exhausted

    @property
    def sampler(self) -> Sampler:
        """For code that was written for a DataLoader, and calls `loader.sampler.set_epoch`."""
        return Sampler(self._tracker, partial(self._plan, self._pipeline))

    def set_epoch(self, epoch: int) -> None:
        """Make the next iterator serve `epoch`. A position just loaded for that epoch is kept."""
        self._tracker.set_epoch(integer("epoch", epoch, least=0))

    def skip(self, steps: int) -> None:
        """Make the next iterator start `steps` later, in constant time. They may reach into later epochs."""
        self._tracker.skip(integer("steps", steps, least=0))

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed out so far, as JSON values that are equal on all ranks."""
        current = self._tracker.current
        return state_of(self._identity(current), current.order, current.position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iterator go on from `state`, which may come from another world or batch size."""
        self._tracker.load(*resumed(state, self._identity(self._tracker.upcoming()), self._tracker.order))

    def stats(self) -> dict[str, Any]:
        """Where the time has gone, since the loader was made or `transforms` was assigned.

        "wait_seconds" is how long the training loop waited for batches, and "samples" how many it got.
        "steps" has a dict for each step: its "column" and "name", its "seconds" summed over the workers, and
        whether it is "native". Native image steps run inside their column's "decode".
        """
        return self._stats.as_dict()

    def _identity(self, progress: Progress) -> dict[str, Any]:
        return {**self._records_identity, **progress.order.identity()}

    @cached_property
    def _records_identity(self) -> dict[str, Any]:
        if self._is_dataset:  # Its order knows its records.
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
            self._output,
            self.device,
        )

    def _prefetch(self, pipeline: Pipeline, stats: Stats, progress: Progress) -> Prefetcher:
        plan, processes = self._plan(pipeline, progress), self._processes
        if self.processes and not (processes and processes.available and pipeline is self._pipeline):
            processes = Processes(self.processes, pipeline, self.batch_size)
            if pipeline is self._pipeline and not (self._processes and self._processes.in_use):
                self._processes = processes
        workers = self.workers if processes is None else processes.channels
        reads = ReadAhead(plan, self.read_ahead, self._memory, workers).reads()
        return Prefetcher(plan, reads, workers, processes, stats)


_FIXED = {*inspect.signature(Loader).parameters, "table"} - {"transforms"}
