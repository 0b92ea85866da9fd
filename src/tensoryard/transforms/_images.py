"""The image transforms. Each only draws its parameters and tells the canvas; no pixel is touched here."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from tensoryard.fields import checked_size
from tensoryard.format import Output, bytes_of, dtype_of, host_array
from tensoryard.image import Canvas, Column, EditKind
from tensoryard.transforms._random import Draws

Size = int | Sequence[int]
Jitter = float | tuple[float, float]


class ImageTransform(ABC):
    @abstractmethod
    def _apply(self, canvas: Canvas, draws: Draws) -> dict[str, Column] | None:
        """Change the canvas, and return any columns to report."""

    def __post_init__(self) -> None:
        """Check the arguments on an empty batch, so that a mistake raises where it was made."""
        nobody = np.zeros(0, np.int64)
        self._apply(Canvas([], None, nobody), Draws((), nobody))


def _width_height(size: Size) -> tuple[int, int]:
    return checked_size(size)[::-1]


def _checked_range(name: str, pair: Any, low: float, high: float = math.inf) -> tuple[float, float]:
    if np.shape(pair) != (2,) or not low <= pair[0] <= pair[1] <= high or not math.isfinite(pair[1]):
        raise ValueError(f"{name} must be a range (min, max) within [{low:g}, {high:g}]; got {pair!r}")
    return pair[0], pair[1]


def _between(low: float, high: float, uniform: np.ndarray) -> np.ndarray:
    return low + (high - low) * uniform


def _anywhere(slack: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """Corners from (0, 0) to `slack`, both ends included, from two rows of uniform numbers."""
    return (uniform.T * (slack + 1)).astype(np.int64)


@dataclass(frozen=True)
class RandomResizedCrop(ImageTransform):
    """Crop a random share of the area at a random aspect ratio, and resize that to `size`.

    `report` names an int64 column to add, of (left, top, width, height) in the upright image.
    """

    size: Size
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    report: str | None = None

    def _apply(self, canvas: Canvas, draws: Draws) -> dict[str, Column] | None:
        tries, whole = 10, canvas.sizes
        narrowest, widest = _checked_range("ratio", self.ratio, 1e-9)
        uniform = draws.uniform(2 * tries + 2)
        area = whole.prod(1) * _between(*_checked_range("scale", self.scale, 0), uniform[:tries])
        aspect = np.exp(_between(math.log(narrowest), math.log(widest), uniform[tries:-2]))
        tried = np.rint(np.sqrt(np.stack([area * aspect, area / aspect], 2))).astype(np.int64)
        fits = ((tried > 0) & (tried <= whole)).all(2)
        # Where no try fits, take the largest centred box of an allowed ratio.
        largest = (
            np.rint(np.minimum(whole, whole[:, ::-1] * [widest, 1 / narrowest])).clip(1).astype(np.int64)
        )
        found = fits.any(0)[:, None]
        sizes = np.where(found, tried[fits.argmax(0), np.arange(len(whole))], largest)
        corners = np.where(found, _anywhere(whole - sizes, uniform[-2:]), (whole - sizes) // 2)
        canvas.crop(corners, sizes, may_pad=False)
        canvas.resize(_width_height(self.size))
        if self.report is None:
            return None
        corners[canvas.mirrored, 0] = (whole - corners - sizes)[canvas.mirrored, 0]
        return {self.report: torch.from_numpy(np.hstack([corners, sizes]))}


@dataclass(frozen=True)
class Resize(ImageTransform):
    """Resize to (height, width), or the shorter side to one number, keeping the aspect ratio."""

    size: Size

    def _apply(self, canvas: Canvas, draws: Draws) -> None:
        width, height = _width_height(self.size)
        if np.size(self.size) == 2:
            canvas.resize((width, height))
        elif canvas.size is not None:
            canvas.resize([width * side // min(canvas.size) for side in canvas.size[::-1]])
        else:
            canvas.resize(width * canvas.sizes // canvas.sizes.min(1, keepdims=True))


@dataclass(frozen=True)
class CenterCrop(ImageTransform):
    """Crop the centre. A smaller image is padded with black."""

    size: Size

    def _apply(self, canvas: Canvas, draws: Draws) -> None:
        size = _width_height(self.size)
        slack = canvas.sizes - size
        corners = np.where(slack < 0, -(-slack // 2), np.rint(slack / 2).astype(np.int64))
        canvas.crop(corners, size, may_pad=True)


@dataclass(frozen=True)
class RandomCrop(ImageTransform):
    """Crop anywhere, after padding with black: all sides, (across, down), or (left, top, right, bottom)."""

    size: Size
    padding: int | Sequence[int] = 0

    def _apply(self, canvas: Canvas, draws: Draws) -> None:
        size, padding = _width_height(self.size), np.atleast_1d(self.padding)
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
        canvas.crop(_anywhere(slack, draws.uniform(2)) - before, size, may_pad=bool(padding.any()))


@dataclass(frozen=True)
class RandomHorizontalFlip(ImageTransform):
    """Mirror left and right with probability `p`."""

    p: float = 0.5

    def _apply(self, canvas: Canvas, draws: Draws) -> None:
        if not 0 <= self.p <= 1:
            raise ValueError(f"p must be from 0 to 1; got {self.p!r}")
        canvas.flip(draws.uniform(1)[0] < self.p)


@dataclass(frozen=True)
class Cutout(ImageTransform):
    """Set a random rectangle of `size`, wholly inside the image, to zero."""

    size: Size

    def _apply(self, canvas: Canvas, draws: Draws) -> None:
        sizes = np.minimum(_width_height(self.size), canvas.sizes)
        corners = _anywhere(canvas.sizes - sizes, draws.uniform(2))
        canvas.edit(EditKind.ERASE, rect=np.hstack([corners, sizes]), colour=self._colour())

    def _colour(self) -> int:
        return 0


@dataclass(frozen=True)
class ColorJitter(ImageTransform):
    """Change brightness, contrast, saturation and hue by random amounts, in random order.

    Each argument is a range (min, max), or the largest distance from "unchanged".
    """

    brightness: Jitter = 0
    contrast: Jitter = 0
    saturation: Jitter = 0
    hue: Jitter = 0

    def _apply(self, canvas: Canvas, draws: Draws) -> None:
        uniform, kinds, amounts = draws.uniform(8), [], []
        for number, name in enumerate(("brightness", "contrast", "saturation", "hue")):
            unchanged, low, high = (0, -0.5, 0.5) if name == "hue" else (1, 0, math.inf)
            limits = getattr(self, name)
            if np.ndim(limits) == 0:
                limits = (max(unchanged - limits, low), unchanged + limits)
            if (limits := _checked_range(name, limits, low, high)) != (unchanged, unchanged):
                kinds.append(EditKind[name.upper()])
                amounts.append(_between(*limits, uniform[number]))
        for turn in uniform[4 : 4 + len(kinds)].argsort(0):
            canvas.edit(np.take(kinds, turn), np.choose(turn, amounts))


@dataclass(frozen=True)
class Normalize:
    """(pixel / 255 - mean) / std for each channel, as `dtype`. Floating-point input is not divided by 255."""

    mean: float | Sequence[float]
    std: float | Sequence[float]
    dtype: Any = torch.float32

    def __post_init__(self) -> None:
        if not dtype_of(self.dtype).in_torch.is_floating_point:
            raise ValueError(f"Normalize needs a floating-point dtype; got {self.dtype}")
        mean, std = self._statistics
        if not (mean.isfinite().all() and std.isfinite().all() and std.all()):
            raise ValueError(f"mean and std must be finite, and std not zero; got {self.mean} and {self.std}")

    @cached_property
    def _statistics(self) -> list[torch.Tensor]:
        exact = torch.float64 if dtype_of(self.dtype).itemsize == 8 else torch.float32
        return [
            torch.as_tensor(value, dtype=exact, device="cpu").reshape(-1, 1, 1)
            for value in (self.mean, self.std)
        ]

    @cached_property
    def _lookup(self) -> np.ndarray:
        results = self._normalized(torch.arange(256, dtype=torch.uint8, device="cpu").expand(3, 1, 256), 3)
        return np.frombuffer(bytes_of(host_array(results)), np.uint8).reshape(3, 256, -1)

    def _normalized(self, values: torch.Tensor, sample_dimensions: int) -> torch.Tensor:
        mean, std = self._statistics
        channels = values.shape[-3] if sample_dimensions >= 3 else 1
        if not {len(mean), len(std)} <= {1, channels}:
            raise ValueError(f"{self} does not fit an image of {channels} channels")
        if sample_dimensions < 3:
            mean, std = mean.squeeze(), std.squeeze()
        scaled = values.to(mean.dtype) / 255 if values.dtype == torch.uint8 else values.to(mean.dtype)
        return ((scaled - mean) / std).to(dtype_of(self.dtype).in_torch)

    def _finish(self, images: Canvas | Column, output: Output) -> Column:
        if isinstance(images, Canvas) and images.is_rgb:
            return images.finish(output, self._lookup, dtype_of(self.dtype))
        column = images.finish(output) if isinstance(images, Canvas) else images
        if isinstance(column, torch.Tensor):
            return self._normalized(column, column.ndim - 1)
        return [self._normalized(image, image.ndim) for image in column]
