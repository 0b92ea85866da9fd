"""Repeated augmentation: each global batch holds its samples several times."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensoryard.loader.orders._order import Epoch, Order, Picks, Segment


class Repeated(Order):
    """A global batch of G takes the next G / `repeats` samples of `base`, rounded up, and cycles them."""

    def __init__(self, base: Order, repeats: int) -> None:
        self.size, self._base, self._repeats = base.size, base, repeats

    def pick(self, epoch: Epoch, positions: np.ndarray) -> Picks:
        in_base, base_segments = np.empty_like(positions), []
        start = base_start = 0
        for global_batch, steps in epoch.segments:
            distinct = -(-global_batch // self._repeats)
            ours = positions >= start  # Later segments overwrite their own.
            step, slot = np.divmod(positions[ours] - start, global_batch)
            batch = np.minimum(global_batch, self.size - start - step * global_batch)  # The last is short.
            in_base[ours] = base_start + step * distinct + slot % -(-batch // self._repeats)
            base_segments.append(Segment(distinct, steps))
            start, base_start = start + global_batch * steps, base_start + distinct * steps
        places = self._base.pick(Epoch(epoch.number, tuple(base_segments)), in_base).places
        return Picks(places, positions)

    def partners(self, epoch: Epoch, positions: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        return self._base.partners(epoch, positions, uniform)

    def identity(self) -> dict[str, Any]:
        base = self._base.identity()
        return {**base, "order": f"{base['order']}, repeats={self._repeats}"}
