"""Flips, turns and shears."""

from __future__ import annotations

from dataclasses import dataclass

from tensoryard.image import Canvas
from tensoryard.transforms._arguments import checked_probability
from tensoryard.transforms._random import Draws
from tensoryard.transforms._transform import ImageTransform


@dataclass(frozen=True)
class RandomHorizontalFlip(ImageTransform):
    """Mirror left and right with probability `p`."""

    p: float = 0.5

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        canvas.flip(draws.uniform(1)[0] < checked_probability(self.p))
