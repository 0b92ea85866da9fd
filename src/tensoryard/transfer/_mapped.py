"""A table in a writable mapping of a safetensors file that holds one tensor."""

from __future__ import annotations

import json
import math
import mmap
import os
import uuid
from contextlib import suppress
from typing import BinaryIO

import numpy as np

from tensoryard.errors import CorruptError, MismatchError
from tensoryard.format import MAX_HEADER_BYTES, DType, safetensors_header

TENSOR_NAME = "rows"


def _create(path: str, dtype: DType, shape: tuple[int, ...], nbytes: int) -> None:
    """The file appears whole or not at all, and of several processes that race, all get the same one."""
    header = safetensors_header([(TENSOR_NAME, dtype, shape)])
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = f"{path}.{uuid.uuid4().hex[:8]}.tmp"
    try:
        with open(draft, "xb") as file:
            file.write(header)
            file.truncate(len(header) + nbytes)
            # A full disk must be an error now: under a mapping it would kill the process with SIGBUS.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, len(header) + nbytes)
            os.fsync(file.fileno())
        with suppress(FileExistsError):
            os.link(draft, path)
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror} (for a table of {nbytes:,} bytes)", path) from None
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def _data_start(file: BinaryIO, dtype: DType, shape: tuple[int, ...], nbytes: int) -> int:
    length = int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(length if length <= MAX_HEADER_BYTES else 0))
        (about,) = (about for name, about in header.items() if name != "__metadata__")
        found = about["dtype"], tuple(about["shape"])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise CorruptError(
            f"{file.name} is not a safetensors file with one tensor; choose another path"
        ) from None
    if found != (wanted := (dtype.code, dtype.stored_shape(shape))):
        raise MismatchError(
            f"{file.name} holds {found[0]!r} of shape {found[1]}, not {wanted[0]!r} of shape {wanted[1]}; "
            "pass its own shape and dtype, or choose another path"
        )
    if (size := os.fstat(file.fileno()).st_size) != 8 + length + nbytes:
        raise CorruptError(
            f"{file.name} has {size} bytes, but its header calls for {8 + length + nbytes}; "
            "delete it and restore the table from a checkpoint"
        )
    return 8 + length


def map_table(path: str | os.PathLike[str], dtype: DType, shape: tuple[int, ...]) -> np.ndarray:
    """The bytes of the table at `path`, which is created, full of zeros, if it does not exist."""
    if "://" in os.fspath(path):
        raise ValueError(f"HostRows maps its file, so it needs a local path, not {os.fspath(path)!r}")
    path = os.path.realpath(os.path.expanduser(path))
    nbytes = math.prod(shape) * dtype.itemsize
    if not os.path.exists(path):
        _create(path, dtype, shape, nbytes)
    with open(path, "r+b") as file:
        start = _data_start(file, dtype, shape, nbytes)
        return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)[start:]
