"""The records of a writer's next part, in RAM."""

from __future__ import annotations

import mmap
from array import array
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

import numpy as np
from xxhash import xxh3_64_intdigest

from tensoryard._native import mixing
from tensoryard.fields import Cells, Ragged, Strip
from tensoryard.format import INT64, PART_BYTES, NewTensor, PartEntry, write_part
from tensoryard.storage import Buffer, Storage

_LOOSE_BYTES = 32 << 10


def _new_column() -> mmap.mmap:
    """Bytes to append to. Unlike a bytearray, a mapping grows without a copy, and into huge pages."""
    column = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # A kernel may have none.
        column.madvise(mmap.MADV_HUGEPAGE)
    return column


def _append(column: mmap.mmap, data: Buffer) -> None:
    if (size := column.tell() + len(data)) > len(column):
        column.resize(1 << (size - 1).bit_length() if size < PART_BYTES else size)
    column.write(data)


class PartBuffer:
    def __init__(self, strips: list[Strip]) -> None:
        self.strips = strips
        self.count = self.size = 0
        # For each strip: its bytes and, if its cells vary in length, where each starts.
        self.columns = [(_new_column(), array("q", [0]) if strip.shape is None else None) for strip in strips]
        # The newest records' cells wait here, since moving many into the columns costs little more than one.
        self._loose: list[Buffer] = []
        self._settled_size = 0

    def append(self, cells: Sequence[Buffer], size: int) -> None:
        if self.size > self._settled_size + _LOOSE_BYTES:
            self._settle()
        self._loose += cells
        self.count += 1
        self.size += size

    def _settle(self) -> None:
        """Move the loose cells into the columns. After an interruption it starts over."""
        if not self._loose:
            return
        settled = self.count - len(self._loose) // len(self.strips)
        for number, (strip, (data, offsets)) in enumerate(zip(self.strips, self.columns)):
            cells = self._loose[number :: len(self.strips)]
            data.seek(self._start(strip, offsets, settled))
            if offsets is not None:
                offsets[settled:] = array("q", accumulate(map(len, cells), initial=data.tell()))
            _append(data, b"".join(cells))
        self._loose, self._settled_size = [], self.size

    def extend(self, columns: Sequence[Cells], first: int, stop: int, size: int) -> None:
        self._settle()
        for (data, offsets), cells in zip(self.columns, columns):
            if isinstance(cells, np.ndarray):
                _append(data, cells[first:stop].reshape(-1).data)
            elif isinstance(cells, Ragged):
                rows, start = cells[first:stop], data.tell()
                _append(data, rows.joined.data)
                if offsets is not None:
                    offsets.frombytes((rows.offsets[1:] - rows.offsets[0] + start).tobytes())
            else:
                for cell in cells[first:stop]:
                    _append(data, cell)
                    if offsets is not None:
                        offsets.append(data.tell())
        self.count += stop - first
        self.size += size

    def _start(self, strip: Strip, offsets: array[int] | None, row: int) -> int:
        return row * (strip.cell_bytes or 0) if offsets is None else offsets[row]

    def read(self, row: int) -> list[memoryview]:
        self._settle()
        return [
            memoryview(data[self._start(strip, offsets, row) : self._start(strip, offsets, row + 1)])
            for strip, (data, offsets) in zip(self.strips, self.columns)
        ]

    def head(self, count: int, size: int) -> PartBuffer:
        """A copy of the first records. A copy, since a traceback may hold views that forbid resizing."""
        self._settle()
        head = PartBuffer(self.strips)
        head.count, head.size = count, size
        for strip, (data, offsets), (new_data, new_offsets) in zip(self.strips, self.columns, head.columns):
            _append(new_data, memoryview(data)[: self._start(strip, offsets, count)])
            if offsets is not None and new_offsets is not None:
                new_offsets[:] = offsets[: count + 1]
        return head

    def write(self, storage: Storage, name: str) -> PartEntry:
        self._settle()
        tensors, digest, content_bytes = [], 0, 0
        for strip, (column, offsets) in zip(self.strips, self.columns):
            data = memoryview(column)[: column.tell()]
            if strip.derived and not data:
                continue
            starts = np.frombuffer(offsets or b"", np.int64)
            if strip.shape is None:
                width = strip.dtype.itemsize
                tensors.append(NewTensor(strip.name, strip.dtype, (len(data) // width,), [data]))
                tensors.append(
                    NewTensor(strip.offsets_name, INT64, starts.shape, [(starts // width).tobytes()])
                )
            else:
                tensors.append(NewTensor(strip.name, strip.dtype, (self.count, *strip.shape), [data]))
            if not strip.derived:
                weight = xxh3_64_intdigest(strip.name.encode()) | 1
                digest += weight * mixing.digest_rows(np.frombuffer(data, np.uint8), self.count, starts)
                content_bytes += len(data)
        entry = write_part(storage, name, tensors)
        return {**entry, "records": self.count, "bytes": content_bytes, "digest": f"{digest % 2**64:016x}"}
