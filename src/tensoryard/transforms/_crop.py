"""Crops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch

from tensoryard.fields import Field
from tensoryard.image import Canvas, Column, Padding
from tensoryard.transforms._affine import RandomHorizontalFlip
from tensoryard.transforms._arguments import (
    Fill,
    Interpolations,
    Size,
    check_antialias,
    checked_fill,
    checked_integer,
    checked_probability,
    checked_range,
    drawn_interpolation,
    width_height,
)
from tensoryard.transforms._random import Draws, anywhere, between, boxes_tried
from tensoryard.transforms._transform import ColumnTransform, ImageTransform, Moves

_TRIES = 10
_PADDINGS = {padding.name.lower(): padding for padding in Padding}


@dataclass(frozen=True)
class RandomResizedCrop(ImageTransform):
    """Crop a random share of the area at a random aspect ratio, and resize that to `size`.

    `scale` is the range of the share, and `ratio` that of width over height. If ten tries find no box that
    fits, the centre is taken. `interpolation` is "nearest", "bilinear", "bicubic" or "lanczos", or several to
    choose from at random. `report` names an int64 column to add, of (left, top, width, height) in the
    upright image. `antialias` must be True.

    Example:
        T.RandomResizedCrop(224, scale=(0.2, 1), interpolation="bicubic")
    """

    size: Size
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    interpolation: Interpolations = "bilinear"
    antialias: bool = True
    _: KW_ONLY
    report: str | None = None
    moves = Moves.AT_RANDOM

    def draw(self, canvas: Canvas, draws: Draws) -> dict[str, Column] | None:
        check_antialias(self.antialias)
        whole, uniform = canvas.sizes, draws.uniform(2 * _TRIES + 2)
        narrowest, widest = ratio = checked_range("ratio", self.ratio, 1e-9)
        tried = boxes_tried(whole, checked_range("scale", self.scale, 0), ratio, uniform[:-2])
        fits = ((tried > 0) & (tried <= whole)).all(2)
        # Where no try fits, take the largest centred box of an allowed ratio.
        largest = np.minimum(whole, whole[:, ::-1] * [widest, 1 / narrowest])
        largest = np.rint(largest).clip(1).astype(np.int64)
        found = fits.any(0, keepdims=True).T
        sizes = np.where(found, tried[fits.argmax(0), np.arange(len(whole))], largest)
        corners = np.where(found, anywhere(whole - sizes, uniform[-2:]), (whole - sizes) // 2)
        canvas.crop(corners, sizes)
        canvas.resize(width_height(self.size), drawn_interpolation(self.interpolation, draws))
        if self.report is None:
            return None
        boxes, mirrored = np.hstack([corners, sizes]), canvas.mirrored
        boxes[mirrored, 0] = (whole - corners - sizes)[mirrored, 0]
        return {self.report: torch.from_numpy(boxes)}

    def check(self, field: Field, earlier: Sequence[ColumnTransform]) -> None:
        super().check(field, earlier)
        for step in earlier if self.report else ():
            if not isinstance(step, RandomHorizontalFlip) and step.moves:
                raise ValueError(
                    "a reported box lies in the upright image, so only horizontal flips and changes of "
                    f"colour may come before that crop, not {step.name}"
                )

    @property
    def added_columns(self) -> Sequence[str]:
        return () if self.report is None else [self.report]


@dataclass(frozen=True)
class CenterCrop(ImageTransform):
    """Crop the centre to `size`: (height, width), or one number. A smaller image is padded with black.

    Example:
        [T.Resize(256), T.CenterCrop(224)]
    """

    size: Size
    moves = Moves.PREDICTABLY

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        size = width_height(self.size)
        canvas.crop(centred(canvas.sizes - size), size, fill=0)


def centred(slack: np.ndarray) -> np.ndarray:
    """The corners of crops that are `slack` smaller than their images, rounded as torchvision does."""
    return np.where(slack < 0, -(-slack // 2), np.rint(slack / 2).astype(np.int64))


@dataclass(frozen=True)
class RandomCrop(ImageTransform):
    """Crop to `size` anywhere, after adding `padding`: pixels on all sides, (across, down), or four sides.

    Four numbers are (left, top, right, bottom). An image that is still too small is an error, unless
    `pad_if_needed`. `padding_mode` is "constant" (with the colour `fill`), "edge", "reflect" or "symmetric".

    Example:
        T.RandomCrop(32, padding=4, padding_mode="reflect")
    """

    size: Size
    padding: int | Sequence[int] | None = 0
    pad_if_needed: bool = False
    fill: Fill = 0
    padding_mode: str = "constant"
    moves = Moves.AT_RANDOM

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        size, fill, mode = width_height(self.size), checked_fill(self.fill), checked_mode(self.padding_mode)
        before, after = checked_padding(self.padding)
        slack = canvas.sizes + before + after - size
        if not self.pad_if_needed:
            for row in np.flatnonzero((slack.min(1) < 0) & canvas.active):
                width, height = canvas.sizes[row]
                raise ValueError(
                    f"record {canvas.ids[row]} is {width} wide and {height} high, too small for {self}; "
                    "put Resize first, pad more, or pass pad_if_needed=True"
                )
        # What is missing is added on both sides, so that the image may lie anywhere in the crop.
        corners = anywhere(abs(slack), draws.uniform(2)) - before + np.minimum(slack, 0)
        if self.pad_if_needed or before.any() or after.any():
            canvas.crop(corners, size, fill=fill, padding=mode)
        else:
            canvas.crop(corners, size)


@dataclass(frozen=True)
class RandomSizeCrop(ImageTransform):
    """Crop anywhere, to a width and a height that are each from `min_size` to `max_size`, as DETR does.

    Neither is more than the image's.

    Example:
        [T.RandomShortestSize([400, 500, 600]), T.RandomSizeCrop(384, 600)]
    """

    min_size: int
    max_size: int
    moves = Moves.AT_RANDOM

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        least = checked_integer("min_size", self.min_size, 1, 2**24)
        most = checked_integer("max_size", self.max_size, least, 2**24)
        whole, uniform = canvas.sizes, draws.uniform(4)
        low, high = np.minimum(whole, least), np.minimum(whole, most)
        sizes = low + anywhere(high - low, uniform[:2])
        canvas.crop(anywhere(whole - sizes, uniform[2:]), sizes)


@dataclass(frozen=True)
class RandomZoomOut(ImageTransform):
    """With probability `p`, put the image anywhere on a canvas of the colour `fill`, as SSD does.

    The canvas's sides are the image's, times a factor from `side_range`.

    Example:
        [T.RandomZoomOut(fill=(123, 117, 104)), T.RandomIoUCrop(), T.Resize((300, 300))]
    """

    fill: Fill = 0
    side_range: Sequence[float] = (1.0, 4.0)
    p: float = 0.5
    moves = Moves.AT_RANDOM

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        whole, uniform = canvas.sizes, draws.uniform(4)
        factors = between(*checked_range("side_range", self.side_range, 1, 1e3), uniform[1])
        sizes = (whole * factors[:, None]).astype(np.int64)
        corners = ((sizes - whole) * uniform[2:].T).astype(np.int64)
        with canvas.only(uniform[0] < checked_probability(self.p)):
            canvas.crop(-corners, sizes, fill=checked_fill(self.fill))


def checked_padding(given: int | Sequence[int] | None) -> np.ndarray:
    """The rows (left, top) and (right, bottom)."""
    padding = np.atleast_1d(0 if given is None else given)
    is_sound = padding.shape in ((1,), (2,), (4,)) and padding.dtype.kind in "iu"
    if not is_sound or padding.min() < 0 or padding.max() >= 2**24:
        raise ValueError(f"padding must be 1, 2 or 4 integers from 0 to 2**24 - 1; got {given!r}")
    return np.resize(padding.astype(np.int64), (2, 2))


def checked_mode(padding_mode: str) -> Padding:
    if padding_mode not in _PADDINGS:
        raise ValueError(f"padding_mode must be one of {list(_PADDINGS)}; got {padding_mode!r}")
    return _PADDINGS[padding_mode]
