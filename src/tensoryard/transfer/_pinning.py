"""Pinned host memory, which a GPU copies to and from without the CPU."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from functools import partial
from itertools import pairwise

import numpy as np
import torch

from tensoryard.runtime import BufferPool, warn_caller, zeroed_pages
from tensoryard.transfer._devices import resolve_device, using

SEGMENT_BYTES = 1 << 30  # Some drivers refuse to pin 2 GiB in one call.
_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable
_MADV_WIPEONFORK = 18


class _Pinned:
    """Keeps `pages` pinned while an array over it lives.

    Torch's own allocator would round the size up to a power of two, and keep the memory for ever.
    """

    _is_exiting = staticmethod(sys.is_finalizing)  # Kept here, since at exit the globals may be gone.

    def __init__(self, pages: np.ndarray, device: torch.device, in_segments: bool) -> None:
        self._pages, self._device, self._process = pages, device, os.getpid()
        self._addresses: list[int] = []
        self.__array_interface__ = pages.__array_interface__
        address = pages.ctypes.data
        for span in segments(address, len(pages)) if in_segments else [slice(0, len(pages))]:
            if span.stop > span.start:
                self._pin(address + span.start, span.stop - span.start)

    def _pin(self, address: int, nbytes: int) -> None:
        with using(self._device):
            status = int(torch.cuda.cudart().cudaHostRegister(address, nbytes, _FOR_ALL_DEVICES))
            if status != 0:
                with suppress(RuntimeError):  # Or CUDA reports the error again, at the caller's next kernel.
                    torch.ones(1, device=self._device)
                raise MemoryError(
                    f"cannot pin {nbytes:,} bytes of host memory: {torch.cuda.CudaError(status)}"
                )
        self._addresses.append(address)

    def __del__(self) -> None:
        if not self._is_exiting() and os.getpid() == self._process:  # A forked child must not call CUDA.
            with using(self._device):
                for address in self._addresses:
                    torch.cuda.cudart().cudaHostUnregister(address)


def segments(address: int, nbytes: int) -> list[slice]:
    """These bytes, cut where memory that is pinned `in_segments` is. One copy cannot cross such a cut."""
    cuts = range(SEGMENT_BYTES - address % SEGMENT_BYTES, nbytes, SEGMENT_BYTES)
    return [slice(start, stop) for start, stop in pairwise([0, *cuts, nbytes])]


def pinned_table(nbytes: int, device: torch.device) -> np.ndarray:
    """Zeros that a forked child shares. It would copy private pages at once, since they are pinned."""
    pages = zeroed_pages(nbytes, shared=True)
    try:
        return np.asarray(_Pinned(pages, device, in_segments=False))  # Whole, so that any range is one copy.
    except MemoryError as error:
        warn_caller(f"{error}; ranges of this table go through staging, which is slower")
        return pages


def pinned_buffer(nbytes: int, device: torch.device, in_segments: bool = False) -> np.ndarray:
    """Private pages, which can be huge ones. A forked child gets zeros there, in place of a copy."""
    pages = zeroed_pages(nbytes)
    with suppress(OSError):  # Without it, forks are only slower.
        pages.base.obj.madvise(_MADV_WIPEONFORK)  # type: ignore[union-attr]
    return np.asarray(_Pinned(pages, device, in_segments))


def pool_for(device: torch.device | None, growing: bool = False) -> BufferPool:
    """A pool of the host memory that suits copies to and from `device`: pinned, for a GPU."""
    if device is None or device.type != "cuda":
        return BufferPool(growing=growing)
    return BufferPool(partial(pinned_buffer, device=resolve_device(device)), growing=growing)
