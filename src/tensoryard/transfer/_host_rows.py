"""A table that stays in host memory, or in a file, while its rows are used on a device."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import torch

from tensoryard.errors import MismatchError
from tensoryard.format import dtype_of
from tensoryard.runtime import BufferPool, as_tensor, zeroed_pages
from tensoryard.transfer._checks import check_rows, dense, overlap
from tensoryard.transfer._mapped import TENSOR_NAME, map_table
from tensoryard.transfer._pinning import pinned_table
from tensoryard.transfer._queues import is_plain_memory
from tensoryard.transfer._selection import ADDED_AS, Action, Integers, Selection
from tensoryard.transfer._staging import snapshot
from tensoryard.transfer._stream import Stream, Transfer, add_at_once, submit

BACKLOG_BYTES = 128 << 20  # Pushes may run ahead of the table by about twice this.
_BOOKKEEPING_BYTES = 4 << 10  # What a queued push costs besides its values.


class HostRows:
    """A table that stays on the host, while the rows that a step needs are used on a device.

    Args:
        shape: The number of rows, and then the shape of one. The table starts as zeros.
        dtype: A torch or NumPy dtype, or its name.
        device: Where pulled rows go. For a GPU the table is pinned.
        path: Keep the table in this mapped file, new or reopened, so that it may be larger than memory.

    Transfers run in the background in call order, so a pull sees every write before it and none after.
    Each takes the ranges (`count[i]` rows from `offset[i]`), and then the rows in `index`.

    >>> rows = ty.HostRows((1_000_000, 128), device="cuda")
    >>> embeddings = rows.pull(ids).wait().requires_grad_()
    >>> model(embeddings).backward()
    >>> rows.add(-0.1 * embeddings.grad, ids)
    """

    has_instances: ClassVar[bool] = False  # Until one is made, no checkpoint searches modules for them.

    def __init__(
        self,
        shape: Sequence[int] | int,
        dtype: Any = torch.float32,
        device: torch.device | str | int = "cpu",
        path: str | os.PathLike[str] | None = None,
    ) -> None:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
        if not sizes or min(sizes) < 0:
            raise ValueError(f"shape must be (rows, ...) with no negative size, not {sizes}")
        stored = dtype_of(dtype)
        self._stream = Stream(device)
        self.shape, self.dtype, self.device = torch.Size(sizes), stored.in_torch, self._stream.device
        nbytes = math.prod(sizes) * stored.itemsize
        if path is not None:
            data = map_table(path, stored, sizes)
        elif self.device.type == "cuda":
            data = pinned_table(nbytes, self.device)
        else:
            data = zeroed_pages(nbytes)
        with torch.inference_mode(False):  # Or it could not be filled in place outside that mode.
            self._table = as_tensor(data, sizes, self.dtype)
        self._in_memory = path is None
        self._pool = BufferPool()
        self._backlog = 0  # Bytes pushed since `_milestone`.
        self._milestone: Transfer | None = None
        HostRows.has_instances = True

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f'HostRows({tuple(self.shape)}, {self.dtype}, device="{self.device}")'

    def __reduce__(self) -> NoReturn:
        raise TypeError("HostRows cannot be pickled or copied; use its state_dict(), or reopen its path")

    def pull(self, index: Integers = None, offset: Integers = None, count: Integers = None) -> Transfer:
        """Start reading the ranges, then the indexed rows. `wait()` returns them in a new tensor."""
        selection = Selection(len(self), index, offset, count)
        result = self._new_rows(selection.total, self.device)
        return submit(
            self._stream,
            self._table,
            result,
            selection,
            Action.READ,
            result=result,
            in_memory=self._in_memory,
        )

    def push(
        self, values: torch.Tensor, index: Integers = None, offset: Integers = None, count: Integers = None
    ) -> Transfer:
        """Start writing `values` to the ranges, then to the indexed rows. They may be changed at once."""
        return self._write(values, Selection(len(self), index, offset, count), Action.WRITE)

    def add(
        self, values: torch.Tensor, index: Integers = None, offset: Integers = None, count: Integers = None
    ) -> Transfer:
        """Like `push`, but adds `values` to the rows. A row that is named twice gets both, in their order."""
        if self.dtype not in ADDED_AS:
            raise ValueError(f"rows of {self.dtype} cannot be added to; pull, change and push them")
        return self._write(values, Selection(len(self), index, offset, count), Action.ADD)

    def synchronize(self) -> None:
        """Block until every pull and push so far has ended, and raise a failure that no `wait()` has."""
        self._stream.synchronize()

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Synchronize, and return the table itself, not a copy."""
        self.synchronize()
        return {TENSOR_NAME: self._table.detach()}

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        """Synchronize, and copy in the table of a `state_dict()` of the same shape and dtype."""
        if not isinstance(state, Mapping):
            raise TypeError(f"the state is a dict, {{{TENSOR_NAME!r}: tensor}}, not a {type(state).__name__}")
        if list(state) != [TENSOR_NAME]:
            raise MismatchError(f"the state of HostRows has the one key {TENSOR_NAME!r}, not {list(state)}")
        saved, table = dense("the saved table", state[TENSOR_NAME]), self._table
        if (saved.shape, saved.dtype) != (table.shape, table.dtype):
            raise MismatchError(
                f"the saved table is {saved.dtype} of shape {tuple(saved.shape)}, "
                f"but this one is {table.dtype} of shape {tuple(table.shape)}"
            )
        self.synchronize()
        if not (saved.is_cpu and saved.data_ptr() == table.data_ptr() and saved.stride() == table.stride()):
            snapshot([saved], [table])

    def _write(self, values: torch.Tensor, selection: Selection, action: Action) -> Transfer:
        values = dense("values", values)
        check_rows("values", values, self._table, 0)
        if len(values) != selection.total:
            raise MismatchError(
                f"values has {len(values)} rows, but index and count select {selection.total}; "
                "name a row of the table for each"
            )
        if action is Action.ADD and self._can_add_at_once(values):
            return add_at_once(self._stream, self._table, values, selection)
        own = self._new_rows(len(values), values.device if values.is_cpu else self.device)
        if own.is_cpu:
            snapshot([values], [own])
        else:
            own.copy_(values)
        transfer = submit(self._stream, self._table, own, selection, action, in_memory=self._in_memory)
        self._limit_backlog(transfer, own.nbytes + selection.index.nbytes + _BOOKKEEPING_BYTES)
        return transfer

    def _can_add_at_once(self, values: torch.Tensor) -> bool:
        """Whether adding `values` takes about as long as copying them, so that the copy can be spared."""
        if not self._in_memory or self.device.type != "cpu" or not is_plain_memory(values):
            return False
        return self._stream._is_idle() and not overlap(values, self._table)

    def _new_rows(self, count: int, device: torch.device) -> torch.Tensor:
        shape = (count, *self.shape[1:])
        if device.type == "cpu":
            return self._pool.take_tensor(shape, self.dtype)
        return torch.empty(shape, dtype=self.dtype, device=device)

    def _limit_backlog(self, newest: Transfer, nbytes: int) -> None:
        """Hold back a caller that outruns a table on a slow disk, before its snapshots fill the memory."""
        self._backlog += nbytes
        if self._backlog >= BACKLOG_BYTES:
            previous, self._milestone, self._backlog = self._milestone, newest, 0
            if previous is not None:
                previous._ended.wait()  # Its failure, if any, is for `synchronize` to raise.
