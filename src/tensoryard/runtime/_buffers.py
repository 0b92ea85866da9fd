"""Host memory for transfers: aligned, on huge pages, pinned by exact size, and recycled."""

from __future__ import annotations

import math
import mmap
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch

from tensoryard._native import memory

ALIGNMENT = 64
HUGE_PAGE = 2 << 20
SPARE_BYTES = 256 << 20  # What a pool may keep idle in sizes that nobody asks for any more.
_PINNED_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable


def resolve_device(device: torch.device | str | int) -> torch.device:
    """Give "cuda" the index that it has on the calling thread, since other threads have their own."""
    device = torch.device(device)
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise ValueError(f'device is "{device}", but torch finds no GPU; use "cpu"')
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _pin(block: np.ndarray, device: torch.device) -> None:
    """Pin in place, since torch's own allocator rounds sizes up to a power of two and keeps them for ever."""
    with torch.cuda.device(device):
        status = torch.cuda.cudart().cudaHostRegister(block.ctypes.data, len(block), _PINNED_FOR_ALL_DEVICES)
    if int(status) != 0:
        with suppress(RuntimeError):  # CUDA would report the error again, at the caller's next kernel.
            torch.ones(1, device=device)
        raise MemoryError(
            f"cannot pin {len(block):,} bytes of host memory: {torch.cuda.CudaError(int(status))}"
        )
    # NumPy runs this before it lets go of the array's memory.
    weakref.finalize(block, _unpin, block.ctypes.data, device, os.getpid()).atexit = False


def _unpin(address: int, device: torch.device, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must not call CUDA.
        with torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(address)


def zeroed_pages(nbytes: int, pin_for: torch.device | None = None) -> np.ndarray:
    """Fresh bytes that go back to the system with their last view. `pin_for` is a CUDA device."""
    alignment = HUGE_PAGE if nbytes >= HUGE_PAGE else mmap.PAGESIZE
    # A fork copies private pages at once if they are pinned, which would multiply a table by the children.
    sharing = mmap.MAP_PRIVATE if pin_for is None else mmap.MAP_SHARED
    try:
        pages = mmap.mmap(-1, nbytes + alignment, flags=sharing)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {nbytes:,} bytes of host memory: {error}") from None
    start = -np.frombuffer(pages, np.uint8).ctypes.data % alignment
    if nbytes >= HUGE_PAGE:
        with suppress(AttributeError, OSError):  # Only Linux has huge pages, and not every build of it.
            pages.madvise(mmap.MADV_HUGEPAGE, start, nbytes)
    block = np.frombuffer(pages, np.uint8, nbytes, start)
    if pin_for is not None and nbytes:
        _pin(block, pin_for)
    return block


def as_tensor(data: np.ndarray, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor over these bytes, which keeps them alive."""
    if len(data) == 0:  # torch cannot view no bytes as another dtype.
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(data).view(dtype).view(shape).detach()


class _Shelf(dict[int, np.ndarray]):
    """Idle blocks by address, oldest first. Unlike a plain dict, it can be weakly referenced."""


class BufferPool:
    """Recycles buffers, since a copy into fresh pages is several times slower than one into used pages.

    It takes no lock (whoever pops a block owns it), so threads, the garbage collector and fork cannot jam it.
    Pinning goes through the context of `device`, by default the current one.
    """

    def __init__(self, pinned: bool, device: torch.device | str = "cuda") -> None:
        self._pin_for = resolve_device(device) if pinned else None
        self._idle, self._process = _Shelf(), os.getpid()

    def take(self, nbytes: int) -> np.ndarray:
        """Uninitialised, aligned bytes, which return to the pool when their last view is gone."""
        if nbytes == 0:
            return np.empty(0, np.uint8)
        if self._pin_for is not None and self._process != os.getpid():
            raise RuntimeError("pinned buffers belong to the parent; CUDA cannot be used after a fork")
        address, block = self._reuse(nbytes) or self._allocate(nbytes)
        return memory.lend(address, nbytes, block, self._idle, SPARE_BYTES)

    def take_tensor(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return as_tensor(self.take(math.prod(shape) * dtype.itemsize), shape, dtype)

    def _reuse(self, nbytes: int) -> tuple[int, np.ndarray] | None:
        roomiest = nbytes + nbytes // 4
        for address, block in reversed(self._idle.copy().items()):  # The newest may still be in the cache.
            if nbytes <= len(block) <= roomiest and self._idle.pop(address, None) is not None:
                return address, block
        self._make_room()
        return None

    def _make_room(self) -> None:
        kept = 0
        for address, block in reversed(self._idle.copy().items()):
            if kept + len(block) <= SPARE_BYTES:
                kept += len(block)
            else:
                self._idle.pop(address, None)

    def _allocate(self, nbytes: int) -> tuple[int, np.ndarray]:
        if self._pin_for is not None or nbytes >= HUGE_PAGE:
            block = zeroed_pages(nbytes, self._pin_for)
        else:  # A caller may keep a million small batches, but a process cannot have as many mappings.
            block = np.empty(nbytes + ALIGNMENT, np.uint8)
            block = block[-block.ctypes.data % ALIGNMENT :][:nbytes]
        return block.ctypes.data, block
