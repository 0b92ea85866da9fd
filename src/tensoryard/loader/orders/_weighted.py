"""Samples drawn with replacement, each as often as its weight says."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from tensoryard.loader.orders._order import Epoch, Order, Picks, Share, Window
from tensoryard.loader.orders._quasi_random import QuasiRandom
from tensoryard.table import ranges_of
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


class QuasiWeighted(Weighted):
    """The weights lie end to end and are cut into equal slots, one for each draw, in quasi-random order.

    Neighbouring slots draw neighbouring records, so a rank still reads runs.
    """

    reads_runs = True

    def __init__(self, weights: np.ndarray, seed: int, run: int, by_id: np.ndarray | None) -> None:
        super().__init__(weights, seed)
        self._slots, self._by_id = QuasiRandom(self.size, seed, run), by_id
        if by_id is not None:
            self._bounds = Weighted(weights[by_id], seed)._bounds

    def pick(self, epoch: Epoch, positions: np.ndarray) -> Picks:
        slots = self._slots.pick(epoch, positions).places
        return Picks(self._drawn(epoch, slots), slots)

    def partners(self, epoch: Epoch, positions: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        slots = self._slots.partners(epoch, positions, uniform)
        return self._drawn(epoch, slots.ravel()).reshape(slots.shape)

    def identity(self) -> dict[str, Any]:
        return {"order": f"quasi_random, weights={self._digest}", "seed": self._seed}

    def windows(self, epoch: Epoch, share: Share) -> Iterator[Window]:
        for window in self._slots.windows(epoch, share):
            yield window._replace(ranges=window.ranges and partial(self._ranges, epoch, share, window.steps))

    def _drawn(self, epoch: Epoch, slots: np.ndarray) -> np.ndarray:
        uniform = Draws((self._seed, epoch.number, "weights"), slots).uniform(1).ravel()
        points = np.minimum((slots + uniform) / self.size, np.nextafter(1, 0))
        places = np.searchsorted(self._bounds, points, side="right")
        return places if self._by_id is None else self._by_id[places]

    def _ranges(self, epoch: Epoch, share: Share, steps: range) -> np.ndarray:
        return ranges_of(self.pick(epoch, share.positions(steps)[0]).places)
