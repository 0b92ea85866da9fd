"""The records that the native kernels read. native/image/job.h explains them."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch

from tensoryard.format import dtype_of

SOURCE = np.dtype(
    [
        ("data", "i8"),
        ("data_size", "i8"),
        ("index", "i8"),
        ("index_size", "i8"),
        ("info", "i8", 4),
        ("content", "i8"),
        ("planes", "i8"),
        ("type", "i8"),
        ("blends_alpha", "i4"),
        ("background", "i4"),
    ]
)
STEP = np.dtype(
    [
        ("kind", "i4"),
        ("mode", "i4"),
        ("corner", "i8", 2),
        ("size", "i8", 2),
        ("values", "f8", 8),
        ("fill", "f8", 3),
    ]
)
# Tables store these numbers.
NUMBER_TYPES = {
    torch.uint8: 1,
    torch.float16: 2,
    torch.bfloat16: 3,
    torch.float32: 4,
    torch.float64: 5,
    torch.bool: 6,
    torch.int8: 7,
    torch.uint16: 8,
    torch.int16: 9,
    torch.uint32: 10,
    torch.int32: 11,
    torch.uint64: 12,
    torch.int64: 13,
}
DTYPES = {number: dtype_of(dtype) for dtype, number in NUMBER_TYPES.items()}


class Encoding(IntEnum):
    RAW = 0
    JPEG = 1
    OTHER = 2


class Content(IntEnum):
    RGB = 0
    SAMPLES = 1
    CLASSES = 2
    INSTANCES = 3


class StepKind(IntEnum):
    SKIP = 0
    CROP = 1
    PAD = 2
    RESIZE = 3
    MIRROR = 4
    UPSIDE_DOWN = 5
    WARP = 6
    ERASE = 7
    EDIT = 8
    BLUR = 9
    ERASE_OUTPUT = 10
    NOISE = 11
    PAD_OUTPUT = 12
    NORMALIZE = 13


class Padding(IntEnum):
    """NumPy's modes of the same names."""

    CONSTANT = 0
    EDGE = 1
    REFLECT = 2
    SYMMETRIC = 3


class Interpolation(IntEnum):
    """Pillow's filters of the same names."""

    NEAREST = 0
    BILINEAR = 1
    BICUBIC = 2
    LANCZOS = 3


class Edit(IntEnum):
    """A change of colours, and what its amount means."""

    NONE = 0
    BRIGHTNESS = 1  # A factor, as for the next two.
    CONTRAST = 2
    SATURATION = 3
    HUE = 4  # A shift in turns.
    GREY = 5  # No amount, as for the next three.
    INVERT = 6
    AUTOCONTRAST = 7
    EQUALIZE = 8
    SOLARIZE = 9  # Levels from the amount up are inverted.
    SOLARIZE_ADD = 10  # The amount is added to levels below 128.
    POSTERIZE = 11  # The number of bits to keep.
    SHARPNESS = 12  # A factor.
    BOX_BLUR = 13  # The radius of Pillow's GaussianBlur, up to 64.
    PERMUTE = 14  # The number of an order of the channels, as itertools.permutations lists them.
    HSV = 15  # Three amounts: a shift of hue in turns, and factors for saturation and value.


class Step(NamedTuple):
    """One operation on a batch."""

    kind: StepKind
    rows: np.ndarray  # A STEP for each image, of this kind or SKIP.

    @property
    def moves_pixels(self) -> bool:
        """If so, the "size" of every row is that of its image afterwards."""
        return self.kind <= StepKind.WARP
