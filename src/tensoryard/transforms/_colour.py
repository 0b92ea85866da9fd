"""Changes of colour and sharpness. They need uint8 RGB, and so come before Normalize."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensoryard.image import Canvas, Edit
from tensoryard.transforms._arguments import (
    checked_integer,
    checked_probability,
    checked_range,
    finite_numbers,
)
from tensoryard.transforms._random import Draws, between, integers
from tensoryard.transforms._transform import ImageTransform

Jitter = float | tuple[float, float] | None
_LARGEST_FACTOR = 1e6
_MOST_TAPS = 255


@dataclass(frozen=True)
class ColorJitter(ImageTransform):
    """Change brightness, contrast, saturation and hue by random amounts, in random order.

    Each argument is a range (min, max), or the largest distance from "unchanged". `brightness`, `contrast`
    and `saturation` are factors, and `hue` is in turns of the colour wheel, up to 0.5.

    Example:
        T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8)
    """

    brightness: Jitter = 0
    contrast: Jitter = 0
    saturation: Jitter = 0
    hue: Jitter = 0

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        uniform, kinds, amounts = draws.uniform(8), [], []
        for number, name in enumerate(("brightness", "contrast", "saturation", "hue")):
            unchanged, low, high = (0, -0.5, 0.5) if name == "hue" else (1, 0, _LARGEST_FACTOR)
            limits: Any = getattr(self, name)
            if np.ndim(limits) == 0:
                (reach,) = finite_numbers(name, limits or 0, 1).tolist()
                if not 0 <= reach <= high - unchanged:
                    raise ValueError(
                        f"{name} must be from 0 to {high - unchanged:g}, or a range; got {limits!r}"
                    )
                limits = (max(unchanged - reach, low), unchanged + reach)
            if (limits := checked_range(name, limits, low, high)) != (unchanged, unchanged):
                kinds.append(Edit[name.upper()])
                amounts.append(between(limits[0], limits[1], uniform[number]))
        for turn in uniform[4 : 4 + len(kinds)].argsort(0):
            canvas.edit(np.take(kinds, turn), np.choose(turn, amounts))


@dataclass(frozen=True)
class RandomPhotometricDistort(ImageTransform):
    """SSD's changes of colour, each with probability `p`: the four of `ColorJitter`, and the channels' order.

    `brightness`, `contrast` and `saturation` are ranges of factors, and `hue` a range of turns. Brightness
    comes first, and contrast either second or after hue.

    Example:
        [T.RandomPhotometricDistort(), T.RandomZoomOut(), T.RandomIoUCrop()]
    """

    brightness: tuple[float, float] = (0.875, 1.125)
    contrast: tuple[float, float] = (0.5, 1.5)
    saturation: tuple[float, float] = (0.5, 1.5)
    hue: tuple[float, float] = (-0.05, 0.05)
    p: float = 0.5

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        def sometimes(name: str, allowed: Any = True) -> None:
            for_choice, for_amount = draws.of(name).uniform(2)
            limits = (-0.5, 0.5) if name == "hue" else (0, _LARGEST_FACTOR)
            amounts = between(*checked_range(name, getattr(self, name), *limits), for_amount)
            canvas.edit(np.where((for_choice < self.p) & allowed, Edit[name.upper()], Edit.NONE), amounts)

        for_contrast, for_choice, for_order = draws.uniform(3)
        is_permuted = for_choice < checked_probability(self.p)
        sometimes("brightness")
        sometimes("contrast", for_contrast < 0.5)
        sometimes("saturation")
        sometimes("hue")
        sometimes("contrast", for_contrast >= 0.5)
        canvas.edit(np.where(is_permuted, Edit.PERMUTE, Edit.NONE), integers(6, for_order))


@dataclass(frozen=True)
class RandomHSV(ImageTransform):
    """YOLO's gains: shift the hue by up to `hue` turns, and scale saturation and value by 1 ± up to theirs.

    Example:
        T.RandomHSV(hue=0.015, saturation=0.7, value=0.4)
    """

    hue: float = 0.015
    saturation: float = 0.7
    value: float = 0.4

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        reach = finite_numbers("hue, saturation and value", (self.hue, self.saturation, self.value), 3)
        if reach.min() < 0 or (reach > (0.5, 1, 1)).any():
            raise ValueError(f"hue must be from 0 to 0.5, and saturation and value from 0 to 1; got {self}")
        canvas.edit(Edit.HSV, between(-1, 1, draws.uniform(3).T) * reach + (0, 1, 1))


@dataclass(frozen=True)
class RandomGrayscale(ImageTransform):
    """Make the three channels equal, with probability `p`.

    Example:
        T.RandomGrayscale(0.2)
    """

    p: float = 0.1

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        edit_sometimes(canvas, draws, self.p, Edit.GREY)


@dataclass(frozen=True)
class RandomSolarize(ImageTransform):
    """Invert the levels from `threshold` up, with probability `p`. Levels go from 0 to 255.

    Example:
        T.RandomSolarize(128, p=0.2)
    """

    threshold: float
    p: float = 0.5

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        (threshold,) = finite_numbers("threshold", self.threshold, 1)
        if not 0 <= threshold <= 256 or 0 < threshold < 1:
            raise ValueError(f"threshold must be a level from 0 to 256, such as 128; got {self.threshold!r}")
        edit_sometimes(canvas, draws, self.p, Edit.SOLARIZE, math.ceil(threshold))


@dataclass(frozen=True)
class GaussianBlur(ImageTransform):
    """Blur with a random `sigma` from a range, or with a fixed one. The edges are reflected.

    `kernel_size` is an odd number of pixels up to 255, or two: (across, down).

    Example:
        T.RandomApply([T.GaussianBlur(23, sigma=(0.1, 2))], p=0.5)
    """

    kernel_size: int | Sequence[int]
    sigma: float | Sequence[float] = (0.1, 2.0)

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        taps = [checked_integer("kernel_size", side, 1, _MOST_TAPS) for side in np.ravel(self.kernel_size)]
        if len(taps) not in (1, 2) or not all(side % 2 for side in taps):
            raise ValueError(f"kernel_size must be one or two odd numbers; got {self.kernel_size!r}")
        sigma = np.resize(finite_numbers("sigma", self.sigma, 1, 2), 2).tolist()
        sigmas = between(*checked_range("sigma", sigma, 1e-9, _LARGEST_FACTOR), draws.uniform(1)[0])
        canvas.blur(sigmas, (taps[0], taps[-1]))


def edit_sometimes(canvas: Canvas, draws: Draws, p: float, edit: Edit, amount: float = 0) -> None:
    canvas.edit(np.where(draws.uniform(1)[0] < checked_probability(p), edit, Edit.NONE), amount)
