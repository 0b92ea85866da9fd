"""Finding and grouping the equal elements of arrays, with no loop over them."""

from __future__ import annotations

from itertools import pairwise

import numpy as np


def narrowed(numbers: np.ndarray) -> np.ndarray:
    """Numbers from 0 up, in the smallest dtype that holds them."""
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0)))


def stable_order(labels: np.ndarray) -> np.ndarray:
    return np.argsort(narrowed(labels), kind="stable")  # Up to 16 bits, NumPy sorts in linear time.


def split_by(labels: np.ndarray, label_count: int) -> list[np.ndarray]:
    """For each label, the places that have it, in order."""
    order = stable_order(labels)
    stops = np.bincount(labels, minlength=label_count).cumsum().tolist()
    return [order[start:stop] for start, stop in pairwise([0, *stops])]


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Where each of some stretches begins, if they are laid end to end."""
    return lengths.cumsum() - lengths


def starts_of_runs(*columns: np.ndarray) -> np.ndarray:
    """The places at which any column differs from the place before, and the first."""
    is_new = np.ones(len(columns[0]), bool)
    is_new[1:] = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return np.flatnonzero(is_new)


def sorted_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The stable order of a matrix's rows, and the places in it at which a new row begins."""
    varying = [column for column in rows.T if (column != column[:1]).any()]
    if not varying:
        return np.arange(len(rows)), np.arange(min(len(rows), 1))
    order = np.lexsort(varying[::-1])
    return order, starts_of_runs(*(column[order] for column in varying))


def first_equals(keys: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """For each place, the first one with the same key and the same hash."""
    runs = starts_of_runs(keys, hashes)  # Neighbours are often equal, and one of them is enough to sort.
    order = runs[np.argsort(hashes[runs])]
    order = order[stable_order(keys[order])]
    starts = starts_of_runs(keys[order], hashes[order])
    firsts = np.empty(len(keys), np.int64)
    firsts[order] = np.repeat(np.minimum.reduceat(order, starts), np.diff(starts, append=len(order)))
    return np.repeat(firsts[runs], np.diff(runs, append=len(keys)))
