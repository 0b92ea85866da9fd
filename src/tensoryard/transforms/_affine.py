"""Flips, turns, shears and perspective."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensoryard.image import Canvas
from tensoryard.transforms._arguments import (
    Fill,
    Interpolations,
    checked_fill,
    checked_probability,
    checked_range,
    drawn_interpolation,
    finite_numbers,
)
from tensoryard.transforms._random import Draws, anywhere, between
from tensoryard.transforms._transform import ImageTransform, Moves

Angles = float | Sequence[float]  # In degrees: a range (min, max), or the largest in either direction.
_CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])


@dataclass(frozen=True)
class RandomHorizontalFlip(ImageTransform):
    """Mirror left and right with probability `p`.

    Example:
        [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
    """

    p: float = 0.5
    moves = Moves.AT_RANDOM

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        canvas.flip(draws.uniform(1)[0] < checked_probability(self.p))


@dataclass(frozen=True)
class RandomVerticalFlip(ImageTransform):
    """Mirror top and bottom with probability `p`.

    Example:
        [T.RandomHorizontalFlip(), T.RandomVerticalFlip()]
    """

    p: float = 0.5
    moves = Moves.AT_RANDOM

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        canvas.flip(draws.uniform(1)[0] < checked_probability(self.p), vertical=True)


@dataclass(frozen=True)
class RandomRotation(ImageTransform):
    """Turn anticlockwise by an angle in `degrees`: a range, or the largest angle in either direction.

    The image turns about `center`, (x, y) in pixels, or its middle, and what it leaves bare gets the colour
    `fill`. With `expand` the output grows to hold the whole image, so its size differs from image to image.
    `interpolation` is "nearest", "bilinear" or "bicubic".

    Example:
        T.RandomRotation(15, interpolation="bilinear")
    """

    degrees: Angles
    interpolation: Interpolations = "nearest"
    expand: bool = False
    center: Sequence[float] | None = None
    fill: Fill = 0
    moves = Moves.AT_RANDOM

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        angles = between(*_angle_range("degrees", self.degrees), draws.uniform(1)[0])
        linear, centres = turning(-angles), _centres(canvas, self.center)
        sizes, shifts = None, np.zeros(2)
        if self.expand:
            sizes = _expanded(canvas.sizes, matrices(linear, centres), angles)
            shifts = (sizes - canvas.sizes) / 2
        interpolation = drawn_interpolation(self.interpolation, draws, resizing=False)
        canvas.warp(matrices(linear, centres, shifts), sizes, interpolation, checked_fill(self.fill))


@dataclass(frozen=True)
class RandomAffine(ImageTransform):
    """Shear, turn clockwise and scale about `center` (by default the middle), then shift. The size stays.

    `degrees` is a range, or the largest angle in either direction. `translate` is the largest shift, as
    shares of (width, height). `scale` is a range of factors. `shear` is like `degrees`, for the x axis;
    four numbers are a range for each axis. What is left bare gets the colour `fill`. `interpolation` is
    "nearest", "bilinear" or "bicubic".

    Example:
        T.RandomAffine(10, translate=(0.1, 0.1), scale=(0.9, 1.1), interpolation="bilinear")
    """

    degrees: Angles
    translate: Sequence[float] | None = None
    scale: Sequence[float] | None = None
    shear: Angles | None = None
    interpolation: Interpolations = "nearest"
    fill: Fill = 0
    center: Sequence[float] | None = None
    moves = Moves.AT_RANDOM

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        uniform = draws.uniform(6)
        angles = between(*_angle_range("degrees", self.degrees), uniform[0])
        scale = (1, 1) if self.scale is None else checked_range("scale", self.scale, 1e-4, 1e4)
        across, down = (
            np.radians(between(*limits, row)) for limits, row in zip(self._shears(), uniform[2:4])
        )
        linear = _squares(1, np.tan(across), 0, 1) @ _squares(1, 0, np.tan(down), 1) @ turning(angles)
        linear /= between(scale[0], scale[1], uniform[1])[:, None, None]

        reach = finite_numbers("translate", (0, 0) if self.translate is None else self.translate, 2)
        if reach.min() < 0 or reach.max() > 1:
            raise ValueError(f"translate must be two shares from 0 to 1; got {self.translate!r}")
        shifts = np.rint(between(-1, 1, uniform[4:].T) * reach * canvas.sizes)
        warps = matrices(linear, _centres(canvas, self.center), shifts)
        interpolation = drawn_interpolation(self.interpolation, draws, resizing=False)
        canvas.warp(warps, None, interpolation, checked_fill(self.fill))

    def _shears(self) -> list[tuple[float, float]]:
        given: Any = 0 if self.shear is None else self.shear
        axes = [given[:2], given[2:]] if np.shape(given) == (4,) else [given, 0]
        return [_angle_range("shear", axis, largest=89.9) for axis in axes]


@dataclass(frozen=True)
class RandomPerspective(ImageTransform):
    """With probability `p`, pull each corner inward, by up to `distortion_scale` times half of each side.

    The size stays, and what is left bare gets the colour `fill`. `interpolation` is "nearest", "bilinear" or
    "bicubic". An image stays as it is if the drawn corners would fold it.

    Example:
        T.RandomPerspective(0.2, p=0.5)
    """

    distortion_scale: float = 0.5
    p: float = 0.5
    interpolation: Interpolations = "bilinear"
    fill: Fill = 0
    moves = Moves.AT_RANDOM

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        (scale,) = finite_numbers("distortion_scale", self.distortion_scale, 1)
        if not 0 <= scale <= 1:
            raise ValueError(f"distortion_scale must be from 0 to 1; got {self.distortion_scale!r}")
        uniform, reach = draws.uniform(9), (scale * (canvas.sizes // 2)).astype(np.int64)
        before = _CORNERS * (canvas.sizes[:, None] - 1)
        pulls = np.stack([anywhere(reach, pair) for pair in np.split(uniform[1:], 4)], 1)
        after = before + np.where(_CORNERS, -pulls, pulls)
        taken = (uniform[0] < checked_probability(self.p)) & _is_convex(after)
        coefficients = np.tile([1.0, 0, 0, 0, 1, 0, 0, 0], (len(taken), 1))
        coefficients[taken] = _perspectives(after[taken], before[taken])
        interpolation = drawn_interpolation(self.interpolation, draws, resizing=False)
        with canvas.only(taken):
            canvas.warp(coefficients, None, interpolation, checked_fill(self.fill))


def _is_convex(corners: np.ndarray) -> np.ndarray:
    """For each four corners, clockwise."""
    edges = np.roll(corners, -1, 1) - corners
    following = np.roll(edges, -1, 1)
    return (edges[..., 0] * following[..., 1] > edges[..., 1] * following[..., 0]).all(1)


def _perspectives(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Rows of Pillow's eight coefficients, each of which takes four points to four others."""
    equations = np.zeros((len(sources), 4, 2, 8))
    equations[:, :, 0, 0:2] = equations[:, :, 1, 3:5] = sources
    equations[:, :, 0, 2] = equations[:, :, 1, 5] = 1
    equations[..., 6:] = -targets[..., None] * sources[:, :, None]
    return (np.linalg.pinv(equations.reshape(-1, 8, 8)) @ targets.reshape(-1, 8, 1))[..., 0]


def turning(degrees: np.ndarray) -> np.ndarray:
    """The 2 x 2 matrices that undo a clockwise turn. Right angles give exact ones."""
    cos, sin = np.cos(np.radians(degrees)).round(15), np.sin(np.radians(degrees)).round(15)
    return _squares(cos, sin, -sin, cos)


def matrices(linear: np.ndarray, centres: np.ndarray, shifts: Any = 0) -> np.ndarray:
    """Rows of six, from output to input, that undo `shifts` and then apply `linear` about `centres`."""
    offsets = centres[:, :, None] - linear @ (centres + shifts)[:, :, None]
    return np.concatenate([linear, offsets], 2).reshape(-1, 6)


def _squares(*entries: Any) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*entries), 1).reshape(-1, 2, 2)


def _centres(canvas: Canvas, center: Sequence[float] | None) -> np.ndarray:
    if center is None:
        return canvas.sizes / 2
    return np.broadcast_to(finite_numbers("center", center, 2), canvas.sizes.shape)


def _angle_range(name: str, given: Angles, largest: float = 1e6) -> tuple[float, float]:
    angles = finite_numbers(name, given, 1, 2).tolist()
    return checked_range(name, angles if len(angles) == 2 else (-angles[0], angles[0]), -largest, largest)


def _expanded(sizes: np.ndarray, warps: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """The sizes that hold whole turned images, rounded outward as Pillow does."""
    warps = warps.reshape(-1, 2, 3)
    corners = warps[:, :, :2] @ (sizes[:, :, None] * [[0, 1, 1, 0], [0, 0, 1, 1]]) + warps[:, :, 2:]
    low, high = corners.min(2), corners.max(2)
    is_right_angle = (degrees % 90 == 0)[:, None]
    return np.where(is_right_angle, np.rint(high - low), np.ceil(high) - np.floor(low)).astype(np.int64)
