"""Building Arrow arrays. pyarrow is imported on first use, since it is an extra."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tensoryard.format import DType


def import_pyarrow() -> Any:
    try:
        import pyarrow
    except ImportError as error:
        raise ImportError("exporting to Parquet needs pyarrow: pip install pyarrow") from error
    return pyarrow


def in_numpy(values: torch.Tensor) -> np.ndarray:
    """bfloat16 and float8, which NumPy and Arrow lack, become float32, which holds them exactly."""
    is_foreign = values.is_floating_point() and values.itemsize < 4 and values.dtype != torch.float16
    return (values.float() if is_foreign else values).numpy()


def arrow_files(files: Sequence[bytes]) -> Any:
    """As Hugging Face's datasets store images and audio."""
    pa = import_pyarrow()
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    return pa.array([{"bytes": file} for file in files], kind)


def arrow_list(values: Any, lengths: np.ndarray) -> Any:
    """Lists of these lengths, from the array of all their values."""
    return import_pyarrow().ListArray.from_arrays(np.append(0, lengths.cumsum()).astype(np.int32), values)


def arrow_lists(values: torch.Tensor | list[Any], shape: Sequence[int | None], dtype: DType) -> Any:
    """Tensors as lists of lists, whose lengths are fixed where `shape` says so."""
    pa = import_pyarrow()
    if isinstance(values, torch.Tensor):
        flat, shapes = values.reshape(-1), np.tile(np.array(values.shape[1:], np.int64), (len(values), 1))
    else:
        flat = torch.cat([torch.empty(0, dtype=dtype.in_torch), *(value.reshape(-1) for value in values)])
        shapes = np.array([value.shape for value in values], np.int64).reshape(len(values), len(shape))
    column = pa.array(in_numpy(flat))
    for dim in reversed(range(len(shape))):
        if shape[dim]:
            column = pa.FixedSizeListArray.from_arrays(column, shape[dim])
        else:
            column = arrow_list(column, np.repeat(shapes[:, dim], shapes[:, :dim].prod(1)))
    return column
