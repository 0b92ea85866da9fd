"""Messages between a loader and a worker process. Tensors and stored cells go through shared memory."""

from __future__ import annotations

import io
import mmap
import os
import pickle
import select
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch

from tensoryard._native import rows
from tensoryard._native.memory import create_file
from tensoryard.format import Spans, address_of
from tensoryard.runtime import ALIGNMENT, aligned, as_tensor

# A smaller tensor gets memory of its own: pooled blocks are dear to manage, and to pin.
_POOLED_BYTES = 64 << 10


class SharedMemory:
    """Bytes that a process shares with its forks, and that either may enlarge.

    They have no name, so they take no room in /dev/shm, and vanish with the last process that holds them.
    """

    def __init__(self) -> None:
        self._descriptor = create_file("tensoryard")
        self._bytes = np.empty(0, np.uint8)
        self.free_all()

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self._descriptor)

    def view(self, start: int, size: int) -> np.ndarray:
        if start + size > len(self._bytes):
            if start + size > os.fstat(self._descriptor).st_size:
                os.ftruncate(self._descriptor, 2 * (start + size))  # Pages cost nothing until they are used.
            self._bytes = np.frombuffer(mmap.mmap(self._descriptor, 0), np.uint8)
        return self._bytes[start : start + size]

    def free_all(self) -> None:
        self._used = 0
        self._lent: list[tuple[int, np.ndarray]] = []  # With their starts, since growing maps it anew.

    def reserve(self, size: int) -> int:
        """The start of so many unused bytes."""
        start = self._used + -self._used % ALIGNMENT
        self._used = start + size
        return start

    def keep(self, start: int, size: int) -> None:
        """Spare bytes that the other end wrote, or the reply would overwrite cells that are still read."""
        self._used = max(self._used, start + size)

    def lend(self, size: int) -> np.ndarray:
        start = self.reserve(size)
        self._lent.append((start, self.view(start, size)))
        return self._lent[-1][1]

    def start_of(self, address: int) -> int | None:
        """Where an address lies, if it is in what was lent."""
        for start, block in self._lent:
            if 0 <= (offset := address - address_of(block)) < len(block):
                return start + offset
        return None


class Channel:
    """One end. The two ends take turns, and a message's cells are valid until the reply is sent."""

    def __init__(self, connection: Connection, memory: SharedMemory) -> None:
        self.connection, self._memory = connection, memory
        self._poller = select.poll()  # `Connection.poll` would build a selector at each call.
        self._poller.register(connection, select.POLLIN)

    def wait(self, seconds: float) -> bool:
        """Whether a message has come, or the other end is gone."""
        return bool(self._poller.poll(seconds * 1000))

    def allocate(self, size: int) -> np.ndarray:
        """Bytes for the reply's tensors, which are then sent without a copy. The next message reuses them."""
        return self._memory.lend(size) if size >= _POOLED_BYTES else aligned(size, ALIGNMENT)

    def send(self, message: Any) -> None:
        file = io.BytesIO()
        _Writer(file, self._memory).dump(message)
        self.connection.send_bytes(file.getbuffer())

    def receive(self, allocate: Callable[[int], np.ndarray] = aligned) -> Any:
        self._memory.free_all()
        return _Reader(io.BytesIO(self.connection.recv_bytes()), self._memory, allocate).load()


class _SharedTensor(NamedTuple):
    start: int
    size: int
    dtype: torch.dtype
    shape: tuple[int, ...]  # As it lies in memory.
    dimensions: list[int]  # The permutation that gives the tensor.


class _SharedSpans(NamedTuple):
    start: int
    size: int
    offsets: np.ndarray
    sizes: np.ndarray | int


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, memory: SharedMemory) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._memory = memory

    def persistent_id(self, value: Any) -> _SharedTensor | _SharedSpans | None:
        if type(value) is Spans:
            return self._share_spans(value)
        if type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided:
            special = value.requires_grad or value.is_quantized or value.is_nested
            return None if special else self._share_tensor(value)
        return None

    def _share_spans(self, spans: Spans) -> _SharedSpans:
        sizes = np.full(len(spans), spans.sizes, np.int64)
        offsets, size = np.cumsum(sizes) - sizes, int(sizes.sum())
        start = self._memory.reserve(size)
        target = self._memory.view(start, size)
        rows.copy_spans(np.ascontiguousarray(spans.addresses), address_of(target) + offsets, sizes, 1)
        return _SharedSpans(start, size, offsets, spans.sizes)

    def _share_tensor(self, tensor: torch.Tensor) -> _SharedTensor:
        order = list(range(tensor.ndim))
        if not tensor.is_contiguous() and 0 not in tensor.stride():  # Channels-last stays so.
            order.sort(key=lambda dimension: -tensor.stride()[dimension])
        laid_out = tensor.permute(order)
        shape = tuple(laid_out.shape)
        start = self._memory.start_of(tensor.data_ptr()) if laid_out.is_contiguous() else None
        if start is None:
            start = self._memory.reserve(tensor.nbytes)
            as_tensor(self._memory.view(start, tensor.nbytes), shape, tensor.dtype).copy_(laid_out)
        return _SharedTensor(
            start, tensor.nbytes, tensor.dtype, shape, [*map(order.index, range(len(order)))]
        )


class _Reader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, memory: SharedMemory, allocate: Callable[[int], np.ndarray]) -> None:
        super().__init__(file)
        self._memory, self._allocate = memory, allocate

    def persistent_load(self, shared: _SharedTensor | _SharedSpans) -> torch.Tensor | Spans:
        data = self._memory.view(shared.start, shared.size)
        if isinstance(shared, _SharedSpans):
            self._memory.keep(shared.start, shared.size)
            return Spans(address_of(data) + shared.offsets, shared.sizes, [data])
        own = self._allocate(shared.size) if shared.size >= _POOLED_BYTES else np.empty(shared.size, np.uint8)
        own[:] = data
        return as_tensor(own, shared.shape, shared.dtype).permute(shared.dimensions).detach()
