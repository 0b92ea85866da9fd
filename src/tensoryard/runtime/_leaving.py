"""What transfer/ and loader/ are about to take over."""

from __future__ import annotations

import os
import weakref
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from tensoryard.runtime import _buffers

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


def zeroed_pages(nbytes: int, pin_for: torch.device | None = None, *, shared: bool = False) -> np.ndarray:
    block = _buffers.zeroed_pages(nbytes, shared=shared or pin_for is not None)
    if pin_for is not None and nbytes:
        _pin(block, pin_for)
    return block


class BufferPool(_buffers.BufferPool):
    def __init__(
        self, allocate: Any = None, device: Any = "cuda", *, pinned: bool = False, growing: bool = False
    ) -> None:
        if pinned or allocate is True:
            allocate = partial(zeroed_pages, pin_for=resolve_device(device))
        super().__init__(allocate or None, growing=growing)
