"""Reading only pieces of the cells of a field's `ranged_strips`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tensoryard.format import Spans


def read_pieces(cells: Any, firsts: np.ndarray, sizes: np.ndarray) -> Spans:
    """`sizes` bytes of each of `cells`, from its byte `firsts` on. They are in memory, or still unread."""
    if isinstance(cells, Spans):
        return Spans(cells.addresses + firsts, sizes, cells.owners)
    return cells.pieces(firsts, sizes)


@dataclass
class Within:
    """Unread cells that lie inside larger ones, as those of a list's values do."""

    outer: Any
    starts: np.ndarray
    sizes: np.ndarray

    def __getitem__(self, chosen: slice | np.ndarray) -> Within:
        return Within(self.outer[chosen], self.starts[chosen], self.sizes[chosen])

    def pieces(self, firsts: np.ndarray, sizes: np.ndarray) -> Spans:
        return read_pieces(self.outer, self.starts + firsts, sizes)

    @cached_property
    def _whole(self) -> Spans:
        return read_pieces(self.outer, self.starts, self.sizes)

    def views(self) -> list[memoryview]:
        return self._whole.views()
