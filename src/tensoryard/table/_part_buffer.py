"""The records of a writer's next part, in RAM."""

from __future__ import annotations

import mmap
from array import array
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from tensoryard._native import mixing
from tensoryard.fields import Cells, Ragged, Strip
from tensoryard.format import INT64, PART_BYTES, NewTensor, PartEntry, write_part
from tensoryard.storage import Buffer, Storage

_LOOSE_BYTES = 32 << 10
_SMALLEST_KEPT_BYTES = 256 << 10  # A smaller batch might keep far more than its own memory alive.


def _new_column() -> mmap.mmap:
    """Bytes to append to. Unlike a bytearray, a mapping grows without a copy, and into huge pages."""
    column = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # A kernel may have none.
        column.madvise(mmap.MADV_HUGEPAGE)
    return column


def _store(column: mmap.mmap, start: int, data: Buffer) -> int:
    """Put `data` at `start`, and return where it ends."""
    if (stop := start + len(data)) > len(column):
        column.resize(1 << (stop - 1).bit_length() if stop < PART_BYTES else stop)
    column[start:stop] = data
    return stop


# For each strip: its bytes and, if its cells vary in length, where each starts.
_Columns = list[tuple[mmap.mmap, "array[int] | None"]]
_Batch = Sequence["np.ndarray | Ragged"]  # For each strip, its cells.


