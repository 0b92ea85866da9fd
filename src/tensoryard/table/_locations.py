"""Where cells lie in parts, for those who need their sizes or a piece of each before reading any."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensoryard.format import Blocks, PartSet, SpanArrays, Spans


class Locations(NamedTuple):
    part_sets: Sequence[PartSet]
    spans: SpanArrays
    owners: np.ndarray | None = None  # Which set each span lies in, if there are several.

    @staticmethod
    def interleaved(groups: Sequence[tuple[np.ndarray, Locations]], count: int) -> Locations:
        """From groups that each say which of `count` rows they fill."""
        part_sets: list[PartSet] = []
        spans, owners = np.empty((3, count), np.int64), np.empty(count, np.int64)
        for rows, group in groups:
            spans[:, rows] = group.spans
            owners[rows] = len(part_sets) + (0 if group.owners is None else group.owners)
            part_sets += group.part_sets
        return Locations(part_sets, SpanArrays(*spans), owners)

    @property
    def sizes(self) -> np.ndarray:
        return self.spans.sizes

    def narrowed(self, firsts: np.ndarray, sizes: np.ndarray) -> Locations:
        """`sizes` bytes of each cell, from its byte `firsts` on. They must lie inside it."""
        return self._replace(spans=SpanArrays(self.spans.numbers, self.spans.starts + firsts, sizes))

    def read(self, blocks: Blocks | None) -> Spans:
        if self.owners is None:
            return self.part_sets[0].locate(*self.spans, blocks)
        addresses, owners = np.empty_like(self.sizes), []
        for parts, rows in self._by_set():
            owners.append(parts.locate(*self.spans.where(rows), blocks))
            addresses[rows] = owners[-1].addresses
        return Spans(addresses, self.sizes, owners)

    def hold(self, blocks: Blocks) -> None:
        for parts, rows in self._by_set():
            parts.hold([self.spans.where(rows)], blocks)

    def _by_set(self) -> Iterator[tuple[PartSet, np.ndarray]]:
        owners = np.zeros_like(self.sizes) if self.owners is None else self.owners
        return ((parts, owners == number) for number, parts in enumerate(self.part_sets))
