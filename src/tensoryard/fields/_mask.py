"""The field type for segmentation masks."""

from __future__ import annotations

import os
import struct
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tensoryard.errors import SchemaError
from tensoryard.fields._annotation import Annotation, Size, checked_name, nearest
from tensoryard.fields._field import FileField, Outline, Strip, naming
from tensoryard.fields._rendered import Rendered
from tensoryard.format import INT64, RESERVED_PREFIX, UINT8, DType, Spans, dtype_of
from tensoryard.image import ImageBatch, encode_mask
from tensoryard.storage import Buffer

_DTYPES = ("uint8", "int8", "uint16", "int16", "int32", "int64")
_COLOUR_STEPS = np.array([97, 57, 181])  # Odd, so that 256 classes get 256 colours, and 0 is black.


@dataclass(frozen=True, init=False)
class Mask(Rendered, FileField, Annotation):
    """Class numbers of shape (H, W), stored compressed, which come out as `dtype`.

    It takes an integer array or tensor, or a palette, grey or 16-bit PNG as bytes, a path or a PIL image.
    The numbers are kept: a palette's indices never become colours, and one that `dtype` cannot hold is an
    error. A mask follows its image through `max_side` and every geometric step, by nearest neighbour.

    Args:
        dtype: uint8, int8, uint16, int16, int32 or int64. Numbers must also fit int32.
        image: The image field that it belongs to, if the table has several.

    Example:
        schema = {"image": ty.Image(), "mask": ty.Mask()}
    """

    dtype: torch.dtype
    image: str | None
    size = None  # Masks are stacked only by a transform that gives them one size.

    def __init__(self, dtype: Any = "uint8", image: str | None = None) -> None:
        if dtype_of(dtype).name not in _DTYPES:
            raise SchemaError(f"a Mask's dtype is one of {', '.join(_DTYPES)}; got {dtype!r}")
        object.__setattr__(self, "dtype", dtype_of(dtype).in_torch)
        object.__setattr__(self, "image", checked_name(image))

    def __repr__(self) -> str:
        image = "" if self.image is None else f", image={self.image!r}"
        return f"Mask({dtype_of(self.dtype).name!r}{image})"

    @property
    def decoded_shape(self) -> tuple[None, None]:
        return None, None

    @property
    def decoded_dtype(self) -> DType:
        return dtype_of(self.dtype)

    def sizes(self, outline: Outline) -> np.ndarray:
        return outline.rows(1)

    def value_bytes(self, outline: Outline) -> np.ndarray:
        return outline.rows(1).prod(1) * self.dtype.itemsize

    def options(self) -> dict[str, Any]:
        return {"dtype": dtype_of(self.dtype).name} | ({} if self.image is None else {"image": self.image})

    def strips(self, name: str) -> list[Strip]:
        return [Strip(name, UINT8, None), Strip(f"{RESERVED_PREFIX}shapes/{name}", INT64, (2,))]

    def to_cells(self, value: Any) -> Sequence[Buffer]:
        with naming(os.fsdecode(value)) if isinstance(value, str | os.PathLike) else nullcontext():
            mask = encode_mask(value, dtype_of(self.dtype))
        return mask.data, struct.pack("<2q", mask.height, mask.width)

    def cells_on(self, value: Any, given: Size, stored: Size) -> Sequence[Buffer]:
        cells = self.to_cells(value)
        size = struct.unpack("<2q", cells[1])
        if size == stored or (given == stored and _is_whole_multiple(*sorted([size, given]))):
            return cells
        if size != given:
            raise SchemaError(
                f"the mask's (height, width) is {size} and its image's is {given}, so it cannot follow the "
                "image; give both one size, check the exif= of Image, or make it a ty.Array"
            )
        return self.to_cells(nearest(self.from_cells([memoryview(cell) for cell in cells]).numpy(), stored))

    def batch_of(self, spans: Sequence[Spans]) -> ImageBatch:
        files, shapes = spans[0], spans[1].gather(np.empty((len(spans[0]), 2), np.int64))
        return ImageBatch.of_masks(files.addresses, files.sizes, shapes, spans, dtype_of(self.dtype))

    def picture_of(self, value: torch.Tensor) -> np.ndarray:
        return colours_of(value.numpy())


def _is_whole_multiple(small: Size, large: Size) -> bool:
    factor = large[0] // small[0]
    return (factor * small[0], factor * small[1]) == large


def colours_of(numbers: np.ndarray) -> np.ndarray:
    return (numbers[..., None] * _COLOUR_STEPS).astype(np.uint8)
