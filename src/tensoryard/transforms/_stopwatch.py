"""Where a pipeline's time goes."""

from __future__ import annotations

import time
from collections.abc import Mapping

import numpy as np

Seconds = list[float] | np.ndarray | None  # One for each of a pipeline's `steps`, which is added to.
# A column, or None for what works on all of them; and a step's position there, or None for decoding or `map`.
Place = tuple[str | None, int | None]


class Stopwatch:
    def __init__(self, seconds: Seconds, numbers: Mapping[Place, int]) -> None:
        self._seconds, self._numbers, self._last = seconds, numbers, time.perf_counter()

    def lap(self, column: str | None, position: int | None) -> None:
        """Charge the time since the last call to this step."""
        if self._seconds is not None:
            now = time.perf_counter()
            self._seconds[self._numbers[column, position]] += now - self._last
            self._last = now
