"""Any dataset's batches, from torch's own workers, which alone give it its `get_worker_info`."""

from __future__ import annotations

import inspect
import random
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate, get_worker_info

from tensoryard.compat.torch._epochs import Step, globals_kept
from tensoryard.transforms import HeldGenerators, key_of

_ORDER_ARGUMENTS = {"batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "generator"}


def arguments_of(loader: DataLoader[Any]) -> dict[str, Any]:
    """All but those that decide the order."""
    names = inspect.signature(DataLoader).parameters.keys() - _ORDER_ARGUMENTS
    return {name: getattr(loader, name) for name in names}


class Workers:
    """They last from epoch to epoch if the loader has `persistent_workers`."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._feed, self._seeds, self.in_use = _Feed(), torch.Generator("cpu"), False
        self._loader = DataLoader(**arguments_of(loader), batch_sampler=self._feed, generator=self._seeds)

    def batches(self, given: DataLoader[Any], seed: int, steps: Iterator[Step]) -> Iterator[Any]:
        loader = self._loader
        loader.collate_fn, loader.worker_init_fn = given.collate_fn, given.worker_init_fn
        # A TensorDataset draws nothing, and is quicker than seeding is.
        is_seeded = type(loader.dataset) is not TensorDataset or loader.collate_fn is not default_collate
        held = HeldGenerators(loader.dataset) if is_seeded and not loader.num_workers else None
        batches = (
            _Seeding(step.indices, key_of(seed, step.number), held) if is_seeded else step.indices
            for step in steps
        )
        self._seeds.manual_seed(seed >> 1)
        self._feed.batches, self.in_use = batches, True
        try:
            yield from self._keeping_globals(batches) if held else loader
        finally:
            self._feed.batches, self.in_use = iter(()), False  # The steps refer to the user's loader.

    def _keeping_globals(self, batches: Iterator[list[Any]]) -> Iterator[Any]:
        """Seeding in the training loop's own process must change neither its draws nor the sampler's."""
        due: list[list[Any]] = []
        self._feed.batches = iter(due.pop, None)
        made = iter(self._loader)
        for indices in batches:
            due.append(indices)
            with globals_kept():
                batch = next(made)
            yield batch


class _Feed:
    batches: Iterator[list[Any]]

    def __iter__(self) -> Iterator[list[Any]]:
        yield from self.batches


class _Seeding(list[Any]):
    """A batch's indices. Taking one seeds the generators, just before the dataset is asked for it."""

    def __init__(self, indices: list[Any], key: int, held: HeldGenerators | None = None) -> None:
        super().__init__(indices)
        self._key, self._held = key, held

    def __reduce__(self) -> tuple[Any, ...]:
        return _Seeding, (self[:], self._key)

    def __iter__(self) -> Iterator[Any]:
        held = self._held or _held_by_this_workers_dataset()
        seeds = np.random.SeedSequence(self._key).generate_state(3 * len(self)).reshape(-1, 3)
        for index, (for_python, for_numpy, for_torch) in zip(self[:], seeds.tolist()):
            random.seed(for_python)
            np.random.seed(for_numpy)
            torch.default_generator.manual_seed(for_torch)
            held.seed(for_python << 32 | for_numpy)
            yield index


@cache
def _held_by_this_workers_dataset() -> HeldGenerators:
    return HeldGenerators(getattr(get_worker_info(), "dataset", None))
