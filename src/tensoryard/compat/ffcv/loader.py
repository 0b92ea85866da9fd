"""FFCV's Loader, on ty.Loader."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping
from enum import Enum, auto
from types import SimpleNamespace
from typing import Any

import numpy as np

from tensoryard import loader as native
from tensoryard.compat.ffcv._chains import chains_of
from tensoryard.compat.ffcv._epoch import Epoch, EpochIterator
from tensoryard.compat.ffcv._files import open_dataset
from tensoryard.compat.ffcv.fields import check_built_in
from tensoryard.compat.ffcv.fields.decoders import BytesDecoder, SimpleRGBImageDecoder, as_bytes
from tensoryard.compat.ffcv.traversal_order import TraversalOrder
from tensoryard.fields import Bytes
from tensoryard.storage import Location
from tensoryard.table import Ids, Table, checked_ids, reader_of, with_schema
from tensoryard.transforms import key_of

__all__ = ["Loader", "OrderOption"]

_SCANNED_AT_A_TIME = 1024


class OrderOption(Enum):
    SEQUENTIAL = auto()
    RANDOM = auto()
    QUASI_RANDOM = auto()


class Loader:
    """Tuples of batches, in the order of the fields. Each iterator serves `next_epoch` and advances it.

    `fname` is what DatasetWriter or FFCV wrote, or any table. Batches may be kept. `os_cache`,
    `batches_ahead` and `recompile` have no effect.
    """

    def __init__(
        self,
        fname: Location | Table,
        batch_size: int,
        num_workers: int = -1,
        os_cache: bool = True,
        order: OrderOption | type[TraversalOrder] = OrderOption.SEQUENTIAL,
        distributed: bool = False,
        seed: int | None = None,
        indices: Ids | None = None,
        pipelines: Mapping[str, Any] | None = None,
        custom_fields: Mapping[str, type] | None = None,
        drop_last: bool = True,
        batches_ahead: int = 3,
        recompile: bool = False,
        order_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(order, OrderOption) and not (
            isinstance(order, type) and issubclass(order, TraversalOrder)
        ):
            raise ValueError(
                "order must be an OrderOption or a TraversalOrder subclass, both from "
                f"tensoryard.compat.ffcv; got {order!r}"
            )
        for name, kind in (custom_fields or {}).items():
            check_built_in(name, kind)
        if seed is None:
            seed = 0 if distributed else int(np.random.randint(2**31))
        self.fname, self.batch_size, self.num_workers, self.seed = fname, batch_size, num_workers, seed
        self.distributed, self.drop_last, self.batches_ahead = distributed, drop_last, batches_ahead
        self.recompile, self.next_epoch = recompile, 0
        self._order, self._order_kwargs = order, order_kwargs or {}
        self._rank, self._world_size = native.rank_and_world_size(None, None) if distributed else (0, 1)
        self._workers = num_workers if num_workers > 0 else None
        self._table = open_dataset(fname, self._workers)
        self.reader = SimpleNamespace(num_samples=len(self._table), field_names=list(self._table.schema))
        self._chains = chains_of(pipelines or {}, self._table.schema)
        self._widths: dict[str, int] = {}
        for field, ((decoder, _), *_) in self._chains.values():
            if isinstance(decoder, SimpleRGBImageDecoder):
                self._table = _with_image_size(self._table, field)
            elif isinstance(decoder, BytesDecoder):
                self._widths[field] = _longest(self._table, field)
        count = len(self._table)
        self._select(checked_ids(range(count) if indices is None else indices, count, from_end=False))

    def __len__(self) -> int:
        share = self._ordered if self.traversal_order else -(-len(self.indices) // self._world_size)
        return share // self.batch_size if self.drop_last else -(-share // self.batch_size)

    def __iter__(self) -> EpochIterator:
        epoch = Epoch(self._chains, self._widths)
        self._loader = self._loader_of(epoch)  # Kept, so that the next one finds its buffers.
        self.next_epoch += 1
        return EpochIterator(iter(self._loader), epoch)

    def filter(self, field_name: str, condition: Callable[[Any], bool]) -> Loader:
        """A new loader of the samples for which `condition` holds after the pipeline of `field_name`."""
        if field_name not in self._chains:
            raise ValueError(f"filter names {field_name!r}, but the loader gives {list(self._chains)}")
        scan = copy.copy(self)  # Every rank tests all samples, with the same seed, so they agree.
        scan._chains, scan.traversal_order = {field_name: self._chains[field_name]}, None
        scan._order, scan._rank, scan._world_size = OrderOption.SEQUENTIAL, 0, 1
        scan.drop_last, scan.next_epoch = False, 0
        kept: list[bool] = []
        for (batch,) in scan:
            count = min(self.batch_size, len(self.indices) - len(kept))
            squeezed = count == 1 and getattr(batch, "shape", (1,))[:1] != (1,)
            kept += [bool(condition(sample)) for sample in ([batch] if squeezed else batch)]
        filtered = copy.copy(self)
        filtered.next_epoch = 0
        filtered._select(np.asarray(self.indices)[np.array(kept, np.bool_)])
        return filtered

    def _select(self, indices: np.ndarray) -> None:
        self.indices = indices
        self.traversal_order: TraversalOrder | None = None
        if not isinstance(self._order, OrderOption):
            self.traversal_order = self._order(self, **self._order_kwargs)
        self._loader_of(Epoch(self._chains, self._widths))  # So that bad arguments raise now.

    def _loader_of(self, epoch: Epoch) -> native.Loader:
        indices, seed, rank, world_size = self.indices, self.seed, self._rank, self._world_size
        order = self._order.name.lower() if isinstance(self._order, OrderOption) else "sequential"
        share = -(-len(indices) // world_size)
        if self.traversal_order is not None:
            indices = self.traversal_order.sample_order(self.next_epoch)
            self._ordered: int = len(indices)
        elif order == "sequential" and world_size > 1:  # Callers may count on DistributedSampler's strides.
            indices = np.resize(indices, share * world_size)[rank::world_size]
        if order == "sequential" and world_size > 1:
            seed, rank, world_size = key_of(int(seed), rank), 0, 1
        # FFCV pads before it drops, so it keeps a last batch that padding fills.
        filled = world_size > 1 and self.batch_size > 0 and share % self.batch_size == 0
        loader = native.Loader(
            self._table,
            self.batch_size,
            order,  # type: ignore[arg-type]
            seed,
            drop_last=self.drop_last and not filled,
            indices=indices,
            fields=epoch.fields,
            transforms=epoch.columns,
            batch_transforms=[epoch],
            workers=self._workers,
            device=epoch.device,
            rank=rank,
            world_size=world_size,
        )
        loader.set_epoch(self.next_epoch)
        return loader


def _longest(table: Table, name: str) -> int:
    """The size in bytes of the longest value of a Bytes or Json field."""
    pieces = np.split(np.arange(len(table)), range(_SCANNED_AT_A_TIME, len(table), _SCANNED_AT_A_TIME))
    if isinstance(table.schema[name], Bytes):
        sizes = (reader_of(table).stored_sizes(name, ids).max(initial=0) for ids in pieces)
    else:
        sizes = (len(as_bytes(value)) for ids in pieces for value in table.take(ids, [name])[name])
    return int(max(sizes, default=0))


def _with_image_size(table: Table, name: str) -> Table:
    """The table with the promise that this field's images have one size, so that they are stacked."""
    field: Any = table.schema[name]
    sizes = set() if field.size else reader_of(table).image_sizes(name)
    if len(sizes) > 1:
        raise TypeError(
            f"SimpleRGBImageDecoder needs images of one size, and field {name!r} has {min(sizes)} and "
            f"{max(sizes)}; use RandomResizedCropRGBImageDecoder or CenterCropRGBImageDecoder"
        )
    if not sizes:
        return table
    sized = dataclasses.replace(field, size=sizes.pop(), encode=None)
    return with_schema(table, {**table.schema, name: sized})
