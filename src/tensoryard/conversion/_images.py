"""What is known of the images that a step gets."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import PIL.Image
import torch

from tensoryard.fields import Field, Image

_CHANNELS_OF_MODE = {"RGB": 3, "L": 1}


@dataclass(frozen=True)
class Images:
    """Images as the original pipeline would see them. None stands for what may differ between records."""

    dtype: torch.dtype | None
    channels: int | None
    is_pil: bool = False
    is_flat: bool = False  # They are (H, W).
    is_stored: bool = False  # They have a file's own depth, whose whole range `T.Normalize` maps to 0 to 1.

    @property
    def is_rgb(self) -> bool:
        return self.dtype == torch.uint8 and self.channels == 3

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and self.dtype.is_floating_point


RGB = Images(torch.uint8, 3)


def images_in(field: Field) -> Images | None:
    """None if a field's values are no tensors of two or more dimensions."""
    shape, dtype = field.leaf.decoded_shape, field.leaf.decoded_dtype
    if shape is None or len(shape) < 2:
        return None
    channels = 1 if len(shape) == 2 else shape[-3]
    return Images(
        None if dtype is None else dtype.in_torch,
        channels,
        is_flat=len(shape) == 2,
        is_stored=isinstance(field.leaf, Image),
    )


def images_like(value: Any) -> Images | None:
    """None if only Python can go on with this value."""
    if isinstance(value, PIL.Image.Image) and value.mode in _CHANNELS_OF_MODE:
        return Images(torch.uint8, _CHANNELS_OF_MODE[value.mode], is_pil=True)
    if isinstance(value, torch.Tensor) and value.ndim == 3:
        return Images(value.dtype, len(value))
    return None
