"""A table in a writable mapping of a safetensors file that holds one tensor."""

from __future__ import annotations

import math
import mmap
import os
from contextlib import suppress

import numpy as np

from tensoryard.errors import CorruptError, MismatchError
from tensoryard.format import DType, read_header, safetensors_header
from tensoryard.storage import create_zeroed, file_at, is_url

TENSOR_NAME = "rows"


def _create(path: str, dtype: DType, shape: tuple[int, ...], nbytes: int) -> None:
    header = safetensors_header([(TENSOR_NAME, dtype, shape)])
    try:
        with suppress(FileExistsError):  # Of several processes that race, all get the same file.
            create_zeroed(path, header, len(header) + nbytes)
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror} (for a table of {nbytes:,} bytes)", path) from None


def _data_start(path: str, dtype: DType, shape: tuple[int, ...], nbytes: int) -> int:
    file = file_at(path)
    try:
        header = read_header(file)
    except CorruptError as error:
        raise CorruptError(f"{path}: {error}; choose another path, or restore it from a checkpoint") from None
    if len(header.tensors) != 1:
        raise CorruptError(f"{path} is not a safetensors file with one tensor; choose another path")
    (found,) = header.tensors.values()
    if (found.code, found.shape) != (dtype.code, dtype.stored_shape(shape)):
        raise MismatchError(
            f"{path} holds {found.code!r} of shape {found.shape}, not {dtype.code!r} of shape "
            f"{dtype.stored_shape(shape)}; pass its own shape and dtype, or choose another path"
        )
    if file.size != header.size + nbytes:
        raise CorruptError(
            f"{path} has {file.size} bytes, but its header calls for {header.size + nbytes}; "
            "delete it and restore the table from a checkpoint"
        )
    return header.size


def map_table(path: str | os.PathLike[str], dtype: DType, shape: tuple[int, ...]) -> np.ndarray:
    """The bytes of the table at `path`, which is created, full of zeros, if it does not exist."""
    if is_url(os.fspath(path)):
        raise ValueError(f"HostRows maps its file, so it needs a local path, not {os.fspath(path)!r}")
    path = os.path.realpath(os.path.expanduser(path))
    nbytes = math.prod(shape) * dtype.itemsize
    if not os.path.exists(path):
        _create(path, dtype, shape, nbytes)
    start = _data_start(path, dtype, shape, nbytes)
    with open(path, "r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)[start:]
