"""Checks of the arguments that several transforms share."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from enum import Enum
from typing import Any

import numpy as np

from tensoryard.image import Interpolation, checked_size
from tensoryard.transforms._random import Draws, integers

Size = int | Sequence[int]  # (height, width), or one number for both.
Fill = float | Sequence[float] | None  # One level, or one for each of three channels. None is black.
# A name, torchvision's enum or Pillow's. Of several, each image gets one at random.
Interpolations = str | int | Enum | Sequence[str | int | Enum]

_INTERPOLATIONS: dict[str | int, Interpolation] = {
    "nearest": Interpolation.NEAREST,
    "nearest-exact": Interpolation.NEAREST,  # Pillow's nearest neighbour is the exact one.
    "bilinear": Interpolation.BILINEAR,
    "bicubic": Interpolation.BICUBIC,
    "lanczos": Interpolation.LANCZOS,
    0: Interpolation.NEAREST,
    1: Interpolation.LANCZOS,
    2: Interpolation.BILINEAR,
    3: Interpolation.BICUBIC,
}


def width_height(size: Size) -> tuple[int, int]:
    return checked_size(size)[::-1]


def checked_integer(name: str, value: Any, least: int, most: float = math.inf) -> int:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        limits = f"from {least} up" if most == math.inf else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be an integer {limits}; got {value!r}")
    return int(value)


def finite_numbers(name: str, value: Any, *lengths: int) -> np.ndarray:
    """`value` as a vector of one of these lengths, where a bare number has length 1."""
    vector = np.atleast_1d(np.asarray(value))
    if vector.dtype.kind not in "iuf" or vector.shape not in [(n,) for n in lengths]:
        raise ValueError(f"{name} must be {' or '.join(map(str, lengths))} numbers; got {value!r}")
    if not np.isfinite(vector).all():
        raise ValueError(f"{name} must be finite; got {value!r}")
    return vector.astype(np.float64)


def checked_range(name: str, pair: Any, low: float, high: float = math.inf) -> tuple[float, float]:
    is_pair = np.shape(pair) == (2,) and np.asarray(pair).dtype.kind in "iuf" and np.isfinite(pair).all()
    if not is_pair or not low <= pair[0] <= pair[1] <= high:
        raise ValueError(f"{name} must be a range (min, max) within [{low:g}, {high:g}]; got {pair!r}")
    return pair[0], pair[1]


def checked_probability(p: float) -> float:
    if not isinstance(p, numbers.Real) or not 0 <= float(p) <= 1:
        raise ValueError(f"p must be from 0 to 1; got {p!r}")
    return p


def checked_fill(fill: Fill) -> np.ndarray:
    levels = finite_numbers("fill", 0 if fill is None else fill, 1, 3)
    if levels.min() < 0 or levels.max() > 255:
        raise ValueError(f"fill must be from 0 to 255; got {fill!r}")
    return np.resize(levels, 3)


def check_antialias(antialias: bool) -> None:
    if antialias is not True:
        raise ValueError(f"resizing is always antialiased, as Pillow's is; got antialias={antialias!r}")


def interpolations(given: Interpolations, *, resizing: bool = True) -> list[Interpolation]:
    choices = given if isinstance(given, list | tuple) else [given]
    known = [_INTERPOLATIONS.get(each.value if isinstance(each, Enum) else each) for each in choices]  # type: ignore[arg-type]
    if not known or None in known or (Interpolation.LANCZOS in known and not resizing):
        names = '"nearest", "bilinear", "bicubic" or, for resizes, "lanczos"'
        raise ValueError(f"interpolation must be {names}; got {given!r}")
    return [each for each in known if each is not None]


def one_interpolation(given: Interpolations) -> Interpolation:
    first, *others = interpolations(given, resizing=False)
    if others:
        raise ValueError(f"a follower takes one interpolation; got {given!r}")
    return first


def drawn_interpolation(given: Interpolations, draws: Draws, *, resizing: bool = True) -> Any:
    """The `Interpolation` that is meant or, if several are given, an array of one for each image."""
    known = interpolations(given, resizing=resizing)
    if len(known) == 1:
        return known[0]
    return np.array(known)[integers(len(known), draws.of("interpolation").uniform(1)[0])]
