"""Memory for the columns of a batch."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tensoryard.format._dtypes import DType


@dataclass(frozen=True)
class Output:
    """Where the memory of a stacked column comes from, and how many threads fill it."""

    allocate: Callable[[int], np.ndarray] = lambda size: np.empty(size, np.uint8)
    threads: int = 1

    def empty(self, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
        return self.allocate(math.prod(shape) * dtype.itemsize).view(dtype.carrier).reshape(shape)
