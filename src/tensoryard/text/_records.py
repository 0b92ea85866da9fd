"""The records of `ty.sequences`, which are put together from pieces of documents as they are read."""

from __future__ import annotations

import json
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from tensoryard._native import text
from tensoryard.errors import MismatchError
from tensoryard.fields import Array, Schema, Strip, strips_of
from tensoryard.format import Blocks, Spans
from tensoryard.table import Chained, Locations, Records, Stored, Summary, ids_of, in_chunks
from tensoryard.text._documents import Documents
from tensoryard.text._packing import PACKING_VERSION, BestFit, Cut
from tensoryard.text._rows import Layout, Rows, RowSpans

_TOKENS_AT_A_TIME = 1 << 24  # When reading ahead.
NEGATIVE_MASK = (
    "the mask has negative numbers, and only its zeros would be left out of the loss; if it holds labels, "
    "leave mask= out and name that field 'labels', by documents.rename"
)
DROP_LABELS = ". If 'labels' means something else, pass documents.drop(['labels'])"


class _Pieces(NamedTuple):
    borders: np.ndarray
    counts: np.ndarray
    stored: np.ndarray
    tokens: Locations
    labels: Locations | None
    mask: Locations | None


class Sequences(Records):
    """`labels` are kept apart from the documents' tokens and mask, since they have no part in the summary."""

    def __init__(
        self,
        documents: Documents,
        labels: Records | None,
        packing: Cut | BestFit,
        layout: Layout,
        truncated: bool,
    ) -> None:
        self._documents, self._labels, self._packing, self._layout = documents, labels, packing, layout
        self._truncated = truncated
        self.strips = strips_of(schema_of(layout.length))

    def __len__(self) -> int:
        return int(self._packing.rows_before[-1])

    @property
    def least_run(self) -> int:
        return self._packing.least_run

    def find(self, strips: Sequence[Strip], ids: np.ndarray, blocks: Blocks | None = None) -> list[Spans]:
        pieces = self._pieces(ids, blocks, ahead=False)
        tokens = pieces.tokens.read(blocks)
        labels, mask = (None if each is None else each.read(blocks) for each in (pieces.labels, pieces.mask))
        rows = Rows(self._layout, pieces.borders, pieces.counts, pieces.stored, tokens, labels, mask)
        if rows.has_negative_mask():
            raise ValueError(NEGATIVE_MASK)
        return [RowSpans(rows, strip.name, slice(0, len(ids))) for strip in strips]

    def hold(self, strips: Sequence[Strip], ranges: np.ndarray, blocks: Blocks) -> None:
        ids = ids_of(ranges)
        for some in in_chunks(len(ids), _TOKENS_AT_A_TIME // self._layout.length):
            pieces = self._pieces(ids[some], blocks, ahead=True)
            for cells in pieces.tokens, pieces.labels, pieces.mask:
                if cells is not None:
                    cells.hold(blocks)

    def _pieces(self, ids: np.ndarray, blocks: Blocks | None, ahead: bool) -> _Pieces:
        """Only what the rows take of each document is read, since one may be a whole book."""
        layout, records = self._layout, self._documents.records
        contents = self._packing.contents(self._documents, ids, layout.length)
        tokens = records.locations(layout.tokens, contents.documents, blocks, ahead)
        lengths = tokens.sizes // layout.tokens.dtype.itemsize
        borders = np.concatenate([[0], np.cumsum(contents.counts)])
        firsts, counts = np.empty((2, len(lengths)), np.int64)
        text.trim(borders, contents.skips, lengths + self._documents.extra, layout.length, firsts, counts)
        firsts = np.minimum(firsts, lengths)
        stored = np.minimum(counts, lengths - firsts)

        def narrowed(cells: Locations, strip: Strip) -> Locations:
            return cells.narrowed(firsts * strip.dtype.itemsize, stored * strip.dtype.itemsize)

        def beside(source: Records | None, strip: Strip | None) -> Locations | None:
            if source is None or strip is None:
                return None
            cells = source.locations(strip, contents.documents, blocks, ahead)
            check_lengths(strip.name, cells.sizes // strip.dtype.itemsize, lengths, contents.documents)
            return narrowed(cells, strip)

        labels, mask = beside(self._labels, layout.labels), beside(records, layout.mask)
        return _Pieces(borders, counts, stored, narrowed(tokens, layout.tokens), labels, mask)

    def locations(self, strip: Strip, ids: np.ndarray, blocks: Blocks | None, ahead: bool) -> Locations:
        raise ValueError(_COMPUTED)

    def bytes_before(self, strip: Strip, ids: np.ndarray) -> np.ndarray:
        raise ValueError(_COMPUTED)

    def summary(self) -> Summary:
        """Stored states depend on all of this: the digest names their records, and the bytes set runs."""
        layout, documents = self._layout, self._documents
        recipe = [PACKING_VERSION, type(self._packing).__name__, layout.length, layout.eos]
        if self._truncated:
            recipe.append("truncate")
        digest = xxh3_64_intdigest(json.dumps(recipe).encode(), seed=documents.records.summary().digest)
        # What is read for the rows, and not what they expand to: each strip, and an offset for each cell.
        end = np.array([len(documents)])
        read = sum(
            int(documents.records.bytes_before(s, end)[0]) + 8 * len(documents)
            for s in documents.records.strips
        )
        return Summary(len(self), read, digest)

    def sources(self) -> list[Stored]:
        return self._documents.records.sources()

    @property
    def kind(self) -> Hashable:
        return type(self._packing).__name__, self._layout, self._truncated

    @classmethod
    def merged(cls, pieces: Sequence[Sequences]) -> Records:
        first = pieces[0]
        records = Chained([piece._documents.records for piece in pieces])
        packing = first._packing.merged([piece._packing for piece in pieces])  # type: ignore[misc]
        documents = Documents(records, first._layout.tokens, first._documents.extra)
        labels = [piece._labels for piece in pieces if piece._labels is not None]
        return Sequences(
            documents, Chained(labels) if labels else None, packing, first._layout, first._truncated
        )


_COMPUTED = "these records are sequences already; make sequences of the documents, or store these by ty.pack"


def schema_of(length: int) -> Schema:
    return dict.fromkeys(["input_ids", "labels", "position_ids"], Array("int64", (length,)))


def check_lengths(
    role: str, entries: np.ndarray, lengths: np.ndarray, ids: np.ndarray, names: str = ""
) -> None:
    if len(wrong := np.flatnonzero(entries != lengths)):
        row = wrong[0]
        raise MismatchError(
            f"document {ids[row]} has {lengths[row]} tokens, and its {role} {entries[row]} entries{names}; "
            f"each token needs one, and an eos that is added none{DROP_LABELS if role == 'labels' else ''}"
        )
