"""FFCV's three orders, which are those of ty.Loader."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensoryard.compat.ffcv.traversal_order.base import TraversalOrder
from tensoryard.loader import OrderName

__all__ = ["QuasiRandom", "Random", "Sequential", "TraversalOrder"]


def _of_loader(name: str) -> Any:
    """Scripts assign to the loader's attribute, to the order's, or to both."""
    return property(
        lambda order: getattr(order.loader, name), lambda order, value: setattr(order.loader, name, value)
    )


class _BuiltInOrder(TraversalOrder):
    _name: OrderName
    indices, seed = _of_loader("indices"), _of_loader("seed")

    def sample_order(self, epoch: int) -> np.ndarray:
        """The record ids that this rank loads in `epoch`, with those that `drop_last` would drop."""
        return np.fromiter(self.loader._native_loader(self._name, epoch, fields=[]).sampler, np.int64)


class Sequential(_BuiltInOrder):
    """The indices as given. Ranks take them in turn, as with a DistributedSampler."""

    _name = "sequential"


class Random(_BuiltInOrder):
    """A new permutation for each epoch."""

    _name = "random"


class QuasiRandom(_BuiltInOrder):
    """Shuffled runs of neighbours, for datasets that do not fit in memory."""

    _name = "quasi_random"
