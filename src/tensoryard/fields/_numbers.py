"""Turning users' values into arrays without changing a number."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tensoryard.errors import SchemaError
from tensoryard.format import DType, dtype_of, host_array


def as_numpy(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return host_array(value if dtype_of(value.dtype).in_numpy else value.float())
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise SchemaError("a masked array would lose its mask; fill it first")
    if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
        value = [as_numpy(item) for item in value]
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise SchemaError(f"expected numbers in a regular shape ({error})") from None
    if array.dtype == object and array.ndim and any(item is None for item in array.flat):
        raise SchemaError(
            f"{value!r:.60} holds a null among its numbers; fill it in, or store it as ty.Json()"
        )
    if array.dtype.kind not in "biufc":
        raise SchemaError(f"expected numbers of up to 64 bits, got {value!r:.60}")
    return array


def exactly_as(value: Any, dtype: DType) -> np.ndarray:
    """`value` as an array of the dtype's carrier; SchemaError if a number would change on the way."""
    if isinstance(value, torch.Tensor) and value.dtype == dtype.in_torch:
        return host_array(value)
    source = value if type(value) is np.ndarray and value.dtype == dtype.carrier else as_numpy(value)
    to_64_bits = isinstance(value, (list, tuple)) and dtype.name.endswith(("int64", "float64"))
    if to_64_bits and source.dtype == np.float64 and (abs(source) >= 2**53).any():
        source = np.asarray(value, np.longdouble)  # NumPy may have rounded large integers to mix them.
    if source.dtype == dtype.carrier and dtype.in_numpy:
        return source
    if dtype.in_numpy and source.dtype.kind in "iu" and dtype.carrier.kind in "iu" and source.size:
        limits = np.iinfo(dtype.carrier)  # For tokens: two quick passes, and no copy to compare with.
        if limits.min <= int(source.min()) and int(source.max()) <= limits.max:
            return source.astype(dtype.carrier)
    with np.errstate(all="ignore"):
        numbers = source if dtype.carrier.kind == "c" else source.real
        if dtype.in_numpy:
            stored = result = numbers.astype(dtype.carrier)
        else:
            narrow = torch.from_numpy(numbers.astype(np.float32)).to(dtype.in_torch)
            stored, result = host_array(narrow), narrow.float().numpy()
        if (source.dtype.name, dtype.name) in (("float64", "float32"), ("complex128", "complex64")):
            changed = np.isfinite(source) & ~np.isfinite(result)
        else:
            # NumPy compares 64-bit integers with floats in float64, which hides their rounding.
            mixed = (source.dtype.kind in "iu") != (result.dtype.kind in "iu")
            wide = source.astype(np.longdouble) if mixed and source.dtype.kind != "c" else source
            changed = (wide != result) & ~(np.isnan(source) & np.isnan(result))
    if changed.any():
        raise SchemaError(
            f"the value {source[changed][0]} would become {result[changed][0]} in {dtype.name}; "
            "convert it yourself, or use a wider dtype"
        )
    return stored
