"""A worker process reads no storage, so the pieces that its clips need are fetched for it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensoryard.fields import LazyColumn
from tensoryard.format import Output, Spans
from tensoryard.transforms._chain import Sources
from tensoryard.transforms._clip import Clip
from tensoryard.transforms._draft import Draft
from tensoryard.transforms._pipeline import Pipeline
from tensoryard.transforms._random import Draws
from tensoryard.transforms._transform import Context


@dataclass
class _Kept:
    """Unread cells that keep the pieces which are read of them. Without `cells`, they give those again."""

    cells: Any
    rows: np.ndarray
    sizes: np.ndarray
    pieces_read: list[Spans]
    places: dict[tuple[int, int, int], tuple[int, int]]  # In `pieces_read`, by row, first byte and size.

    def __getitem__(self, chosen: slice | np.ndarray) -> _Kept:
        return replace(self, rows=self.rows[chosen], sizes=self.sizes[chosen])

    def pieces(self, firsts: np.ndarray, sizes: np.ndarray) -> Spans:
        keys = list(zip(self.rows.tolist(), firsts.tolist(), sizes.tolist()))
        if self.cells is not None:
            self.places.update((key, (len(self.pieces_read), at)) for at, key in enumerate(keys))
            self.pieces_read.append(self.cells[self.rows].pieces(firsts, sizes))
        addresses = [self.pieces_read[read].addresses[at] for read, at in map(self.places.__getitem__, keys)]
        return Spans(np.array(addresses, np.int64), sizes, self.pieces_read)


def cells_in_memory(
    pipeline: Pipeline, sources: Mapping[str, LazyColumn], rows: slice, ids: np.ndarray, draws: Draws
) -> dict[str, list[Any]]:
    """The cells of these rows, with all that the pipeline will read of them for samples with these draws."""
    cells: dict[str, list[Any]] = {name: [s[rows] for s in source.spans] for name, source in sources.items()}
    for name, spans in cells.items():
        field, chains = pipeline.fields[name], [chain for chain in pipeline.chains if chain.source == name]
        if not field.ranged_strips:
            continue
        if not all(chain.steps and isinstance(chain.steps[0], Clip) for chain in chains):
            for number in field.ranged_strips:
                spans[number] = spans[number].whole
            continue
        for number in field.ranged_strips:
            spans[number] = _Kept(spans[number], np.arange(len(spans[number])), spans[number].sizes, [], {})
        stored = Sources({name: field.lazy_column(spans, sources[name].ids[rows])}, 1 + pipeline.partners)
        for chain in chains:  # A clip is fetched as it is drawn, and decoded only later.
            draft = Draft(chain.name, field, stored.read(name, views=chain.count or 1))
            chain.steps[0].apply(draft, chain.for_rows(Context(ids, draws, Output())).of(0))
        for number in field.ranged_strips:
            spans[number].cells = None
    return cells
