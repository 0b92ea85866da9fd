"""Pinned host memory, which a GPU copies to and from without the CPU."""

from __future__ import annotations

import os
import weakref
from contextlib import suppress
from functools import partial

import numpy as np
import torch

from tensoryard.runtime import BufferPool, zeroed_pages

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


def pinned_pages(nbytes: int, device: torch.device) -> np.ndarray:
    # A fork copies private pages at once if they are pinned, which would multiply a table by the children.
    block = zeroed_pages(nbytes, shared=True)
    if nbytes:
        _pin(block, device)
    return block


def pool_for(device: torch.device | None, growing: bool = False) -> BufferPool:
    """A pool of the host memory that suits copies to and from `device`: pinned, for a GPU."""
    if device is None or device.type != "cuda":
        return BufferPool(growing=growing)
    return BufferPool(partial(pinned_pages, device=resolve_device(device)), growing=growing)
