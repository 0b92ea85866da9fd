"""The dtypes that can be stored, and the way between tensors and their bytes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tensoryard.errors import SchemaError


@dataclass(frozen=True, eq=False)
class DType:
    name: str  # torch's
    code: str  # safetensors'
    in_torch: torch.dtype
    carrier: np.dtype  # NumPy's equal or, where it has none, an integer of the same width.
    in_numpy: bool
    itemsize: int

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype_of, (self.name,)

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape in a part's header. safetensors has no complex128, so that is stored as pairs."""
        return (*shape, 2) if self.name == "complex128" else shape

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        """A tensor that shares the memory of `array`, an array of this dtype's carrier."""
        tensor = torch.from_numpy(array)
        return tensor if self.in_numpy else tensor.view(self.in_torch)


def _dtype(name: str, code: str) -> DType:
    in_torch = getattr(torch, name)
    in_numpy = not name.startswith(("bfloat", "float8"))
    carrier = np.dtype(name if in_numpy else f"u{in_torch.itemsize}")
    return DType(name, code, in_torch, carrier, in_numpy, in_torch.itemsize)


_CODES = {
    "bool": "BOOL",
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "complex64": "C64",
    "complex128": "F64",
}
_BY_NAME = {name: _dtype(name, code) for name, code in _CODES.items() if hasattr(torch, name)}
_BY_TORCH = {dtype.in_torch: dtype for dtype in _BY_NAME.values()}
_BY_CODE = {dtype.code: dtype for dtype in _BY_NAME.values() if dtype.name != "complex128"}
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}


def dtype_of(dtype: Any) -> DType:
    """Look up a name, a torch dtype or a NumPy dtype; SchemaError if it cannot be stored."""
    if isinstance(dtype, torch.dtype):
        found = _BY_TORCH.get(dtype)
    elif isinstance(dtype, str):
        name = dtype.removeprefix("torch.")
        found = _BY_NAME.get(_SHORT_NAMES.get(name, name))
    else:
        try:
            found = None if dtype is None else _BY_NAME.get(np.dtype(dtype).name)
        except TypeError:
            found = None
    if found is None:
        raise SchemaError(f"dtype {dtype!r} cannot be stored; use one of {', '.join(_BY_NAME)}")
    return found


def dtype_of_code(code: str) -> DType | None:
    """Look up the name that a safetensors header uses; None if torch or we lack that dtype."""
    return _BY_CODE.get(code)


def host_array(tensor: torch.Tensor) -> np.ndarray:
    """The values of a tensor of any device, strides or grad mode, as an array of its dtype's carrier.

    It shares the tensor's memory where it can.
    """
    dtype = dtype_of(tensor.dtype)
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
        raise SchemaError("only dense tensors that hold data can be stored, not sparse, nested or meta ones")
    if not dtype.in_numpy:
        tensor = tensor.detach().resolve_neg().view(getattr(torch, dtype.carrier.name))
    return tensor.numpy(force=True)


def bytes_of(array: np.ndarray) -> memoryview:
    """The array's bytes in row-major order, copied only if they are not in that order already."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


UINT8, INT64 = dtype_of("uint8"), dtype_of("int64")
