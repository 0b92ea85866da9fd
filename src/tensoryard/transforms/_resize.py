"""Resizes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensoryard.image import Canvas
from tensoryard.transforms._arguments import Size, width_height
from tensoryard.transforms._random import Draws
from tensoryard.transforms._transform import ImageTransform


@dataclass(frozen=True)
class Resize(ImageTransform):
    """Resize to (height, width), or the shorter side to one number, keeping the aspect ratio."""

    size: Size

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        width, height = width_height(self.size)
        if np.size(self.size) == 2:
            canvas.resize((width, height))
        elif canvas.size is not None:
            canvas.resize([width * side // min(canvas.size) for side in canvas.size[::-1]])
        else:
            canvas.resize(width * canvas.sizes // canvas.sizes.min(1, keepdims=True))
