"""Which rows of a host table a transfer moves, and the moving of them within host memory."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from functools import cached_property

import numpy as np
import torch

from tensoryard._native import rows
from tensoryard.errors import MismatchError

Integers = torch.Tensor | np.ndarray | Sequence[int] | int | None

_NONE = np.empty(0, np.int64)

# What the kernel adds for each dtype. A complex number is two floats, and a sign changes nothing.
ADDED_AS = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    **dict.fromkeys([torch.float32, torch.complex64], "float32"),
    **dict.fromkeys([torch.float64, torch.complex128], "float64"),
    **dict.fromkeys([torch.int8, torch.uint8], "uint8"),
    **dict.fromkeys([torch.int16, torch.uint16], "uint16"),
    **dict.fromkeys([torch.int32, torch.uint32], "uint32"),
    **dict.fromkeys([torch.int64, torch.uint64], "uint64"),
}


class Action(Enum):
    """What a transfer does to the table's rows."""

    READ = auto()
    WRITE = auto()
    ADD = auto()


def _own_integers(name: str, values: Integers, largest: int, table_rows: int) -> np.ndarray:
    """A private, checked copy, so that the caller may change `values` at once."""
    if values is None:
        return _NONE
    given = values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)
    if given.size == 0:
        return _NONE
    if given.dtype.kind not in "iu":
        raise ValueError(f"{name} must hold integers of at most 64 bits, not {given.dtype}")
    if given.ndim > 1:
        raise ValueError(f"{name} must have one dimension, but has shape {given.shape}; flatten it")
    own = np.empty(given.size, np.int64)
    if not rows.copy_in_range(np.ascontiguousarray(given, np.int64), own, largest):
        at = int(np.argmax((own < 0) | (own > largest)))
        raise IndexError(f"{name}[{at}] is {given.flat[at]}, out of range for a table of {table_rows} rows")
    return own


class Selection:
    """Ranges, then indexed rows. Row p of the tensor on the device's side is the one at position p."""

    def __init__(self, table_rows: int, index: Integers, offset: Integers, count: Integers) -> None:
        self.index = _own_integers("index", index, table_rows - 1, table_rows)
        self.offsets = _own_integers("offset", offset, table_rows, table_rows)
        self.counts = _own_integers("count", count, table_rows, table_rows)
        if len(self.offsets) != len(self.counts):
            raise MismatchError(
                f"offset has {len(self.offsets)} entries, but count has {len(self.counts)}; "
                "a range needs one of each"
            )
        self.range_rows = 0
        if len(self.counts):
            if (too_long := self.counts > table_rows - self.offsets).any():
                at = int(np.argmax(too_long))
                raise IndexError(
                    f"range {at} (offset {self.offsets[at]}, count {self.counts[at]}) "
                    f"ends beyond the table's {table_rows} rows"
                )
            self.range_rows = int(self.counts.sum())
        self.total = self.range_rows + len(self.index)

    @cached_property
    def runs(self) -> tuple[np.ndarray, np.ndarray]:
        """The ranges with neighbours merged: each one's first row, and the positions between them."""
        used = self.counts > 0
        offsets, counts = self.offsets[used], self.counts[used]
        opens_run = np.ones(len(offsets), bool)
        opens_run[1:] = offsets[1:] != (offsets + counts)[:-1]
        positions = np.cumsum(counts) - counts
        return offsets[opens_run], np.append(positions[opens_run], self.range_rows)

    def runs_between(self, first: int, stop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The runs cut to these positions: their first rows, their positions from `first`, their lengths."""
        offsets, bounds = self.runs
        low, high = np.searchsorted(bounds, first, "right") - 1, np.searchsorted(bounds[:-1], stop)
        cut = np.clip(bounds[low : high + 1], first, stop)
        return offsets[low:high] + (cut[:-1] - bounds[low:high]), cut[:-1] - first, np.diff(cut)


def _overlap(offsets: np.ndarray, counts: np.ndarray) -> bool:
    order = np.argsort(offsets)
    return bool((np.diff(offsets[order]) < counts[order[:-1]]).any())


def move_rows(
    table: torch.Tensor,
    selection: Selection,
    first: int,
    packed: torch.Tensor,
    threads: int,
    action: Action,
    in_memory: bool,
) -> None:
    """Move the rows from position `first` on between the table and `packed`, a contiguous host tensor.

    Unless the table is known to be `in_memory`, its rows are first asked of the disk, all at once.
    """
    base, stride = table.data_ptr(), table.stride(0) * table.element_size()
    address, row_bytes, stop = packed.data_ptr(), packed.nbytes // len(packed), first + len(packed)

    def move_indexed(index: np.ndarray, address: int) -> None:
        if not in_memory:
            rows.page_in(base, stride, index, row_bytes)
        if action is Action.ADD:
            rows.add(base, stride, index, row_bytes, address, threads, ADDED_AS[table.dtype])
        else:
            kernel = rows.gather if action is Action.READ else rows.scatter
            kernel(base, stride, index, row_bytes, address, threads)

    if first < selection.range_rows:
        offsets, positions, counts = selection.runs_between(first, stop)
        in_table, in_packed = base + offsets * stride, address + positions * row_bytes
        if stride != row_bytes or action is Action.ADD:  # No plain copy of a range would do.
            move_indexed(np.repeat(offsets - positions, counts) + np.arange(counts.sum()), address)
        elif action is Action.WRITE:  # Where ranges overlap the last must win, so they are written in order.
            rows.copy_spans(
                in_packed, in_table, counts * row_bytes, 1 if _overlap(offsets, counts) else threads
            )
        else:
            rows.copy_spans(in_table, in_packed, counts * row_bytes, threads)
    if stop > selection.range_rows:
        start = max(first, selection.range_rows)
        index = selection.index[start - selection.range_rows : stop - selection.range_rows]
        move_indexed(index, address + (start - first) * row_bytes)
