"""A column of arrays whose lengths differ, held in one array."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Ragged(Sequence[Any]):
    """Row i is `values[offsets[i] : offsets[i + 1]]`. Writers store it with no Python for each row."""

    values: np.ndarray
    offsets: np.ndarray  # int64, one more than there are rows. The first need not be 0.

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: int | slice) -> Any:
        chosen = range(len(self))[rows]
        if isinstance(chosen, int):
            return self.values[self.offsets[chosen] : self.offsets[chosen + 1]]
        assert chosen.step == 1
        return Ragged(self.values, self.offsets[chosen.start : chosen.start + len(chosen) + 1])

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self.values[start:stop] for start, stop in pairwise(self.offsets.tolist()))

    @property
    def joined(self) -> np.ndarray:
        """All rows, one after the other."""
        return self.values[self.offsets[0] : self.offsets[-1]]
