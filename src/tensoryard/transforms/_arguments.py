"""Checks of the arguments that several transforms share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensoryard.image import checked_size

Size = int | Sequence[int]  # (height, width), or one number for both.
Fill = float | Sequence[float]  # One number, or one for each channel.


def width_height(size: Size) -> tuple[int, int]:
    return checked_size(size)[::-1]


def checked_range(name: str, pair: Any, low: float, high: float = math.inf) -> tuple[float, float]:
    if np.shape(pair) != (2,) or not low <= pair[0] <= pair[1] <= high or not math.isfinite(pair[1]):
        raise ValueError(f"{name} must be a range (min, max) within [{low:g}, {high:g}]; got {pair!r}")
    return pair[0], pair[1]


def checked_probability(p: float, name: str = "p") -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"{name} must be from 0 to 1; got {p!r}")
    return p
