"""Changes of colour."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tensoryard.image import Canvas, Edit
from tensoryard.transforms._arguments import checked_range
from tensoryard.transforms._random import Draws, between
from tensoryard.transforms._transform import ImageTransform

Jitter = float | tuple[float, float]


@dataclass(frozen=True)
class ColorJitter(ImageTransform):
    """Change brightness, contrast, saturation and hue by random amounts, in random order.

    Each argument is a range (min, max), or the largest distance from "unchanged".
    """

    brightness: Jitter = 0
    contrast: Jitter = 0
    saturation: Jitter = 0
    hue: Jitter = 0

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        uniform, kinds, amounts = draws.uniform(8), [], []
        for number, name in enumerate(("brightness", "contrast", "saturation", "hue")):
            unchanged, low, high = (0, -0.5, 0.5) if name == "hue" else (1, 0, math.inf)
            limits = getattr(self, name)
            if np.ndim(limits) == 0:
                limits = (max(unchanged - limits, low), unchanged + limits)
            if (limits := checked_range(name, limits, low, high)) != (unchanged, unchanged):
                kinds.append(Edit[name.upper()])
                amounts.append(between(*limits, uniform[number]))
        for turn in uniform[4 : 4 + len(kinds)].argsort(0):
            canvas.edit(np.take(kinds, turn), np.choose(turn, amounts))
