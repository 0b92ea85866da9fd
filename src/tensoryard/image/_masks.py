"""Masks of class numbers, which are stored as PNG files.

The samples of a grey or palette file are the numbers. Numbers below 0 or over 65,535 are stored as RGBA,
whose four bytes are a little-endian int32.
"""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch

from tensoryard.errors import DecodeError, SchemaError
from tensoryard.format import DType, address_of, dtype_of, host_array
from tensoryard.image._batch import ImageBatch
from tensoryard.image._files import (
    as_file,
    check_ending,
    check_pixel_count,
    decoding,
    open_image,
    orientation_of,
    upright,
)


class StoredMask(NamedTuple):
    data: bytes
    height: int
    width: int


def encode_mask(value: Any, dtype: DType) -> StoredMask:
    """From a file's bytes or path, a PIL image, or integers of (H, W). A PNG that needs no change is kept."""
    if isinstance(value, str | os.PathLike):
        value = Path(value).read_bytes()
    file = bytes(value) if isinstance(value, bytes | bytearray | memoryview) else None
    if file is not None:
        value = open_image(io.BytesIO(file))
        check_ending(file)
    numbers = _numbers_of_image(value) if isinstance(value, PIL.Image.Image) else _numbers_of_array(value)
    low, high = int(numbers.min()), int(numbers.max())
    limits = np.iinfo(np.int32 if dtype.name == "int64" else dtype.carrier)
    if low < limits.min or high > min(limits.max, 2**31 - 1):
        remedy = (
            "masks hold at most int32" if dtype.itemsize >= 4 else "give the Mask a dtype that holds them"
        )
        raise SchemaError(
            f"the mask has numbers from {low} to {high}, which do not fit {dtype.name}; {remedy}"
        )
    if file is None or not _holds(file, numbers):
        file = as_file(_as_pixels(numbers, low, high), "PNG")
    return StoredMask(file, *numbers.shape)


def _numbers_of_image(image: PIL.Image.Image) -> np.ndarray:
    if image.format in ("JPEG", "MPO"):
        raise SchemaError("a JPEG cannot be a mask, since it does not keep exact numbers; save masks as PNG")
    check_pixel_count(*image.size)
    with decoding():
        pixels = np.asarray(image)
    if pixels.ndim == 3:
        colours = pixels[..., :1] if image.mode in ("LA", "PA") else pixels[..., :3]
        if (colours != colours[..., :1]).any():
            raise SchemaError(
                f"the mask is in colour ({image.mode}), and only you know which class each colour is; "
                "turn it into an array of class numbers first"
            )
        pixels = colours[..., 0]
    return upright(_numbers_of_array(pixels != 0 if image.mode == "1" else pixels), orientation_of(image))


def _numbers_of_array(value: Any) -> np.ndarray:
    if isinstance(value, list | tuple):
        value = np.array(value)
    if not isinstance(value, np.ndarray | torch.Tensor):
        raise SchemaError(
            f"a mask is bytes, a path, a PIL image, an array or a tensor; got {type(value).__name__}"
        )
    numbers = host_array(value) if isinstance(value, torch.Tensor) else value
    if numbers.ndim == 3 and 1 in (numbers.shape[0], numbers.shape[2]):
        numbers = numbers[..., 0] if numbers.shape[2] == 1 else numbers[0]
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    if numbers.ndim != 2 or numbers.dtype.kind not in "biu" or is_float:
        dtype = str(value.dtype).removeprefix("torch.")
        raise SchemaError(f"a mask must be integers of shape (H, W); got {dtype} {tuple(value.shape)}")
    check_pixel_count(numbers.shape[1], numbers.shape[0])
    return numbers


def _holds(file: bytes, numbers: np.ndarray) -> bool:
    """Whether the kernels read these very numbers from the file."""
    address = np.array([address_of(np.frombuffer(file, np.uint8))])
    try:
        read = ImageBatch.of_masks(address, len(file), numbers.shape, file, dtype_of("int32")).render(None)
    except DecodeError:
        return False
    return np.array_equal(read[0].numpy(), numbers)


def _as_pixels(numbers: np.ndarray, low: int, high: int) -> np.ndarray:
    if low < 0 or high > 0xFFFF:
        return np.ascontiguousarray(numbers, "<i4")[..., None].view(np.uint8)
    return np.ascontiguousarray(numbers, np.bool_ if high <= 1 else np.uint8 if high <= 0xFF else "<u2")
