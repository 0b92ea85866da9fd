"""Erasing rectangles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensoryard.image import Canvas
from tensoryard.transforms._arguments import (
    Size,
    checked_probability,
    checked_range,
    finite_numbers,
    width_height,
)
from tensoryard.transforms._random import Draws, anywhere, boxes_tried
from tensoryard.transforms._transform import ImageTransform

_TRIES = 10


@dataclass(frozen=True)
class Cutout(ImageTransform):
    """Set a random rectangle of `size`, wholly inside the image, to zero.

    Example:
        [T.RandomCrop(32, padding=4), T.Cutout(8)]
    """

    size: Size

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        sizes = np.minimum(width_height(self.size), canvas.sizes)
        corners = anywhere(canvas.sizes - sizes, draws.uniform(2))
        canvas.erase(np.hstack([corners, sizes]))


@dataclass(frozen=True)
class RandomErasing(ImageTransform):
    """With probability `p`, overwrite a rectangle with a share `scale` of the area, at the aspect `ratio`.

    `value` is a number or one for each channel, in the units of the image at that point of the chain. After
    Normalize it may be "random", for standard normal noise. If ten tries find no rectangle that fits, nothing
    is erased. `inplace` has no effect: the input is never changed.

    Example:
        [T.Normalize(mean, std), T.RandomErasing(0.25, value="random")]
    """

    p: float = 0.5
    scale: tuple[float, float] = (0.02, 0.33)
    ratio: tuple[float, float] = (0.3, 3.3)
    value: float | Sequence[float] | str = 0.0
    inplace: bool = False

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        whole, uniform = canvas.sizes, draws.uniform(2 * _TRIES + 4)
        scale, ratio = checked_range("scale", self.scale, 0, 1), checked_range("ratio", self.ratio, 1e-9)
        tried = boxes_tried(whole, scale, ratio, uniform[4:])[..., ::-1]  # This ratio is height over width.
        fits = (tried < whole).all(2)
        erased = fits.any(0) & (uniform[0] < checked_probability(self.p))
        sizes = tried[fits.argmax(0), np.arange(len(whole))] * erased[:, None]
        rects = np.hstack([anywhere(whole - sizes, uniform[1:3]), sizes])

        is_noise = isinstance(self.value, str) and self.value == "random"
        fill = np.resize(finite_numbers('value, unless "random",', 0 if is_noise else self.value, 1, 3), 3)
        if len(whole) and canvas.is_rgb and (is_noise or fill.min() < 0 or fill.max() > 255):
            raise ValueError(
                f"uint8 images cannot hold value={self.value!r}; put RandomErasing after Normalize"
            )
        canvas.erase(rects, fill, seeds=uniform[3] if is_noise else None)
