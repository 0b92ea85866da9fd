"""The loader: its arguments, and which epoch its next iterator serves."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from xxhash import xxh3_64_hexdigest

from tensoryard.format import Output
from tensoryard.loader._arguments import checked_device, integer, rank_and_world_size
from tensoryard.loader._iterator import LoaderIterator, Progress
from tensoryard.loader._plan import EpochPlan
from tensoryard.loader._prefetch import Prefetcher
from tensoryard.loader._read_ahead import ReadAhead
from tensoryard.loader._state import resumed, state_of
from tensoryard.loader.orders import Dataset, Epoch, OrderName, Random, Share, order_of
from tensoryard.runtime import BufferPool, local_ranks, usable_cores, usable_memory
from tensoryard.storage import Location
from tensoryard.table import Ids, Table, checked_ids, reader_of
from tensoryard.table import open as open_table
from tensoryard.transfer import pool_for
from tensoryard.transforms import ColumnTransforms, Pipeline, RecordMap, Step

_MOST_DEFAULT_WORKERS = 16  # Each holds a batch in memory.

# The loaders of one device share their buffers, so one that is rebuilt each epoch need not pin new ones.
_pools: weakref.WeakValueDictionary[torch.device | None, BufferPool] = weakref.WeakValueDictionary()


class Loader:
    """Batches of a table for one rank. docs/reference/loader.md describes each argument.

    For one seed and one global batch size (`batch_size` times the ranks), the global batches are the same on
    any number of ranks and workers. Each new iterator starts the next epoch. Batches may be kept.
    """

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
    ) -> None:
        self._seed, self._drop_last = integer("seed", seed), bool(drop_last)
        self._batch_size = integer("batch_size", batch_size, least=1)
        self._rank, self._world_size = rank_and_world_size(rank, world_size)
        self._global_batch = self._batch_size * self._world_size
        if workers is None:
            workers = min(max(1, usable_cores() // local_ranks()), _MOST_DEFAULT_WORKERS)
        self._workers, self._memory = integer("workers", workers, least=0), usable_memory()
        budget = self._memory // 4 // local_ranks() if read_ahead is None else read_ahead
        self._read_ahead = integer("read_ahead", budget, least=0)

        data = table_or_path if isinstance(table_or_path, Table | Dataset) else open_table(table_or_path)
        self._reader = reader_of(data.table if isinstance(data, Dataset) else data)
        self._summary, self._is_dataset = self._reader.summary(), isinstance(data, Dataset)
        self._indices = None if indices is None else checked_ids(indices, len(self._reader), from_end=False)
        if not isinstance(data, Dataset):
            self._order = order_of(order, self._seed, self._reader, self._indices)
        elif indices is None:
            self._order = data.order(order, self._seed, self._global_batch if drop_last else 1)
        else:
            raise ValueError("a mixture takes no indices; mix views of its sources, made by table.select")
        if isinstance(self._order, Random) and any(each.parts.remote for each in self._reader.sources()):
            warnings.warn(
                'order="random" makes S3 requests for every sample; order="quasi_random" mixes nearly as '
                "well, and reads whole runs of neighbours",
                stacklevel=2,
            )
        self._pipeline = Pipeline(self._reader.schema, fields, transforms, map, batch_transforms)
        self._device = checked_device(device)
        self._output = Output(_pools.setdefault(self._device, pool_for(self._device)).take)
        self._progress = Progress(Epoch(0))
        self._resumed: Progress | None = None  # The rest of an epoch that an iterator has taken on.

    @property
    def workers(self) -> int:
        return self._workers

    def __len__(self) -> int:
        return self._share(0).steps

    @property
    def epoch(self) -> int:
        """The epoch in progress or, between epochs, the one that the next iterator will serve."""
        return self._progress.start.number + self._progress.exhausted

    def set_epoch(self, epoch: int) -> None:
        """Make the next iterator serve `epoch`. A position just loaded for that epoch is kept."""
        epoch = integer("epoch", epoch, least=0)
        if self._progress.remaining is not None or epoch != self._progress.start.number:
            self._progress = Progress(Epoch(epoch))

    def __iter__(self) -> LoaderIterator:
        if self._resumed is not None and self._resumed.remaining:
            warnings.warn(
                f"the iterator that resumed epoch {self._resumed.start.number} was dropped with "
                f"{self._resumed.remaining} steps left, and a new one starts an epoch from its beginning",
                stacklevel=2,
            )
        if self._progress.remaining is not None:
            self._progress = Progress(Epoch(self._progress.start.number + 1))
        progress = self._progress
        self._resumed = progress if progress.start.segments else None
        plan = self._plan(progress.start)
        progress.remaining = plan.share.steps
        reads = ReadAhead(plan, self._read_ahead, self._memory).reads()
        return LoaderIterator(Prefetcher(plan, reads, self._workers), progress)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed out so far, as JSON values that are equal on all ranks."""
        progress = self._progress
        epoch = progress.start.after(progress.steps, self._global_batch)
        return state_of(
            self._identity, self._order, Epoch(epoch.number + 1) if progress.remaining == 0 else epoch
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iterator go on from `state`, which may come from another world or batch size."""
        self._order, epoch = resumed(state, self._identity, self._order)
        self._progress, self._resumed = Progress(epoch), None

    @cached_property
    def _identity(self) -> dict[str, Any]:
        if self._is_dataset:  # Its order knows its records.
            return self._order.identity()
        indices = self._indices
        return {
            "records": f"{self._summary.records}:{self._summary.digest:016x}",
            "indices": None if indices is None else f"{len(indices)}:{xxh3_64_hexdigest(indices.data)}",
            **self._order.identity(),
        }

    def _share(self, taken: int) -> Share:
        return Share(self._order.size, taken, self._batch_size, self._rank, self._world_size, self._drop_last)

    def _plan(self, start: Epoch) -> EpochPlan:
        return EpochPlan(
            self._reader,
            self._indices,
            self._summary.content_bytes // max(self._summary.records, 1),
            self._order,
            start.after(0, self._global_batch),
            self._share(start.taken),
            self._pipeline,
            self._seed,
            self._output,
            self._device,
        )
