"""Resizes. All are antialiased, as Pillow's are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensoryard.image import Canvas
from tensoryard.transforms._arguments import (
    Fill,
    Interpolations,
    Size,
    check_antialias,
    checked_fill,
    checked_integer,
    checked_range,
    drawn_interpolation,
    width_height,
)
from tensoryard.transforms._random import Draws, between, integers
from tensoryard.transforms._transform import ImageTransform, Moves

_LONGEST = 2**24  # Of a side that is asked for.


@dataclass(frozen=True)
class Resize(ImageTransform):
    """Resize to (height, width), or the shorter side to one number, keeping the aspect ratio.

    With one number, `max_size` caps the longer side; with `size=None`, it sets that side. `interpolation` is
    "nearest", "bilinear", "bicubic" or "lanczos". `antialias` must be True: as in Pillow, it is always on.

    Example:
        T.Resize(800, max_size=1333)
    """

    size: Size | None
    interpolation: Interpolations = "bilinear"
    max_size: int | None = None
    antialias: bool = True
    moves = Moves.PREDICTABLY

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        check_antialias(self.antialias)
        interpolation = drawn_interpolation(self.interpolation, draws)
        if self.size is not None and np.size(self.size) != 1:
            if self.max_size is not None:
                raise ValueError(f"max_size needs a size of one number, or None; got size={self.size!r}")
            canvas.resize(width_height(self.size), interpolation)
        elif canvas.size is not None:
            canvas.resize(self._fitted(np.array([canvas.size[::-1]]))[0].tolist(), interpolation)
        else:
            canvas.resize(self._fitted(canvas.sizes), interpolation)

    def _fitted(self, sizes: np.ndarray) -> np.ndarray:
        if self.size is None:
            return _with_side(sizes, sizes.max(1), checked_integer("max_size", self.max_size, 1, _LONGEST))
        shorter, _ = width_height(self.size)
        sizes = _with_side(sizes, sizes.min(1), shorter)
        if self.max_size is None:
            return sizes
        longest, longer = checked_integer("max_size", self.max_size, shorter + 1, _LONGEST), sizes.max(1)
        return _with_side(sizes, longer, np.minimum(longer, longest))


@dataclass(frozen=True)
class RandomResize(ImageTransform):
    """Resize the shorter side to a random length from `min_size` up to, but not including, `max_size`.

    `interpolation` and `antialias` are as in `Resize`.

    Example:
        [T.RandomResize(260, 1040), T.RandomCrop(480, pad_if_needed=True)]
    """

    min_size: int
    max_size: int
    interpolation: Interpolations = "bilinear"
    antialias: bool = True
    moves = Moves.AT_RANDOM

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        check_antialias(self.antialias)
        least = checked_integer("min_size", self.min_size, 1, _LONGEST)
        choices = checked_integer("max_size", self.max_size, least + 1, _LONGEST) - least
        sizes = _with_side(canvas.sizes, canvas.sizes.min(1), least + integers(choices, draws.uniform(1)[0]))
        canvas.resize(sizes, drawn_interpolation(self.interpolation, draws))

    @property
    def sample_bytes(self) -> int:
        return 3 * 4 * self.max_size**2


@dataclass(frozen=True)
class RandomShortestSize(ImageTransform):
    """Resize the shorter side to one of `min_size`, but keep the longer side within `max_size`.

    `interpolation` and `antialias` are as in `Resize`.

    Example:
        T.RandomShortestSize(range(480, 801, 32), max_size=1333)
    """

    min_size: int | Sequence[int]
    max_size: int | None = None
    interpolation: Interpolations = "bilinear"
    antialias: bool = True
    moves = Moves.AT_RANDOM

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        check_antialias(self.antialias)
        choices = [checked_integer("min_size", side, 1, _LONGEST) for side in np.ravel(self.min_size)]
        if not choices:
            raise ValueError("min_size must hold at least one length")
        factors = np.array(choices)[integers(len(choices), draws.uniform(1)[0])] / canvas.sizes.min(1)
        if self.max_size is not None:
            longest = checked_integer("max_size", self.max_size, 1, _LONGEST)
            factors = np.minimum(factors, longest / canvas.sizes.max(1))
        canvas.resize(_scaled(canvas.sizes, factors), drawn_interpolation(self.interpolation, draws))

    @property
    def sample_bytes(self) -> int:
        return 3 * 4 * int(np.max(self.min_size)) ** 2


@dataclass(frozen=True)
class ScaleJitter(ImageTransform):
    """Resize to fit within `target_size`, times a random factor in `scale_range`.

    As in torchvision's code, `target_size` is (width, height).

    `interpolation` and `antialias` are as in `Resize`.

    Example:
        [T.ScaleJitter((1024, 1024)), T.RandomCrop(1024, pad_if_needed=True)]
    """

    target_size: Sequence[int]
    scale_range: tuple[float, float] = (0.1, 2.0)
    interpolation: Interpolations = "bilinear"
    antialias: bool = True
    moves = Moves.AT_RANDOM

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        check_antialias(self.antialias)
        fitting = (width_height(self.target_size)[::-1] / canvas.sizes).min(1)
        jitter = between(*checked_range("scale_range", self.scale_range, 1e-9, 1e3), draws.uniform(1)[0])
        canvas.resize(_scaled(canvas.sizes, fitting * jitter), drawn_interpolation(self.interpolation, draws))

    @property
    def sample_bytes(self) -> int:
        width, height = width_height(self.target_size)
        return int(3 * 4 * width * height * self.scale_range[1] ** 2)


@dataclass(frozen=True)
class Letterbox(ImageTransform):
    """Resize to fit within `size`, keeping the aspect ratio, and centre that on the colour `fill`.

    `interpolation` is as in `Resize`.

    Example:
        transforms={"image": [T.Letterbox(640), T.Normalize(0, 1)], "matrix": T.MatrixOf("image")}
    """

    size: Size
    fill: Fill = 114
    interpolation: Interpolations = "bilinear"
    moves = Moves.PREDICTABLY

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        size = width_height(self.size)
        canvas.resize(
            fitted_within(canvas.sizes, np.array(size)), drawn_interpolation(self.interpolation, draws)
        )
        canvas.crop(-((size - canvas.sizes) // 2), size, fill=checked_fill(self.fill))


def fitted_within(sizes: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """The largest sizes of the same aspect ratios within a (width, height), rounded to the nearest."""
    return np.rint(sizes * (bounds / sizes).min(1, keepdims=True)).astype(np.int64).clip(1)


def _with_side(sizes: np.ndarray, side: np.ndarray, wanted: np.ndarray | int) -> np.ndarray:
    """`sizes`, scaled so that the length `side` becomes `wanted`, and rounded down."""
    return (sizes.astype(np.int64) * np.reshape(wanted, (-1, 1)) // side[:, None]).clip(1)


def _scaled(sizes: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return (sizes * factors[:, None]).astype(np.int64).clip(1)
