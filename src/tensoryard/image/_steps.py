"""The records that the native kernels read. native/image/job.h explains them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

SOURCE = np.dtype(
    [("data", "i8"), ("data_size", "i8"), ("index", "i8"), ("index_size", "i8"), ("info", "i8", 4)]
)
STEP = np.dtype(
    [
        ("kind", "i4"),
        ("mode", "i4"),
        ("corner", "i8", 2),
        ("size", "i8", 2),
        ("values", "f8", 6),
        ("fill", "f8", 3),
    ]
)
TARGET = np.dtype([("address", "i8"), ("size", "i8", 2)])


class Encoding(IntEnum):
    RAW = 0
    JPEG = 1
    OTHER = 2


class StepKind(IntEnum):
    SKIP = 0
    CROP = 1
    PAD = 2
    RESIZE = 3
    MIRROR = 4
    ERASE = 5
    EDIT = 6


class Edit(IntEnum):
    """A change of colours. Its amount is a factor, or for HUE a shift in turns."""

    NONE = 0
    BRIGHTNESS = 1
    CONTRAST = 2
    SATURATION = 3
    HUE = 4


class Step(NamedTuple):
    """One operation on a batch."""

    kind: StepKind
    rows: np.ndarray  # A STEP for each image.


@dataclass(frozen=True)
class Geometry:
    """All the steps that moved a batch's pixels, as a value that other columns can follow."""

    before: np.ndarray  # Each image's (width, height)...
    after: np.ndarray  # ...and what the steps made of it.
    size: tuple[int, int] | None  # (height, width) after them, if that is the same whatever the batch.
    steps: tuple[Step, ...]
