"""Randomness as a pure function of what it is for, so that no rank, worker or global seed can change it."""

from __future__ import annotations

import json
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from tensoryard._native import mixing

_LIST_STRIDE = 2**24 + 1  # Odd, so that no bit of a place is lost if the product wraps around.


def key_of(*purpose: int | str) -> int:
    return xxh3_64_intdigest(json.dumps(purpose).encode())


def permuted(
    values: np.ndarray, size: np.ndarray | int, key: int, stream: np.ndarray | int = 0
) -> np.ndarray:
    """Where a permutation of range(size) takes `values`. Each key and stream has its own."""
    result = values.astype(np.int64)
    mixing.permute(result, np.atleast_1d(size), key, np.atleast_1d(stream))
    return result


@dataclass(eq=False)
class Draws:
    """Random numbers for some samples, known by their places in the table or in `indices`."""

    purpose: tuple[int | str, ...]
    places: np.ndarray

    def __getitem__(self, rows: slice | np.ndarray) -> Draws:
        return Draws(self.purpose, self.places[rows])

    def of(self, *purpose: int | str) -> Draws:
        return Draws(self.purpose + purpose, self.places)

    def repeated(self, count: int) -> Draws:
        """For `count` views of each sample, in a row."""
        return Draws((*self.purpose, "views"), (self.places[:, None] * count + np.arange(count)).ravel())

    def within(self, positions: np.ndarray) -> Draws:
        """For values at these positions in their samples' lists."""
        return Draws((*self.purpose, "values"), (self.places * _LIST_STRIDE + positions) & (2**63 - 1))

    def uniform(self, count: int) -> np.ndarray:
        """`count` rows of one number in [0, 1) for each sample."""
        numbers = np.empty((count, len(self.places)))
        mixing.fill_uniform(numbers, key_of(*self.purpose), self.places)
        return numbers

    def generators(self) -> list[np.random.Generator]:
        key = key_of(*self.purpose)
        return [np.random.Generator(np.random.PCG64([key, place])) for place in self.places.tolist()]

    def batch_generator(self) -> np.random.Generator:
        """One generator for all of these samples together."""
        places = xxh3_64_intdigest(self.places.astype("<i8").tobytes())
        return np.random.Generator(np.random.PCG64([key_of(*self.purpose), places]))

    def seeding_globals(self) -> Iterator[int]:
        """Each step seeds the generators of Python, NumPy and torch for a sample, and gives its key."""
        seeds = (self.of("globals").uniform(3).T * 2**32).astype(np.int64)
        for for_python, for_numpy, for_torch in seeds.tolist():
            random.seed(for_python)
            np.random.seed(for_numpy)
            torch.default_generator.manual_seed(for_torch)
            yield for_python << 32 | for_numpy


def between(low: float, high: float, uniform: np.ndarray) -> np.ndarray:
    return low + (high - low) * uniform


def anywhere(slack: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """Corners from (0, 0) to `slack`, both ends included, from two rows of uniform numbers."""
    return (uniform.T * (slack + 1)).astype(np.int64)


def integers(count: int, uniform: np.ndarray) -> np.ndarray:
    """From 0 to `count` - 1."""
    return (uniform * count).astype(np.int64)


def normal(uniform: np.ndarray) -> np.ndarray:
    """Standard normal numbers from two rows of uniform ones, after Box and Muller."""
    return np.sqrt(-2 * np.log1p(-uniform[0])) * np.cos(2 * np.pi * uniform[1])


def beta(alpha: float, draws: Draws) -> np.ndarray:
    """A number from Beta(alpha, alpha) for each sample."""
    first, second = (_log_gamma(alpha, draws.of("gamma", number)) for number in range(2))
    return np.exp(first - np.logaddexp(first, second))


def _log_gamma(alpha: float, draws: Draws) -> np.ndarray:
    """Marsaglia and Tsang's sampler at alpha + 1, scaled down. In logarithms, or a small alpha gives 0."""
    tries = 8  # Each succeeds 95 times in 100 or more.
    uniform = draws.uniform(3 * tries + 1)
    x = normal(uniform[: 2 * tries].reshape(2, tries, -1))
    d = alpha + 2 / 3
    v = np.maximum(1 + x / np.sqrt(9 * d), 1e-30) ** 3
    accepted = np.log1p(-uniform[2 * tries : -1]) < x * x / 2 + d * (1 - v + np.log(v))
    chosen = v[accepted.argmax(0), np.arange(v.shape[1])]
    return np.log(d * chosen) + np.log1p(-uniform[-1]) / alpha


def boxes_tried(
    whole: np.ndarray, scale: tuple[float, float], ratio: tuple[float, float], uniform: np.ndarray
) -> np.ndarray:
    """(tries, samples, 2) sides of boxes with a share `scale` of the area, from 2 * tries uniform rows."""
    for_area, for_aspect = np.split(uniform, 2)
    area = whole.prod(1) * between(*scale, for_area)
    aspect = np.exp(between(math.log(ratio[0]), math.log(ratio[1]), for_aspect))
    return np.rint(np.sqrt(np.stack([area * aspect, area / aspect], 2))).astype(np.int64)
