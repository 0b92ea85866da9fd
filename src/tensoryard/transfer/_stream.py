"""Streams, the two calls that put transfers on them, and the handle that those return."""

from __future__ import annotations

import threading
import warnings
import weakref
from functools import partial

import torch

from tensoryard.runtime import Latch, Worker
from tensoryard.transfer._checks import check_apart, check_rows, check_table, check_writable, dense
from tensoryard.transfer._copy import Copy
from tensoryard.transfer._devices import resolve_device
from tensoryard.transfer._pinning import pool_for
from tensoryard.transfer._queues import CpuQueue, CudaQueue, Event, is_plain_memory
from tensoryard.transfer._selection import Action, Integers, Selection, move_rows

Failures = dict[int, Exception]  # Those that no caller has seen yet, by id, oldest first.


class Transfer:
    """A copy in flight. Dropping the handle does not cancel it."""

    def __init__(self, stream: Stream, result: torch.Tensor | None) -> None:
        self._stream, self._result = stream, result
        self._usable, self._ended = Latch(), Latch()
        self._copied: Event = None
        self._error: Exception | None = None

    def done(self) -> bool:
        """Whether the copy has ended or failed, so that all of its tensors are free. Never blocks."""
        return self._ended.is_open

    def wait(self) -> torch.Tensor | None:
        """Return a read's destination, or None once a write is in the table; or raise the copy's failure.

        A read to a GPU orders the current CUDA stream after the copy, instead of blocking until its end.
        """
        on_gpu = self._result is not None and self._result.is_cuda
        (self._usable if on_gpu else self._ended).wait()
        if self._error is not None:
            self._stream._failures.pop(id(self._error), None)
            raise self._error
        if self._result is not None and on_gpu:
            self._stream._queue.order_caller_after(self._copied, self._result)
        return self._result

    def _run(self, pending: list[Copy]) -> None:
        try:
            self._carry_out(pending.pop())  # Popped, so that its tensors are free before anyone wakes up.
        except Exception as error:
            self._error = self._stream._failures[id(error)] = error
        self._usable.open()
        self._ended.open()

    def _carry_out(self, copy: Copy) -> None:
        # Inference mode lets this thread write to every kind of tensor.
        with self._stream._running, torch.inference_mode(), copy.queue.entered(copy.ready), copy.guard():
            try:
                copy.issue()
                self._copied = copy.queue.record()
                self._usable.open()
            finally:  # After a failure too, what was queued still uses the tensors.
                (self._copied or copy.queue.record()).synchronize()


def _warn_of(failures: Failures) -> None:
    for error in failures.values():
        warnings.warn(f"a row transfer failed, and nothing waited for it: {error!r}", stacklevel=1)


class Stream:
    """Runs transfers in call order: a CUDA side stream, or for "cpu" a background thread.

    Transfers on different streams overlap. `device` is where the rows are used.

    >>> stream = ty.Stream("cuda")
    >>> ty.async_read(table, rows, index=ids, stream=stream)
    >>> stream.synchronize()
    """

    def __init__(self, device: torch.device | str | int) -> None:
        self.device = resolve_device(device)
        if self.device.type not in ("cpu", "cuda"):
            raise ValueError(f'rows can be copied to "cpu" and "cuda" devices, not to "{self.device}"')
        on_gpu = self.device.type == "cuda"
        self._queue = CudaQueue(self.device) if on_gpu else CpuQueue()
        self._staging = pool_for(self.device, growing=True)
        self._worker = Worker()
        self._running = threading.Lock()  # Held by whichever thread moves this stream's rows.
        self._last_ended: Latch | None = None
        self._failures: Failures = {}
        weakref.finalize(self, _warn_of, self._failures)

    def __repr__(self) -> str:
        return f'Stream("{self.device}")'

    def _is_idle(self) -> bool:
        return self._last_ended is None or self._last_ended.is_open

    def synchronize(self) -> None:
        """Block until every transfer so far has ended, and raise the oldest failure not yet raised."""
        self._worker.drain()
        for key in self._failures.copy():
            if (error := self._failures.pop(key, None)) is not None:
                raise error


