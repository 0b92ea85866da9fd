"""A worker process reads no storage, so the pieces that its clips need are fetched for it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensoryard.fields import LazyColumn
from tensoryard.format import Output, Spans
from tensoryard.transforms._chain import Chain, Sources
from tensoryard.transforms._clip import Clip
from tensoryard.transforms._draft import Draft
from tensoryard.transforms._nesting import Nesting
from tensoryard.transforms._pipeline import Pipeline
from tensoryard.transforms._random import Draws
from tensoryard.transforms._transform import Context


@dataclass
class _Fetched:
    """Some cells' pieces that were read before, for a worker that asks for the same ones."""

    rows: np.ndarray
    sizes: np.ndarray  # Of the whole cells.
    reads: list[Spans]
    places: dict[tuple[int, int, int], tuple[int, int]]  # From (row, first byte, size) to a span in `reads`.

    def __getitem__(self, chosen: slice | np.ndarray) -> _Fetched:
        return replace(self, rows=self.rows[chosen], sizes=self.sizes[chosen])

    def _keys(self, firsts: np.ndarray, sizes: np.ndarray) -> list[tuple[int, int, int]]:
        return list(zip(self.rows.tolist(), firsts.tolist(), sizes.tolist()))

    def pieces(self, firsts: np.ndarray, sizes: np.ndarray) -> Spans:
        places = [self.places[key] for key in self._keys(firsts, sizes)]
        addresses = np.array([self.reads[read].addresses[at] for read, at in places], np.int64)
        return Spans(addresses, sizes, self.reads)


@dataclass
class _Fetching(_Fetched):
    """Reads pieces of `unread` cells from storage, and keeps them."""

    unread: Any

    def pieces(self, firsts: np.ndarray, sizes: np.ndarray) -> Spans:
        self.places.update((key, (len(self.reads), at)) for at, key in enumerate(self._keys(firsts, sizes)))
        self.reads.append(self.unread[self.rows].pieces(firsts, sizes))
        return self.reads[-1]

    def done(self) -> _Fetched:
        return _Fetched(self.rows, self.sizes, self.reads, self.places)


def cells_in_memory(
    pipeline: Pipeline, sources: Mapping[str, LazyColumn], rows: slice, ids: np.ndarray, draws: Draws
) -> dict[str, list[Any]]:
    """The cells of these rows, with all that the pipeline will read of them for samples with these draws."""
    cells: dict[str, list[Any]] = {name: [s[rows] for s in source.spans] for name, source in sources.items()}
    for name, spans in cells.items():
        field, chains = pipeline.fields[name], [chain for chain in pipeline.chains if chain.source == name]
        if not field.ranged_strips:
            continue
        if not all(map(_takes_only_clips, chains)):
            for number in field.ranged_strips:
                spans[number] = spans[number].whole
            continue
        for number in field.ranged_strips:
            unread = spans[number]
            spans[number] = _Fetching(np.arange(len(unread)), unread.sizes, [], {}, unread)
        stored = Sources({name: field.lazy_column(spans, sources[name].ids[rows])}, 1 + pipeline.partners)
        for chain in chains:  # A clip is fetched as it is drawn, and decoded only later.
            nesting, videos = Nesting.of(stored.read(name), chain.field)
            if len(videos):
                views = Sources({name: videos}).read(name, views=chain.count or 1)
                context = chain.for_rows(nesting.for_values(Context(ids, draws, Output())))
                chain.steps[0].apply(Draft(chain.name, chain.field, views), context.of(0))
        for number in field.ranged_strips:
            spans[number] = spans[number].done()
    return cells


def _takes_only_clips(chain: Chain) -> bool:
    """A value that follows another column stays whole where that one is None."""
    may_stay_whole = any(leader.is_nested for leader in chain.leaders.values())
    return bool(chain.steps) and isinstance(chain.steps[0], Clip) and not may_stay_whole
