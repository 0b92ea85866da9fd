"""The sizes that image processors choose, rounded as they round."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensoryard import transforms as T
from tensoryard.image import Canvas

_MOST_ASPECT = 200
_HALVINGS = 24  # Of the range of scales, until it is under 1e-5.


@dataclass(frozen=True, kw_only=True)
class _Resize(T.ImageTransform):
    interpolation: int  # Pillow's number.
    moves = T.Moves.PREDICTABLY

    def _resize(self, canvas: Canvas, sizes: np.ndarray, draws: T.Draws) -> None:
        canvas.resize(sizes.astype(np.int64), T.drawn_interpolation(self.interpolation, draws))


@dataclass(frozen=True)
class ResizeWithinEdges(_Resize):
    """DETR's: the shorter side becomes `shortest`, or less if the longer would pass `longest`."""

    shortest: int
    longest: int

    def draw(self, canvas: Canvas, draws: T.Draws) -> None:
        short, long = canvas.sizes.min(1, keepdims=True), canvas.sizes.max(1, keepdims=True)
        exact = np.where(
            long / short * self.shortest > self.longest, self.longest * short / long, self.shortest
        )
        is_short = (np.arange(2) == 0) == (canvas.sizes[:, :1] < canvas.sizes[:, 1:])
        sizes = np.where(is_short, np.rint(exact), exact * long / short).clip(1)
        self._resize(canvas, np.where(np.rint(exact) == short, canvas.sizes, sizes), draws)


@dataclass(frozen=True)
class ResizeToMultiples(_Resize):
    """Qwen2-VL's: sides become multiples of `factor`, and the area stays from `least` to `most`."""

    factor: int
    least: int
    most: int

    def draw(self, canvas: Canvas, draws: T.Draws) -> None:
        sides, factor = canvas.sizes, self.factor
        for row in np.flatnonzero(sides.max(1) / sides.min(1) > _MOST_ASPECT):
            raise ValueError(
                f"record {canvas.ids[row]} has an image of {sides[row, 0]} x {sides[row, 1]}, and the "
                f"processor takes no aspect ratio over {_MOST_ASPECT}"
            )
        area, rounded = sides.prod(1, keepdims=True), np.rint(sides / factor) * factor
        shrunk = np.floor(sides / np.sqrt(area / self.most) / factor).clip(1) * factor
        grown = np.ceil(sides * np.sqrt(self.least / area) / factor) * factor
        rounded_area = rounded.prod(1, keepdims=True)
        sizes = np.select([rounded_area > self.most, rounded_area < self.least], [shrunk, grown], rounded)
        self._resize(canvas, sizes, draws)


@dataclass(frozen=True)
class ResizeToPatches(_Resize):
    """SigLIP 2's: the largest scale, up to 100, at which `patches` of the side `patch` cover the image."""

    patch: int
    patches: int

    def draw(self, canvas: Canvas, draws: T.Draws) -> None:
        def grid(scales: np.ndarray) -> np.ndarray:
            return np.ceil(canvas.sizes * scales[:, None] / self.patch).clip(1)

        low, high = np.full(len(canvas.sizes), 1e-6), np.full(len(canvas.sizes), 100.0)
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            fits = grid(middle).prod(1) <= self.patches
            low, high = np.where(fits, middle, low), np.where(fits, high, middle)
        self._resize(canvas, grid(low) * self.patch, draws)


class CenterCropRoundedDown(T.CenterCrop):
    """An odd margin is rounded down, where torchvision rounds it to even."""

    def draw(self, canvas: Canvas, draws: T.Draws) -> None:
        size = np.flip(self.size).tolist()
        canvas.crop((canvas.sizes - size) // 2, size)
