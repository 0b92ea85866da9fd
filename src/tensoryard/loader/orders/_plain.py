"""Sequential and random order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensoryard.loader.orders._order import Epoch, Order, Picks, Share, Window
from tensoryard.transforms import key_of, permuted


@dataclass(frozen=True)
class Sequential(Order):
    size: int
    seed: int
    adjacent: bool  # Whether neighbouring places are neighbouring records.

    def pick(self, epoch: Epoch, positions: np.ndarray) -> Picks:
        return Picks(positions, positions)

    def identity(self) -> dict[str, Any]:
        return {"order": "sequential", "seed": self.seed}

    def windows(self, epoch: Epoch, share: Share) -> Iterator[Window]:
        yield Window(range(share.steps), run=share.batch_size if self.adjacent else 1)


@dataclass(frozen=True)
class Random(Order):
    size: int
    seed: int

    def pick(self, epoch: Epoch, positions: np.ndarray) -> Picks:
        places = permuted(positions, self.size, key_of(self.seed, epoch.number, "order"))
        return Picks(places, places)

    def identity(self) -> dict[str, Any]:
        return {"order": "random", "seed": self.seed}
