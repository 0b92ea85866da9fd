"""Erasing rectangles."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensoryard.image import Canvas
from tensoryard.transforms._arguments import Size, width_height
from tensoryard.transforms._random import Draws, anywhere
from tensoryard.transforms._transform import ImageTransform


@dataclass(frozen=True)
class Cutout(ImageTransform):
    """Set a random rectangle of `size`, wholly inside the image, to zero."""

    size: Size

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        sizes = np.minimum(width_height(self.size), canvas.sizes)
        corners = anywhere(canvas.sizes - sizes, draws.uniform(2))
        canvas.erase(np.hstack([corners, sizes]))
