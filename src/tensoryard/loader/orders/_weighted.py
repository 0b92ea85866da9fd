"""Samples drawn with replacement, each as often as its weight says."""

from __future__ import annotations

from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from tensoryard.loader.orders._order import Epoch, Order, Picks
from tensoryard.transforms import Draws


class Weighted(Order):
    def __init__(self, weights: np.ndarray, seed: int) -> None:
        if (weights < 0).any():
            place = int(weights.argmin())
            raise ValueError(f"weights must not be negative, and sample {place} has {weights[place]}")
        if len(weights) and not weights.any():
            raise ValueError("all weights are zero, so no sample could be drawn")
        self.size, self._seed = len(weights), seed
        self._digest = xxh3_64_hexdigest(weights.data)
        self._bounds = np.cumsum(weights / weights.max(initial=0))
        self._bounds /= self._bounds[-1:].sum()

    def pick(self, epoch: Epoch, positions: np.ndarray) -> Picks:
        uniform = Draws((self._seed, epoch.number, "weights"), positions).uniform(1).ravel()
        # Keyed by position, so that a sample which is drawn twice is augmented in two ways.
        return Picks(np.searchsorted(self._bounds, uniform, side="right"), positions)

    def identity(self) -> dict[str, Any]:
        return {"order": f"random, weights={self._digest}", "seed": self._seed}