class PartBuffer:
    """The first `rows` of some columns, then batches that are `kept` uncopied, then the `loose` cells.

    Only `loose` and `size` grow in place. Any other change makes a new buffer, which shares the columns and
    writes behind those rows. So this one stays whole, and `copy` works at any moment of such a change.
    """

    def __init__(
        self,
        strips: list[Strip],
        columns: _Columns | None = None,
        rows: int = 0,
        size: int = 0,
        kept: tuple[_Batch, ...] = (),
    ) -> None:
        self.strips, self._rows, self._kept = strips, rows, kept
        self._rows_before_loose = rows + sum(len(batch[0]) for batch in kept) if kept else rows
        self._columns = columns or [
            (_new_column(), array("q", [0]) if strip.shape is None else None) for strip in strips
        ]
        # The newest records' cells wait here, since moving many into the columns costs little more than one.
        self.loose: list[Buffer] = []
        self.size = size
        self.limit = size + _LOOSE_BYTES  # The size at which to move them.

    @property
    def count(self) -> int:
        return self._rows_before_loose + len(self.loose) // len(self.strips)

    def _start(self, strip: Strip, offsets: array[int] | None, row: int) -> int:
        return row * (strip.cell_bytes or 0) if offsets is None else offsets[row]

    def settled(self) -> PartBuffer:
        """The same records, all in the columns."""
        if self._kept:
            copied = PartBuffer(self.strips, self._columns, self._rows, self.size)
            for batch in self._kept:
                copied = copied.extended(batch, 0, len(batch[0]), 0)
            copied.loose = self.loose.copy()
            return copied.settled()
        if not self.loose:
            return self
        for number, (strip, (data, offsets)) in enumerate(zip(self.strips, self._columns)):
            cells, start = self.loose[number :: len(self.strips)], self._start(strip, offsets, self._rows)
            if offsets is not None:
                offsets[self._rows :] = array("q", accumulate(map(len, cells), initial=start))
            _store(data, start, b"".join(cells))
        return PartBuffer(self.strips, self._columns, self.count, self.size)

    def keeping(self, columns: Sequence[Cells], first: int, stop: int, size: int) -> PartBuffer:
        """Like `extended`, for columns that never change. Large arrays are written from where they lie."""
        batch = [cells[first:stop] for cells in columns if isinstance(cells, np.ndarray | Ragged)]
        if size < _SMALLEST_KEPT_BYTES or len(batch) < len(columns):
            return self.extended(columns, first, stop, size)
        before = self.settled() if self.loose else self
        return PartBuffer(self.strips, self._columns, before._rows, self.size + size, (*before._kept, batch))

    def extended(self, columns: Sequence[Cells], first: int, stop: int, size: int) -> PartBuffer:
        """These records, and rows `first` to `stop` of `columns`."""
        rows = self.settled()._rows
        for strip, (data, offsets), cells in zip(self.strips, self._columns, columns):
            start = self._start(strip, offsets, rows)
            if offsets is not None:
                del offsets[rows + 1 :]
            if isinstance(cells, np.ndarray):
                _store(data, start, cells[first:stop].reshape(-1).data)
            elif isinstance(cells, Ragged):
                ragged = cells[first:stop]
                _store(data, start, ragged.joined.data)
                if offsets is not None:
                    offsets.frombytes((ragged.offsets[1:] - ragged.offsets[0] + start).tobytes())
            else:
                for cell in cells[first:stop]:
                    start = _store(data, start, cell)
                    if offsets is not None:
                        offsets.append(start)
        return PartBuffer(self.strips, self._columns, rows + stop - first, self.size + size)

    def copy(self) -> PartBuffer:
        """The same records, in columns of their own."""
        copy = PartBuffer(self.strips, None, self._rows, self.size, self._kept)
        copy.loose = self.loose.copy()
        for strip, (data, offsets), (new_data, new_offsets) in zip(self.strips, self._columns, copy._columns):
            _store(new_data, 0, data[: self._start(strip, offsets, self._rows)])
            if offsets is not None and new_offsets is not None:
                new_offsets[:] = offsets[: self._rows + 1]
        return copy

    def read(self, row: int) -> list[memoryview]:
        if self._kept:
            return self.settled().read(row)
        if row >= self._rows:
            first = (row - self._rows) * len(self.strips)
            return [memoryview(bytes(cell)) for cell in self.loose[first : first + len(self.strips)]]
        return [
            memoryview(data[self._start(strip, offsets, row) : self._start(strip, offsets, row + 1)])
            for strip, (data, offsets) in zip(self.strips, self._columns)
        ]

    def _runs(self, number: int) -> list[_Run]:
        """A strip's cells, but for the loose ones."""
        strip, (column, offsets) = self.strips[number], self._columns[number]
        data = np.frombuffer(column, np.uint8, self._start(strip, offsets, self._rows))
        runs = [_Run(data, self._rows, np.frombuffer(offsets or b"", np.int64)[: self._rows + 1])]
        for cells in (batch[number] for batch in self._kept):
            if isinstance(cells, Ragged):
                runs.append(_Run(cells.joined, len(cells), cells.offsets - cells.offsets[0]))
            else:
                runs.append(_Run(cells.reshape(-1), len(cells), np.empty(0, np.int64)))
        return runs

    def write(self, storage: Storage, name: str) -> PartEntry:
        if self.loose:
            return self.settled().write(storage, name)
        tensors, digest, content_bytes = [], 0, 0
        for number, strip in enumerate(self.strips):
            runs = self._runs(number)
            chunks, size = [run.data.data for run in runs], sum(len(run.data) for run in runs)
            if strip.derived and not size:
                continue
            if strip.shape is None:
                width = strip.dtype.itemsize
                starts = np.cumsum(np.concatenate([[0], *(np.diff(run.starts) for run in runs)])) // width
                tensors.append(NewTensor(strip.name, strip.dtype, (size // width,), chunks))
                tensors.append(NewTensor(strip.offsets_name, INT64, starts.shape, [starts.tobytes()]))
            else:
                tensors.append(NewTensor(strip.name, strip.dtype, (self.count, *strip.shape), chunks))
            if not strip.derived:
                digest += (xxh3_64_intdigest(strip.name.encode()) | 1) * _digest(runs)
                content_bytes += size
        entry = write_part(storage, name, tensors)
        return {**entry, "records": self.count, "bytes": content_bytes, "digest": f"{digest % 2**64:016x}"}


class _Run(NamedTuple):
    """Cells that lie one after the other."""

    data: np.ndarray
    rows: int
    starts: np.ndarray  # Empty if the cells are equally long.


def _digest(runs: Sequence[_Run]) -> int:
    firsts = accumulate((run.rows for run in runs), initial=0)
    return sum(
        pow(mixing.GOLDEN, first, 2**64) * mixing.digest_rows(*run) for first, run in zip(firsts, runs)
    )
