"""Documents as one long stream of tokens."""

from __future__ import annotations

import numpy as np

from tensoryard.fields import Strip
from tensoryard.table import Records

_MOST_MARKS = 1 << 21  # 16 MB.
_FINEST_STEP = 8  # A search ends this near, since a step costs as much as a few documents too many.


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

    def positions(self, ids: np.ndarray) -> np.ndarray:
        """Where these documents start. The number of documents gives the end."""
        return self.records.bytes_before(self.tokens, ids) // self.tokens.dtype.itemsize + ids * self.extra

    def around(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each position, the start and stop of a short range of documents that holds it."""
        firsts, step = np.zeros_like(positions), 1 << len(self).bit_length()
        last = max(len(self) - 1, 0) // _FINEST_STEP * _FINEST_STEP
        while (step := step // 2) >= _FINEST_STEP:
            probes = firsts + step
            inside = probes <= last
            probes *= inside
            found = self._marked(probes) if step >= self._stride else self.positions(probes)
            firsts += step * (inside & (found <= positions))
        return firsts, np.minimum(firsts + _FINEST_STEP, len(self))

    def _marked(self, ids: np.ndarray) -> np.ndarray:
        """As `positions`, but what is read of multiples of the stride is remembered."""
        marks = ids // self._stride
        found = self._marks[marks]
        if not found.all():
            unknown = marks[found == 0]
            self._marks[unknown] = self.positions(unknown * self._stride) + 1
            found = self._marks[marks]
        return found - 1
