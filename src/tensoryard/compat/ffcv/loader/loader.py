"""FFCV's Loader, on ty.Loader."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any

import numpy as np

from tensoryard import loader as native
from tensoryard.compat.ffcv._chains import chains_of
from tensoryard.compat.ffcv._custom_operations import Code
from tensoryard.compat.ffcv._epoch import Epoch
from tensoryard.compat.ffcv.fields import Field, SimpleRGBImageDecoder
from tensoryard.compat.ffcv.loader.epoch_iterator import EpochIterator
from tensoryard.compat.ffcv.pipeline import PipelineSpec
from tensoryard.compat.ffcv.pipeline.operation import is_custom
from tensoryard.compat.ffcv.reader import Reader
from tensoryard.compat.ffcv.traversal_order import QuasiRandom, Random, Sequential, TraversalOrder
from tensoryard.storage import Location
from tensoryard.table import Ids, Table, checked_ids
from tensoryard.transforms import key_of

__all__ = ["ORDER_MAP", "ORDER_TYPE", "Loader", "OrderOption"]


class OrderOption(Enum):
    SEQUENTIAL = auto()
    RANDOM = auto()
    QUASI_RANDOM = auto()


ORDER_TYPE = OrderOption | type[TraversalOrder]
ORDER_MAP = {
    OrderOption.SEQUENTIAL: Sequential,
    OrderOption.RANDOM: Random,
    OrderOption.QUASI_RANDOM: QuasiRandom,
}


class Loader:
    """Tuples of batches, in the order of the fields. Each iterator serves `next_epoch` and advances it.

    `fname` is what DatasetWriter or FFCV wrote, or any table. The other arguments are FFCV's. `seed` also
    decides the augmentation, and batches may be kept. `os_cache` and `batches_ahead` have no effect.

    >>> pipelines = {"image": [RandomResizedCropRGBImageDecoder((224, 224)), ToTensor()]}
    >>> for images, labels in Loader("train.beton", 256, order=OrderOption.RANDOM, pipelines=pipelines):
    ...     pass
    """

    def __init__(
        self,
        fname: Location | Table,
        batch_size: int,
        num_workers: int = -1,
        os_cache: bool = True,
        order: ORDER_TYPE = OrderOption.SEQUENTIAL,
        distributed: bool = False,
        seed: int | None = None,
        indices: Ids | None = None,
        pipelines: Mapping[str, Any] | None = None,
        custom_fields: Mapping[str, type[Field]] | None = None,
        drop_last: bool = True,
        batches_ahead: int = 3,
        recompile: bool = False,
        order_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        kind = ORDER_MAP[order] if isinstance(order, OrderOption) else order
        if not (isinstance(kind, type) and issubclass(kind, TraversalOrder)):
            raise ValueError(
                "order must be an OrderOption or a TraversalOrder subclass, both from "
                f"tensoryard.compat.ffcv; got {order!r}"
            )
        if seed is None:
            seed = 0 if distributed else int(np.random.randint(2**31))
        self.fname, self.batch_size, self.num_workers, self.seed = fname, batch_size, num_workers, seed
        self.distributed, self.drop_last, self.batches_ahead = distributed, drop_last, batches_ahead
        self.recompile, self.code, self.next_epoch = recompile, Code(), 0
        self._order, self._order_kwargs = kind, (order_kwargs or {}) if kind is order else {}
        self._rank, self._world_size = native.rank_and_world_size(None, None) if distributed else (0, 1)
        self._workers = num_workers if num_workers > 0 else None
        self.reader = Reader(fname, custom_fields, _workers=self._workers)
        self.field_name_to_f_ix = {name: number for number, name in enumerate(self.reader.field_names)}
        self._chains = chains_of(pipelines or {}, self.reader)
        self.pipeline_specs = {}
        for name, (field, steps) in self._chains.items():
            decoder, *transforms = (step.operation for step in steps)
            self.pipeline_specs[name] = PipelineSpec(field, decoder, transforms)
            if isinstance(decoder, SimpleRGBImageDecoder) and not is_custom(type(decoder)):
                self.reader._promise_one_size(field)
        kinds = [type(step.operation) for chain in self._chains.values() for step in chain.steps]
        if custom := sorted({kind.__name__ for kind in kinds if is_custom(kind)}):
            warnings.warn(
                f"custom operations are not compiled, and run as Python: {', '.join(custom)}. Loops over "
                "pixels will be slow; NumPy calls on whole images or batches are fast",
                stacklevel=2,
            )
        count = self.reader.num_samples
        self._select(checked_ids(range(count) if indices is None else indices, count, from_end=False))

    def __len__(self) -> int:
        share = -(-len(self.indices) // self._world_size) if self._order_name() else self._custom_share
        return share // self.batch_size if self.drop_last else -(-share // self.batch_size)

    def __iter__(self) -> EpochIterator:
        if self.recompile:
            self.code = Code()
        epoch = self._prepare_epoch()
        self.next_epoch += 1
        return EpochIterator(iter(self._loader), epoch)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loader": None}

    def next_traversal_order(self) -> Any:
        """The record ids that this rank will load in the next epoch."""
        return self.traversal_order.sample_order(self.next_epoch)

    def filter(self, field_name: str, condition: Callable[[Any], bool]) -> Loader:
        """A new loader of the samples for which `condition` holds after the pipeline of `field_name`."""
        if field_name not in self._chains:
            raise ValueError(f"filter names {field_name!r}, but the loader gives {list(self._chains)}")
        scan = copy.copy(self)  # Every rank tests all samples, with the same seed, so they agree.
        scan._chains, scan.traversal_order = {field_name: self._chains[field_name]}, Sequential(scan)
        scan._rank, scan._world_size, scan.drop_last, scan.next_epoch = 0, 1, False, 0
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
        self.traversal_order: TraversalOrder = self._order(self, **self._order_kwargs)
        self._prepare_epoch()  # So that bad arguments raise now.

    def _order_name(self) -> native.OrderName | None:
        """The order of ty.Loader that `traversal_order` stands for, or None if it is the user's own."""
        order = self.traversal_order
        return order._name if type(order).sample_order is Sequential.sample_order else None  # type: ignore[attr-defined]

    def _prepare_epoch(self) -> Epoch:
        epoch, name, indices = Epoch(self._chains, self.reader, self.code), self._order_name(), None
        if name is None:
            indices = self.next_traversal_order()
            self._custom_share: int = len(indices)
        # Kept, so that the next epoch's loader finds this one's buffers.
        self._loader: native.Loader = self._native_loader(
            name or "sequential",
            self.next_epoch,
            indices,
            self.drop_last,
            fields=epoch.fields,
            transforms=epoch.columns,
            batch_transforms=[epoch],
            device=epoch.device,
        )
        return epoch

    def _native_loader(
        self, order: native.OrderName, epoch: int, share: Any = None, drop_last: bool = False, **options: Any
    ) -> native.Loader:
        """A loader of `share`, or else of this rank's share of the indices."""
        indices, seed, rank, world_size = self.indices, self.seed, self._rank, self._world_size
        each = -(-len(indices) // world_size)
        if order == "sequential" and world_size > 1:  # Callers may count on DistributedSampler's strides.
            indices = np.resize(indices, each * world_size)[rank::world_size]
            seed, rank, world_size = key_of(int(seed), rank), 0, 1
        # FFCV pads before it drops, so it keeps a last batch that padding fills.
        filled = world_size > 1 and self.batch_size > 0 and each % self.batch_size == 0
        loader = native.Loader(
            self.reader._table,
            self.batch_size,
            order,
            seed,
            drop_last=drop_last and not filled,
            indices=indices if share is None else share,
            workers=self._workers,
            rank=rank,
            world_size=world_size,
            processes=0,
            pad=True,
            **options,
        )
        loader.set_epoch(epoch)
        return loader
