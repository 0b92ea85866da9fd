"""Crops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tensoryard.fields import Field
from tensoryard.image import Canvas, Column
from tensoryard.transforms._affine import RandomHorizontalFlip
from tensoryard.transforms._arguments import Size, checked_range, width_height
from tensoryard.transforms._colour import ColorJitter
from tensoryard.transforms._erase import Cutout
from tensoryard.transforms._random import Draws, anywhere, between
from tensoryard.transforms._transform import ImageTransform, Transform


@dataclass(frozen=True)
class RandomResizedCrop(ImageTransform):
    """Crop a random share of the area at a random aspect ratio, and resize that to `size`.

    `report` names an int64 column to add, of (left, top, width, height) in the upright image.
    """

    size: Size
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    report: str | None = None

    def draw(self, canvas: Canvas, draws: Draws) -> dict[str, Column] | None:
        tries, whole = 10, canvas.sizes
        narrowest, widest = checked_range("ratio", self.ratio, 1e-9)
        uniform = draws.uniform(2 * tries + 2)
        area = whole.prod(1) * between(*checked_range("scale", self.scale, 0), uniform[:tries])
        aspect = np.exp(between(math.log(narrowest), math.log(widest), uniform[tries:-2]))
        tried = np.rint(np.sqrt(np.stack([area * aspect, area / aspect], 2))).astype(np.int64)
        fits = ((tried > 0) & (tried <= whole)).all(2)
        # Where no try fits, take the largest centred box of an allowed ratio.
        largest = (
            np.rint(np.minimum(whole, whole[:, ::-1] * [widest, 1 / narrowest])).clip(1).astype(np.int64)
        )
        found = fits.any(0)[:, None]
        sizes = np.where(found, tried[fits.argmax(0), np.arange(len(whole))], largest)
        corners = np.where(found, anywhere(whole - sizes, uniform[-2:]), (whole - sizes) // 2)
        canvas.crop(corners, sizes)
        canvas.resize(width_height(self.size))
        if self.report is None:
            return None
        corners[canvas.mirrored, 0] = (whole - corners - sizes)[canvas.mirrored, 0]
        return {self.report: torch.from_numpy(np.hstack([corners, sizes]))}

    def check(self, field: Field, earlier: Sequence[Transform]) -> None:
        if self.report and not all(
            isinstance(s, RandomHorizontalFlip | ColorJitter | Cutout) for s in earlier
        ):
            raise ValueError(
                "a reported box lies in the upright image, so only flips, ColorJitter and Cutout may "
                "come before that crop"
            )

    @property
    def added_columns(self) -> Sequence[str]:
        return () if self.report is None else [self.report]


@dataclass(frozen=True)
class CenterCrop(ImageTransform):
    """Crop the centre. A smaller image is padded with black."""

    size: Size

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        size = width_height(self.size)
        slack = canvas.sizes - size
        corners = np.where(slack < 0, -(-slack // 2), np.rint(slack / 2).astype(np.int64))
        canvas.crop(corners, size, fill=0)


@dataclass(frozen=True)
class RandomCrop(ImageTransform):
    """Crop anywhere, after padding with black: all sides, (across, down), or (left, top, right, bottom)."""

    size: Size
    padding: int | Sequence[int] = 0

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        size, padding = width_height(self.size), np.atleast_1d(self.padding)
        if padding.shape not in ((1,), (2,), (4,)) or padding.dtype.kind not in "iu" or padding.min() < 0:
            raise ValueError(f"padding must be 1, 2 or 4 integers, none negative; got {self.padding!r}")
        before, after = np.resize(padding.astype(np.int64), (2, 2))
        slack = canvas.sizes + before + after - size
        for row in np.flatnonzero(slack.min(1) < 0):
            width, height = canvas.sizes[row]
            raise ValueError(
                f"record {canvas.ids[row]} is {width} wide and {height} high, too small for {self}; "
                "put Resize first, or pad more"
            )
        canvas.crop(anywhere(slack, draws.uniform(2)) - before, size, fill=0 if padding.any() else None)
