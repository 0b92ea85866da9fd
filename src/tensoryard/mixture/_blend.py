"""The order in which a mixture takes from its sources, computed from a sample's number alone.

The sources are the leaves of a balanced tree. Of the first k samples that reach a fork, k times the left
side's share of the weight go left, rounded to the nearest. Saved states depend on every detail here.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import accumulate

import numpy as np

from tensoryard._native import blend

_WHOLE = 1 << 63


def _forks(first: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """From the root down: each fork's first source, the first of its right side, and its end."""
    if stop - first > 1:
        middle = (first + stop) // 2
        yield first, middle, stop
        yield from _forks(first, middle)
        yield from _forks(middle, stop)


class Blend:
    def __init__(self, weights: Sequence[float]) -> None:
        before = list(accumulate(map(Fraction, weights), initial=Fraction(0)))
        self._shares = np.zeros(len(weights), np.uint64)  # A fork's is at its middle.
        for first, middle, stop in _forks(0, len(weights)):
            if total := before[stop] - before[first]:
                self._shares[middle] = round((before[middle] - before[first]) / total * _WHOLE)

    def sources(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sources of these samples, and how many samples each source gave before them."""
        sources, earlier = np.empty((2, len(numbers)), np.int64)
        blend.descend(self._shares, numbers, sources, earlier)
        return sources, earlier

    def counts(self, drawn: int) -> np.ndarray:
        """How many of the first `drawn` samples come from each source."""
        shares = self._shares.tolist()
        counts = [drawn] * len(shares)  # What reaches a fork is kept at its first source.
        for first, middle, _ in _forks(0, len(shares)):
            left = (counts[first] * shares[middle] + _WHOLE // 2) // _WHOLE
            counts[first], counts[middle] = left, counts[first] - left
        return np.array(counts, np.int64)
