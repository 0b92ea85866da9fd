"""Documents as one long stream of tokens."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensoryard._native import text
from tensoryard.fields import Strip
from tensoryard.table import Records, in_chunks

_MOST_MARKS = 1 << 21  # 16 MB.
_FINEST_STEP = 8  # A search ends this near, since a step costs as much as a few documents too many.


class Around(NamedTuple):
    firsts: np.ndarray
    stops: np.ndarray
    starts: np.ndarray  # The positions of the first documents.


class Documents:
    """Positions count tokens through all documents, with `extra` more (an eos) after each."""

    def __init__(self, records: Records, tokens: Strip, extra: int) -> None:
        self.records, self.tokens, self.extra = records, tokens, extra
        # The position of every `_stride`th document, plus one, once a search has read it.
        self._stride = max(_FINEST_STEP, 1 << (len(records) // _MOST_MARKS).bit_length())
        self._marks = np.zeros(len(records) // self._stride + 1, np.int64)

    def __reduce__(self) -> tuple[object, ...]:
        return Documents, (self.records, self.tokens, self.extra)

    def __len__(self) -> int:
        return len(self.records)

    def lengths(self, first: int, stop: int) -> np.ndarray:
        return self.records.cell_sizes(self.tokens, first, stop) // self.tokens.dtype.itemsize + self.extra

    def longer_than(self, length: int) -> np.ndarray:
        """The ids of such documents. This reads every length."""
        found = [
            c.start + np.flatnonzero(self.lengths(c.start, c.stop) > length) for c in in_chunks(len(self))
        ]
        return np.concatenate([np.empty(0, np.int64), *found])

    def positions(self, ids: np.ndarray) -> np.ndarray:
        """Where these documents start. The number of documents gives the end."""
        return self.records.bytes_before(self.tokens, ids) // self.tokens.dtype.itemsize + ids * self.extra

    def around(self, positions: np.ndarray) -> Around:
        """For each position, a short range of documents that holds it, found by bisection."""
        firsts, starts = np.zeros((2, len(positions)), np.int64)
        steps = np.full(len(positions), 1 << len(self).bit_length())
        while text.bisect(
            self._marks, self._stride, _FINEST_STEP, len(self), positions, firsts, starts, steps
        ):
            rows = np.flatnonzero(steps >= _FINEST_STEP)  # These searches have to read their next probe.
            probes = firsts[rows] + steps[rows]
            found = self.positions(probes)
            is_mark = probes % self._stride == 0
            self._marks[probes[is_mark] // self._stride] = found[is_mark] + 1
            passed = found <= positions[rows]
            firsts[rows[passed]], starts[rows[passed]] = probes[passed], found[passed]
            steps[rows] //= 2
        return Around(firsts, np.minimum(firsts + _FINEST_STEP, len(self)), starts)
