"""Dealing a table's records out to splits at random. The result depends on the seed alone, for ever."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral, Real

import numpy as np
from xxhash import xxh3_64_intdigest

from tensoryard._native import mixing
from tensoryard.runtime import warn_caller


def split_ids(length: int, sizes: Sequence[float], seed: int, classes: np.ndarray | None) -> list[np.ndarray]:
    """The sorted ids of each split. With `classes`, one for each record, each class is split alike."""
    counts = _counts(length, sizes)
    if starved := [size for size, count in zip(sizes, counts) if size and not count]:
        warn_caller(f"the split of {starved[0]} is empty, since there are {length} records")
    shuffled = np.arange(length)
    key = xxh3_64_intdigest(f"split {seed}".encode())
    mixing.permute(shuffled, np.array([length]), key, np.zeros(1, np.int64))
    split_at = np.repeat(np.arange(len(counts)), counts)
    if classes is not None:
        # A class is one stretch of the shuffled ids, and each split is spread evenly over all of them.
        shuffled = shuffled[np.argsort(classes[shuffled], kind="stable")]
        evenly = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in counts])
        split_at = split_at[np.argsort(evenly, kind="stable")]
    return [np.sort(shuffled[split_at == number]) for number in range(len(counts))]


def _counts(length: int, sizes: Sequence[float]) -> list[int]:
    given = list(sizes) if isinstance(sizes, Sequence | np.ndarray) else []
    if given and all(isinstance(size, Real) and size >= 0 for size in given):
        if all(isinstance(size, Integral) for size in given) and sum(given) == length:
            return list(map(int, given))
        if math.isclose(sum(given), 1, abs_tol=1e-6):
            borders = np.cumsum([0, *given], dtype=np.float64)
            return np.diff(np.round(borders / borders[-1] * length)).astype(np.int64).tolist()
    raise ValueError(
        f"sizes must be fractions that add up to 1, like [0.9, 0.1], or counts that add up to the table's "
        f"{length} records; got {sizes!r:.80}"
    )
