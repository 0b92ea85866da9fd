"""Sequences whose tokens are in memory, and which are written straight into a batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensoryard._native import text
from tensoryard.fields import Strip
from tensoryard.format import Spans, address_of


class Layout(NamedTuple):
    length: int
    tokens: Strip
    labels: Strip | None
    mask: Strip | None
    eos: int | None
    pad: int


@dataclass(frozen=True)
class Rows:
    """Row i is the pieces from `borders[i]` to `borders[i + 1]`: each is a document, or a part of one."""

    layout: Layout
    borders: np.ndarray
    counts: np.ndarray  # The tokens of each piece.
    stored: np.ndarray  # As many, or one fewer if the last is an eos.
    tokens: Spans
    labels: Spans | None
    mask: Spans | None

    def __len__(self) -> int:
        return len(self.borders) - 1

    def has_negative_mask(self) -> bool:
        if self.mask is None or self.layout.mask is None:
            return False
        return text.any_negative(self.mask.addresses, self.stored, _kind(self.layout.mask))

    def write(self, column: str, rows: slice, out: np.ndarray) -> None:
        layout = self.layout
        where = self.borders[rows.start : rows.stop + 1], self.counts, layout.length, out.reshape(-1)
        if column == "position_ids":
            text.fill_positions(*where)
            return
        cells, strip = self.tokens, layout.tokens
        if column == "labels" and self.labels is not None and layout.labels is not None:
            cells, strip = self.labels, layout.labels
        tokens = cells.addresses, self.stored, _kind(strip)
        text.fill_tokens(*where, *tokens, layout.eos or 0, layout.pad, column == "labels")
        if column == "labels" and self.mask is not None and layout.mask is not None:
            text.mask_labels(*where, self.mask.addresses, self.stored, _kind(layout.mask))


def _kind(strip: Strip) -> int:
    return -strip.dtype.itemsize if strip.dtype.carrier.kind == "i" else strip.dtype.itemsize


class RowSpans(Spans):
    """One column of some rows. It takes memory of its own only for a caller who asks for its addresses."""

    def __init__(self, source: Rows, column: str, rows: slice) -> None:
        self._source, self._column, self._rows = source, column, rows
        self._written: list[np.ndarray] = []
        self.sizes, self.owners = 8 * source.layout.length, self._written

    def __len__(self) -> int:
        return self._rows.stop - self._rows.start

    def __getitem__(self, chosen: Any) -> Spans:
        if not isinstance(chosen, slice) or chosen.step is not None:
            return super().__getitem__(chosen)
        rows = range(self._rows.start, self._rows.stop)[chosen]
        return RowSpans(self._source, self._column, slice(rows.start, rows.start + len(rows)))

    @property
    def addresses(self) -> np.ndarray:  # type: ignore[override]
        if not self._written:
            self._written.append(self.gather(np.empty((len(self), self._source.layout.length), np.int64)))
        return address_of(self._written[0]) + np.arange(len(self)) * self.sizes

    def gather(self, out: np.ndarray, threads: int = 1) -> np.ndarray:
        assert out.nbytes == self.sizes * len(self)
        self._source.write(self._column, self._rows, out.view(np.int64))
        return out
