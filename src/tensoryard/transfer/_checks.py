"""What a transfer's tensors must be. The kernels trust their addresses, so nothing else stands in between."""

from __future__ import annotations

from itertools import combinations

import torch

from tensoryard.errors import MismatchError


def dense(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """The tensor without its graph, and with a shape that the caller can no longer change."""
    if not isinstance(tensor, torch.Tensor):
        remedy = "use its pull and push" if hasattr(tensor, "pull") else "torch.as_tensor makes one"
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}; {remedy}")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"{name} must be a plain tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise ValueError(
            f"{name} must be a dense tensor with data, not a sparse, nested, quantized or meta one"
        )
    if tensor.dim() == 0:
        raise ValueError(f"{name} has no dimensions, and so no rows")
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError(f"the storage of {name} has been freed")
    return tensor.detach()


def check_table(name: str, table: torch.Tensor) -> None:
    if not table.is_cpu:
        raise ValueError(f"{name} is the host table, so it must be on the CPU, not on {table.device}")
    if not table[:1].is_contiguous() or table.is_conj() or table.is_neg():
        raise ValueError(
            f"each row of {name} must be contiguous in memory, but it has shape {tuple(table.shape)} and "
            f"strides {table.stride()}; use {name}.clone(memory_format=torch.contiguous_format)"
        )


def check_writable(name: str, tensor: torch.Tensor) -> None:
    if tensor.is_contiguous():
        return
    spanned = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and stride < spanned:
            raise ValueError(f"elements of {name} share memory (its strides are {tensor.stride()}); clone it")
        spanned += stride * (size - 1)


def check_rows(name: str, tensor: torch.Tensor, table: torch.Tensor, needed: int) -> None:
    """Raise unless `tensor` holds at least `needed` rows like the table's."""
    if tensor.dtype != table.dtype:
        raise MismatchError(
            f"{name} is {tensor.dtype}, but the host table is {table.dtype}; convert it first"
        )
    if tensor.shape[1:] != table.shape[1:]:
        raise MismatchError(
            f"a row of {name} has shape {tuple(tensor.shape[1:])}, "
            f"but a row of the host table has shape {tuple(table.shape[1:])}"
        )
    if len(tensor) < needed:
        raise MismatchError(f"{name} has {len(tensor)} rows, but this transfer needs {needed}")


def _addresses(tensor: torch.Tensor) -> range:
    if not tensor.is_cpu or not tensor.numel():
        return range(0)
    last = sum(stride * (size - 1) for stride, size in zip(tensor.stride(), tensor.shape))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    first, second = _addresses(one), _addresses(other)
    return max(first.start, second.start) < min(first.stop, second.stop)


def check_apart(**tensors: torch.Tensor | None) -> None:
    given = [(name, tensor) for name, tensor in tensors.items() if tensor is not None]
    for (name, tensor), (other_name, other) in combinations(given, 2):
        if overlap(tensor, other):
            raise ValueError(f"{name} and {other_name} overlap in memory; clone one of them")
