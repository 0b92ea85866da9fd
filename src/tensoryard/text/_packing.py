"""Which documents make up each sequence. Loader states depend on every detail: see PACKING_VERSION."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensoryard._native import text
from tensoryard.format import counted_from
from tensoryard.table import in_chunks
from tensoryard.text._documents import Documents

PACKING_VERSION = 1
_TAILS = -1  # As a skip: the row takes what is left of each document after its whole rows.
_DOCUMENTS_AT_A_TIME = 1 << 20  # No window of best fit crosses a multiple of this.
_WINDOWS_IN_A_RUN = 8


class Contents(NamedTuple):
    """For each row: the documents that it takes from, less `skips` tokens at the start, until it is full."""

    counts: np.ndarray
    documents: np.ndarray  # Of all rows, one after the other.
    skips: np.ndarray


@dataclass(frozen=True, eq=False)
class Cut:
    """Documents are joined, and cut into rows. Each of several streams is padded by itself.

    The arrays have an entry for the start of each stream, and one for the end.
    """

    rows_before: np.ndarray
    documents_before: np.ndarray
    tokens_before: np.ndarray
    least_run = 1

    @classmethod
    def of(cls, documents: Documents, length: int) -> Cut:
        tokens = int(documents.positions(np.array([len(documents)]))[0])
        return cls(np.array([0, -(-tokens // length)]), np.array([0, len(documents)]), np.array([0, tokens]))

    @classmethod
    def merged(cls, packings: Sequence[Cut]) -> Cut:
        return cls(
            _joined_sums([each.rows_before for each in packings]),
            _joined_sums([each.documents_before for each in packings]),
            _joined_sums([each.tokens_before for each in packings]),
        )

    def contents(self, documents: Documents, rows: np.ndarray, length: int) -> Contents:
        streams = np.searchsorted(self.rows_before, rows, side="right") - 1
        starts = self.tokens_before[streams] + (rows - self.rows_before[streams]) * length
        stops = np.minimum(starts + length, self.tokens_before[streams + 1])
        found, count = documents.around(np.concatenate([starts, stops - 1])), len(rows)
        firsts = found.firsts[:count]
        counts = np.minimum(found.stops[count:], self.documents_before[streams + 1]) - firsts
        return Contents(counts, counted_from(firsts, counts), starts - found.starts[:count])


@dataclass(frozen=True, eq=False)
class BestFit:
    """Only documents longer than a row are cut. Their tails and the short ones share rows, window by window.

    A window's rows are its documents' whole rows, and then the shared ones (native/text/best_fit.h).
    """

    row_of_tail: np.ndarray  # For each document, counted among its window's shared rows.
    # For each window, and for the end:
    rows_before: np.ndarray
    documents_before: np.ndarray
    whole_before_window: np.ndarray
    # For each document that fills whole rows, and in the second for the end:
    long_documents: np.ndarray
    whole_before_long: np.ndarray

    @classmethod
    def of(cls, documents: Documents, length: int, truncate: bool = False) -> BestFit:
        """With `truncate`, a longer document gives one whole row, and no tail."""

        def lengths(chunk: slice) -> np.ndarray:
            whole = documents.lengths(chunk.start, chunk.stop)
            return np.minimum(whole, length) if truncate else whole

        row_of_tail = np.empty(len(documents), np.uint16)
        chunks = list(in_chunks(len(documents), _DOCUMENTS_AT_A_TIME)) or [slice(0, 0)]
        packed = [cls._of(lengths(chunk), length, row_of_tail[chunk]) for chunk in chunks]
        return cls.merged(packed, row_of_tail)

    @classmethod
    def _of(cls, lengths: np.ndarray, length: int, row_of_tail: np.ndarray) -> BestFit:
        sizes, shared_rows = np.empty((2, len(lengths)), np.int64)
        windows = text.best_fit(lengths, length, row_of_tail, sizes, shared_rows)
        documents_before = _sums(sizes[:windows])
        long_documents = np.flatnonzero(lengths >= length)
        whole_before_long = _sums(lengths[long_documents] // length)
        whole_before_window = whole_before_long[np.searchsorted(long_documents, documents_before)]
        rows_before = whole_before_window + _sums(shared_rows[:windows])
        return cls(
            row_of_tail, rows_before, documents_before, whole_before_window, long_documents, whole_before_long
        )

    @classmethod
    def merged(cls, packings: Sequence[BestFit], row_of_tail: np.ndarray | None = None) -> BestFit:
        starts = _sums(np.array([len(each.row_of_tail) for each in packings]))
        return cls(
            np.concatenate([each.row_of_tail for each in packings]) if row_of_tail is None else row_of_tail,
            _joined_sums([each.rows_before for each in packings]),
            _joined_sums([each.documents_before for each in packings]),
            _joined_sums([each.whole_before_window for each in packings]),
            np.concatenate([each.long_documents + start for each, start in zip(packings, starts)]),
            _joined_sums([each.whole_before_long for each in packings]),
        )

    @property
    def least_run(self) -> int:
        """A shared row takes from all over its window, so the runs of a quasi-random order span several."""
        shared_rows = np.diff(self.rows_before - self.whole_before_window)
        rows = np.diff(self.rows_before)
        in_mean_window = int(shared_rows @ rows) // max(int(rows.sum()), 1)  # The mean is over rows.
        return max(1, _WINDOWS_IN_A_RUN * in_mean_window)

    def contents(self, documents: Documents, rows: np.ndarray, length: int) -> Contents:
        windows = np.searchsorted(self.rows_before, rows, side="right") - 1
        whole = self.whole_before_window[windows] + rows - self.rows_before[windows]
        shared = whole - self.whole_before_window[windows + 1]
        is_shared = shared >= 0

        windows, tail_counts = windows[is_shared], np.empty(np.count_nonzero(is_shared), np.int64)
        bounds = self.documents_before[windows], self.documents_before[windows + 1]
        tails = np.frombuffer(
            text.members(self.row_of_tail, *bounds, shared[is_shared], tail_counts), np.int64
        )

        whole = whole[~is_shared]
        longs = np.searchsorted(self.whole_before_long, whole, side="right") - 1

        counts, skips = np.ones_like(rows), np.full_like(rows, _TAILS)
        counts[is_shared], skips[~is_shared] = tail_counts, (whole - self.whole_before_long[longs]) * length
        is_tail = np.repeat(is_shared, counts)
        members = np.empty(len(is_tail), np.int64)
        members[is_tail], members[~is_tail] = tails, self.long_documents[longs]
        return Contents(counts, members, skips)


def _sums(counts: np.ndarray) -> np.ndarray:
    """The sum before each of `counts`, and the total."""
    return np.concatenate([[0], np.cumsum(counts)])


def _joined_sums(sums: Sequence[np.ndarray]) -> np.ndarray:
    return _sums(np.concatenate([np.diff(each) for each in sums]))