def submit(
    stream: Stream,
    table: torch.Tensor,
    local: torch.Tensor,
    selection: Selection,
    action: Action,
    *,
    result: torch.Tensor | None = None,
    buffer: torch.Tensor | None = None,
    in_memory: bool = False,
) -> Transfer:
    """Queue a transfer whose arguments are checked. A read's `wait()` returns `result`."""
    copy = Copy(
        stream._queue,
        stream._staging,
        table,
        local[: selection.total],
        selection,
        action,
        staging=buffer,
        threads=torch.get_num_threads(),
        in_memory=in_memory,
        ready=stream._queue.record_caller(),
    )
    transfer = Transfer(stream, result)
    stream._worker.submit(partial(transfer._run, [copy]))
    stream._last_ended = transfer._ended
    return transfer


def add_at_once(stream: Stream, table: torch.Tensor, values: torch.Tensor, selection: Selection) -> Transfer:
    """Add plain host memory to the table on this thread, which is quicker than waking an idle stream's."""
    if values.numel():
        with stream._running:
            move_rows(table, selection, 0, values, torch.get_num_threads(), Action.ADD, in_memory=True)
    transfer = Transfer(stream, None)
    transfer._ended.open()
    return transfer


_default_streams: dict[torch.device, Stream] = {}


def _stream_for(name: str, local: torch.Tensor, stream: Stream | None) -> Stream:
    if stream is None:
        device = local.device
        return _default_streams.get(device) or _default_streams.setdefault(device, Stream(device))
    if not isinstance(stream, Stream):
        raise TypeError(f"stream must be a tensoryard.Stream, not {stream!r}")
    if not local.is_cpu and local.device != stream.device:
        raise ValueError(f'{name} is on "{local.device}", but the stream is for "{stream.device}"')
    return stream


def _checked_buffer(buffer: torch.Tensor, table: torch.Tensor, needed: int, stream: Stream) -> torch.Tensor:
    buffer = dense("buffer", buffer)
    check_rows("buffer", buffer, table, min(1, needed))
    if not is_plain_memory(buffer):
        raise ValueError("buffer must be a contiguous tensor on the CPU; leave it out to have one provided")
    if buffer.numel() and not stream._queue.copies_reach(buffer):
        raise ValueError("buffer must be pinned for a CUDA stream; use pin_memory(), or leave it out")
    return buffer


def async_read(
    src: torch.Tensor,
    dst: torch.Tensor,
    index: Integers = None,
    buffer: torch.Tensor | None = None,
    offset: Integers = None,
    count: Integers = None,
    stream: Stream | None = None,
) -> Transfer:
    """Start filling `dst` from row 0 with rows of the host tensor `src`: the ranges, then the indexed rows.

    Everything is checked here, before anything is copied, and the indices may be changed as soon as this
    returns. `buffer` is optional staging, of any number of rows like those of `src`. Range i has `count[i]`
    rows from `offset[i]`. Without a `stream`, the copy runs on the default one of the device of `dst`.

    >>> read = ty.async_read(table, torch.empty(len(ids), 128, device="cuda"), index=ids)
    >>> rows = read.wait()
    """
    table, local = dense("src", src), dense("dst", dst)
    check_table("src", table)
    selection = Selection(len(table), index, offset, count)
    check_rows("dst", local, table, selection.total)
    check_writable("dst", local)
    stream = _stream_for("dst", local, stream)
    if buffer is not None:
        buffer = _checked_buffer(buffer, table, len(selection.index), stream)
    check_apart(src=table, dst=local, buffer=buffer)
    torch.autograd.graph.increment_version(local)  # So that autograd notices if it had saved the old values.
    staging = buffer if buffer is not None and len(buffer) else None
    return submit(stream, table, local, selection, Action.READ, result=dst, buffer=staging)


def async_write(
    src: torch.Tensor,
    dst: torch.Tensor,
    offset: Integers = None,
    count: Integers = None,
    index: Integers = None,
    stream: Stream | None = None,
) -> Transfer:
    """Start spreading the rows of `src` over the host tensor `dst`: the ranges, then the indexed rows.

    Of two writes to one row the later wins. `src` is borrowed, and must not be changed until `wait()`.
    `offset`, `count`, `index` and `stream` are as for `async_read`.

    >>> ty.async_write(rows, table, index=ids).wait()
    """
    local, table = dense("src", src), dense("dst", dst)
    check_table("dst", table)
    check_writable("dst", table)
    selection = Selection(len(table), index, offset, count)
    check_rows("src", local, table, selection.total)
    stream = _stream_for("src", local, stream)
    check_apart(src=local, dst=table)
    torch.autograd.graph.increment_version(table)
    return submit(stream, table, local, selection, Action.WRITE)
