"""Spans of bytes, as arrays with one entry for each: where they lie in parts, and where in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensoryard._native import memory, rows


class SpanArrays(NamedTuple):
    """Spans in the data of parts."""

    numbers: np.ndarray  # Of their parts.
    starts: np.ndarray
    sizes: np.ndarray

    def where(self, chosen: np.ndarray) -> SpanArrays:
        return SpanArrays(self.numbers[chosen], self.starts[chosen], self.sizes[chosen])


@dataclass
class Spans:
    """Checked bytes in memory, valid while this object lives."""

    addresses: np.ndarray
    sizes: np.ndarray | int  # One number if they are all equal.
    owners: Sequence[Any]

    def __len__(self) -> int:
        return len(self.addresses)

    def __getitem__(self, chosen: slice | np.ndarray) -> Spans:
        sizes = self.sizes if isinstance(self.sizes, int) else self.sizes[chosen]
        return Spans(self.addresses[chosen], sizes, self.owners)

    def views(self) -> list[memoryview]:
        """The spans as views that do not keep the memory alive: copy from them while `self` lives."""
        sizes = np.broadcast_to(self.sizes, len(self))
        return list(map(memory.view, self.addresses.tolist(), sizes.tolist()))

    def copies(self, as_text: bool = False) -> list[Any]:
        """Each span as bytes, or as the str that it spells in UTF-8, lone surrogates included."""
        return memory.copies(self.addresses, np.full(len(self), self.sizes), as_text)

    def gather(self, out: np.ndarray, threads: int = 1) -> np.ndarray:
        """Copy spans of one size into the rows of the contiguous array `out`."""
        assert isinstance(self.sizes, int) and out.nbytes == self.sizes * len(self)
        rows.gather(0, 1, self.addresses, self.sizes, address_of(out), threads)
        return out


def address_of(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def counted_from(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """range(start, start + count) for each pair, one after the other."""
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


def sorted_set(values: np.ndarray) -> np.ndarray:
    """np.unique, which recent NumPy computes many times more slowly, by hashing."""
    values = np.sort(values)
    return values[np.diff(values, prepend=-1) != 0]
