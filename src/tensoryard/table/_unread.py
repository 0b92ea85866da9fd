"""Cells that are located but not read, for a field that wants only pieces of them."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from tensoryard.format import Spans
from tensoryard.table._locations import Locations


class Unread:
    """It stands for the `Spans` of one of a field's `ranged_strips`."""

    def __init__(self, locations: Locations) -> None:
        self._locations, self.sizes = locations, locations.sizes

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, chosen: slice | np.ndarray) -> Unread:
        part_sets, spans, owners = self._locations
        rows = np.arange(len(self))[chosen]
        return Unread(Locations(part_sets, spans.where(rows), None if owners is None else owners[rows]))

    def pieces(self, firsts: np.ndarray, sizes: np.ndarray) -> Spans:
        """Read and check `sizes` bytes of each cell, from its byte `firsts` on."""
        return self._locations.narrowed(firsts, sizes).read(None)

    @cached_property
    def whole(self) -> Spans:
        return self._locations.read(None)

    def views(self) -> list[memoryview]:
        return self.whole.views()
