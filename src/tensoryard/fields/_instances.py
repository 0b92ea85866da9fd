"""The field type for a mask of each object."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tensoryard.errors import SchemaError
from tensoryard.fields._annotation import ObjectAnnotation, Size, checked_name, nearest
from tensoryard.fields._field import Outline, Strip
from tensoryard.fields._mask import colours_of
from tensoryard.fields._numbers import as_numpy
from tensoryard.fields._rendered import Rendered
from tensoryard.format import INT64, RESERVED_PREFIX, UINT8, DType, Spans, dtype_of
from tensoryard.image import ImageBatch, encode_instances
from tensoryard.storage import Buffer

_SHAPE = struct.Struct("<3q")


@dataclass(frozen=True, repr=False)
class InstanceMasks(Rendered, ObjectAnnotation):
    """A mask for each object, as booleans of (objects, H, W), stored as run lengths.

    It takes booleans, or 0 with 1 or 255, in the size of its upright image, which it follows. Masks may
    overlap, and `[]` means no objects.

    Args:
        image: The image field that they belong to, if the table has several.

    Example:
        schema = {"image": ty.Image(), "boxes": ty.Boxes(), "masks": ty.InstanceMasks()}
    """

    image: str | None = None
    size = None

    def __post_init__(self) -> None:
        checked_name(self.image)

    def __repr__(self) -> str:
        return "InstanceMasks()" if self.image is None else f"InstanceMasks(image={self.image!r})"

    @property
    def decoded_shape(self) -> tuple[None, None, None]:
        return None, None, None

    @property
    def decoded_dtype(self) -> DType:
        return dtype_of("bool")

    def strips(self, name: str) -> list[Strip]:
        return [Strip(name, UINT8, None), Strip(f"{RESERVED_PREFIX}shapes/{name}", INT64, (3,))]

    def to_cells(self, value: Any) -> Sequence[Buffer]:
        masks = _as_masks(value)
        if masks.ndim == 1:
            raise SchemaError("with no image to take a size from, no masks are an array of (0, H, W), not []")
        return _cells(masks)

    def cells_on(self, value: Any, given: Size, stored: Size) -> Sequence[Buffer]:
        masks = _as_masks(value)
        if not len(masks):
            return _cells(np.zeros((0, *stored), np.bool_))
        if masks.shape[1:] not in (given, stored):
            raise SchemaError(
                f"the masks are {masks.shape}, and their image's (height, width) is {given}; they must be "
                "(objects, height, width), so check the exif= of Image too"
            )
        return _cells(masks if masks.shape[1:] == stored else nearest(masks, stored))

    def count(self, cells: Sequence[Buffer]) -> int:
        return _SHAPE.unpack(cells[1])[0]

    def batch_of(self, spans: Sequence[Spans]) -> ImageBatch:
        return ImageBatch.of_instances(spans[0].addresses, spans[0].sizes, spans)

    def lengths(self, outline: Outline) -> np.ndarray:
        return outline.rows(1)[:, 0]

    def sizes(self, outline: Outline) -> np.ndarray:
        return outline.rows(1)[:, 1:]

    def value_bytes(self, outline: Outline) -> np.ndarray:
        return outline.rows(1).prod(1)

    def describe(self, value: torch.Tensor) -> str:
        return f"{len(value)} mask(s) of {super().describe(value)}"

    def picture_of(self, value: torch.Tensor) -> np.ndarray:
        numbers = np.zeros(value.shape[1:], np.int64)
        for number, mask in enumerate(value.numpy(), 1):
            numbers[mask] = number
        return colours_of(numbers)


def _as_masks(value: Any) -> np.ndarray:
    masks = as_numpy(value)
    if masks.ndim != 3 and masks.shape != (0,):
        raise SchemaError(
            f"instance masks are (objects, H, W); got {masks.shape}. For one map of numbers, use ty.Mask()"
        )
    return masks


def _cells(masks: np.ndarray) -> Sequence[Buffer]:
    return encode_instances(masks), _SHAPE.pack(*masks.shape)
