"""Aspect buckets: each batch has one shape, near that of its images."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from tensoryard.fields import Field, Image
from tensoryard.image import checked_size
from tensoryard.transforms._arguments import (
    Interpolations,
    checked_integer,
    drawn_interpolation,
    interpolations,
)
from tensoryard.transforms._draft import Draft
from tensoryard.transforms._random import anywhere
from tensoryard.transforms._transform import ColumnTransform, Context, Moves, Recording

_MOST_BUCKETS = 4096


class Grouping(NamedTuple):
    """What a step asks of the order: that all samples of a batch be of one group."""

    field: str
    groups_of: Callable[[np.ndarray], np.ndarray]  # From that field's rows of (height, width).


class GroupedRecording(Recording):
    """A recording that gets one batch at a time, which the order has filled from one group."""

    @abstractmethod
    def groups_of(self, sizes: np.ndarray) -> np.ndarray:
        """The group of each stored (height, width)."""

    def check(self, field: Field, earlier: Sequence[ColumnTransform]) -> None:
        if not isinstance(field, Image):
            raise ValueError(f"{self.name} groups by the sizes of a ty.Image; got {field}")


@dataclass(frozen=True)
class ResizeToBucket(GroupedRecording):
    """Resize each image to cover the bucket of the nearest aspect ratio, and crop it to that size.

    The loader then fills each batch from one bucket, so the images are stacked. The buckets are kohya's: each
    width from `min_side` to `max_side` with the tallest height that fits `area`, and their transposes.

    Args:
        area: The most pixels of a bucket.
        step: Sides are multiples of it.
        buckets: In place of `area`, the (height, width) of each bucket.
        min_side, max_side: By default half and twice the side of a square of `area`.
        random_crop: Crop anywhere, and not in the centre.
        interpolation: As in `Resize`.
        report: The name of an int64 column to add: the crop's (top, left) in the resized image.

    Example:
        ty.Loader(table, 32, "random", transforms={"image": [T.ResizeToBucket(area=1024**2, step=64)]})
    """

    area: int | None = None
    step: int = 64
    _: KW_ONLY
    buckets: Sequence[Sequence[int]] | None = None
    min_side: int | None = None
    max_side: int | None = None
    random_crop: bool = False
    interpolation: Interpolations = "bilinear"
    report: str | None = None

    def __post_init__(self) -> None:
        interpolations(self.interpolation)
        if (self.area is None) == (self.buckets is None):
            raise ValueError(
                "ResizeToBucket takes either area, like 1024**2, or buckets=[(height, width), ...]"
            )
        if self.buckets is not None and (self.min_side, self.max_side) != (None, None):
            raise ValueError("min_side and max_side go with area, not with buckets")
        if not 0 < len(self.shapes) <= _MOST_BUCKETS:
            raise ValueError(
                f"{self} has {len(self.shapes)} buckets, and needs from 1 to {_MOST_BUCKETS:,}; area is in "
                "pixels, like 1024**2"
            )

    @cached_property
    def shapes(self) -> np.ndarray:
        """The (height, width) of each bucket, from tall to wide."""
        given = self._within_area() if self.buckets is None else set(map(checked_size, self.buckets))
        # Of several with one ratio, the largest stays.
        by_ratio = {width / height: (height, width) for height, width in sorted(given)}
        if self.buckets is not None and len(by_ratio) < len(given):
            raise ValueError(
                f"buckets are chosen by aspect ratio, so no two may have the same; got {self.buckets}"
            )
        return np.array([by_ratio[ratio] for ratio in sorted(by_ratio)], np.int64).reshape(-1, 2)

    def _within_area(self) -> set[tuple[int, int]]:
        area, step = checked_integer("area", self.area, 1, 2**27), checked_integer("step", self.step, 1)
        side = math.isqrt(area)
        least = checked_integer("min_side", max(side // 2, 1) if self.min_side is None else self.min_side, 1)
        most = checked_integer("max_side", 2 * side if self.max_side is None else self.max_side, least, 2**16)
        widths = range(math.ceil(least / step) * step, most + 1, step)
        shapes = {(min(area // width, most) // step * step, width) for width in widths}
        shapes.add((min(side, most) // step * step,) * 2)
        return {each for shape in shapes if min(shape) >= least for each in (shape, shape[::-1])}

    def groups_of(self, sizes: np.ndarray) -> np.ndarray:
        ratios = self.shapes[:, 1] / self.shapes[:, 0]
        return np.searchsorted((ratios[1:] + ratios[:-1]) / 2, sizes[:, 1] / sizes[:, 0])

    def record(self, draft: Draft, context: Context) -> None:
        canvas, geometry = draft.canvas(context.ids), draft.track.geometry
        stored = geometry.before[:: geometry.tiles, ::-1]
        sizes = self.shapes[self.groups_of(stored), ::-1]
        factors = (sizes / canvas.sizes).max(1, keepdims=True)
        covering = np.maximum(np.rint(canvas.sizes * factors).astype(np.int64), sizes)
        canvas.resize(covering, drawn_interpolation(self.interpolation, context.draws))
        slack = canvas.sizes - sizes
        corners = anywhere(slack, context.draws.uniform(2)) if self.random_crop else slack // 2
        canvas.crop(corners, sizes[0].tolist() if (sizes == sizes[0]).all() else sizes)
        if self.report is not None:
            draft.added[self.report] = torch.from_numpy(corners[:, ::-1].copy())

    @property
    def moves(self) -> Moves:
        return Moves.AT_RANDOM if self.random_crop else Moves.PREDICTABLY

    @property
    def added_columns(self) -> Sequence[str]:
        return () if self.report is None else [self.report]
