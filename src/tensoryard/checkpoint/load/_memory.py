"""The memory that a load reads from and into."""

from __future__ import annotations

import ctypes
import mmap

import torch

from tensoryard.checkpoint._layout import TensorType
from tensoryard.runtime import HUGE_PAGE, zeroed_pages
from tensoryard.transfer import is_plain_memory

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def new_tensor(stored: TensorType) -> torch.Tensor:
    """Room for all of a stored tensor."""
    if stored.nbytes < 2 * HUGE_PAGE:
        return torch.empty(stored.shape, dtype=stored.dtype.in_torch, device="cpu")
    # Huge pages fill several times faster than torch's own fresh memory.
    return stored.dtype.tensor(zeroed_pages(stored.nbytes).view(stored.dtype.carrier).reshape(stored.shape))


def memory_at(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def ask_for_huge_pages(tensors: list[torch.Tensor]) -> None:
    """Memory that nothing has touched yet, as after `to_empty`, then fills about twice as fast."""
    for tensor in tensors if hasattr(mmap, "MADV_HUGEPAGE") else ():
        # Only torch's own allocations are resizable. For a mapped file, this would mean more read-ahead.
        if (
            tensor.nbytes >= HUGE_PAGE // 2
            and is_plain_memory(tensor)
            and tensor.untyped_storage().resizable()
        ):
            within_page = tensor.data_ptr() % mmap.PAGESIZE
            _madvise(tensor.data_ptr() - within_page, tensor.nbytes + within_page, mmap.MADV_HUGEPAGE)
