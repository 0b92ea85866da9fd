"""The blocks and bytes of many parts, numbered through all of them, so that one array can speak of any."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensoryard.format._blocks import Extents
from tensoryard.format._part import PartEntry
from tensoryard.format._spans import SpanArrays, counted_from


class Layout:
    def __init__(self, entries: Sequence[PartEntry]) -> None:
        self.block_sizes = np.array([entry["block_size"] for entry in entries], np.int64)
        self.data_sizes = np.array([entry["data_size"] for entry in entries], np.int64)
        self.header_sizes = np.array([entry["header_size"] for entry in entries], np.int64)
        # A spare block after each part keeps runs of blocks from crossing parts.
        self.first_blocks = np.concatenate([[0], np.cumsum(-(-self.data_sizes // self.block_sizes) + 1)])
        self._first_bytes = np.cumsum(self.data_sizes) - self.data_sizes

    def positions(self, spans: SpanArrays) -> np.ndarray:
        return self._first_bytes[spans.numbers] + spans.starts

    def find(self, extents: Extents, spans: SpanArrays) -> np.ndarray:
        """Each span's address in `extents`, or 0."""
        return extents.find(self.positions(spans), spans.sizes)

    def end_blocks(self, spans: SpanArrays) -> tuple[np.ndarray, np.ndarray]:
        """The first and last block of each span. None may be empty."""
        before, size = self.first_blocks[spans.numbers], self.block_sizes[spans.numbers]
        return before + spans.starts // size, before + (spans.starts + spans.sizes - 1) // size

    def blocks_of(self, spans: SpanArrays) -> np.ndarray:
        first, last = self.end_blocks(spans)
        return counted_from(first, last - first + 1)

    def parts_of(self, blocks: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.first_blocks, blocks, side="right") - 1

    def runs(self, blocks: np.ndarray) -> SpanArrays:
        """Sorted blocks as spans of neighbours."""
        places = np.flatnonzero(np.diff(blocks, prepend=-2) != 1)
        numbers = self.parts_of(blocks[places])
        block_sizes = self.block_sizes[numbers]
        starts = (blocks[places] - self.first_blocks[numbers]) * block_sizes
        sizes = np.diff(places, append=len(blocks)) * block_sizes
        return SpanArrays(numbers, starts, np.minimum(sizes, self.data_sizes[numbers] - starts))
