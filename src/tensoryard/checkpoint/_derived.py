"""Tensors that no file holds, but that are made of stored ones as they are read, such as fused experts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tensoryard.checkpoint._boxes import Shape


class Piece(NamedTuple):
    """A box of a derived tensor that is a box of another tensor, perhaps with its dimensions rearranged."""

    offsets: Shape
    sizes: Shape
    source: int
    source_offsets: Shape
    source_dims: tuple[int | None, ...]  # For each dimension. Those that only one side has are one long.

    def within(self, offsets: Shape, sizes: Shape) -> Piece | None:
        """The part that lies in a box, if any does."""
        starts = tuple(map(max, self.offsets, offsets))
        stops = [min(a + m, b + n) for a, m, b, n in zip(self.offsets, self.sizes, offsets, sizes)]
        lengths = tuple(stop - start for start, stop in zip(starts, stops))
        if any(length <= 0 for length in lengths):
            return None
        source_offsets = list(self.source_offsets)
        for dim, start, first in zip(self.source_dims, starts, self.offsets):
            if dim is not None:
                source_offsets[dim] += start - first
        return Piece(starts, lengths, self.source, tuple(source_offsets), self.source_dims)

    def as_in_source(self, box: torch.Tensor) -> torch.Tensor:
        """A view of this piece's box, with the dimensions of the source."""
        sizes, strides = [1] * len(self.source_offsets), [1] * len(self.source_offsets)
        for dim, size, stride in zip(self.source_dims, box.shape, box.stride()):
            if dim is not None:
                sizes[dim], strides[dim] = size, stride
        return box.detach().as_strided(sizes, strides, box.storage_offset())


@dataclass(frozen=True)
class Computed:
    """A function of whole tensors, which must all be in memory for it."""

    sources: list[int]
    function: Callable[[list[torch.Tensor]], torch.Tensor]


Derived = list[Piece] | Computed


def sources_of(derived: Derived) -> list[int]:
    return derived.sources if isinstance(derived, Computed) else [piece.source for piece in derived]
