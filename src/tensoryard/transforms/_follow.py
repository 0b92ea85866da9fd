"""Pixels that follow the geometry of another column: masks, depth maps and second images."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tensoryard.fields import Field, Rendered
from tensoryard.image import Canvas, Geometry, Interpolation
from tensoryard.transforms._arguments import Interpolations, finite_numbers, one_interpolation
from tensoryard.transforms._draft import Draft
from tensoryard.transforms._fields import integer_dtype, is_mask, is_rgb, refuse_channels_last
from tensoryard.transforms._track import Track
from tensoryard.transforms._transform import ColumnTransform, Context, Follower, Moves


class GeometryFollower(Follower):
    """Moves as `column` was moved."""

    moves = Moves.PREDICTABLY

    @abstractmethod
    def follow(self, draft: Draft, track: Track, context: Context) -> None: ...

    def apply(self, draft: Draft, context: Context) -> None:
        track = draft.leaders[self.column]
        assert isinstance(track, Track)
        self.follow(draft, track, context)

    def check(self, field: Field, earlier: Sequence[ColumnTransform]) -> None:
        for step in earlier:
            if step.moves in (Moves.PREDICTABLY, Moves.AT_RANDOM):
                raise ValueError(
                    f"{self} needs its column as it was stored, so it cannot come after {step.name}"
                )


@dataclass(frozen=True)
class GeometryOf(GeometryFollower):
    """Give this column the crops, resizes, flips and warps that `column` got, sample by sample.

    Masks, boxes and keypoints follow their image without it. It is for an `Array`, for a second image, for
    choosing among views, and for another `fill`, which is the value that padding gets.

    Each value must have the size of that column's upright image, or a whole multiple or fraction of it, and
    keeps that proportion. Masks and integer `Array`s are sampled by nearest neighbour, and all else as the
    image is, unless `interpolation` is given: sparse depth needs "nearest".

    Example:
        transforms={"image": [T.RandomResizedCrop(320)], "mask": [T.GeometryOf("image", fill=255)]}
    """

    fill: float | Sequence[float] = 0
    interpolation: Interpolations | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not np.isnan(np.asarray(self.fill, np.float64)).all():  # NaN is the usual mark for unknown depth.
            finite_numbers("fill", self.fill, 1, 3)
        if self.interpolation is not None:
            one_interpolation(self.interpolation)

    def check(self, field: Field, earlier: Sequence[ColumnTransform]) -> None:
        super().check(field, earlier)
        if any(step.runs_python or step.makes_floats for step in earlier):
            return
        if (dtype := torch.uint8 if is_rgb(field) else integer_dtype(field)) is not None:
            fill = np.asarray(self.fill, np.float64)
            low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
            if not ((low <= fill) & (fill <= high) & (fill == np.rint(fill))).all():
                raise ValueError(
                    f"{field} cannot hold fill={self.fill!r}; use an integer from {low} to {high}"
                )
        refuse_channels_last(field.decoded_shape or (), self.name)
        if is_mask(field) and self._filter(field) != Interpolation.NEAREST:
            raise ValueError(f"{self} would blend the numbers of {field}; leave interpolation out")

    def is_native(self, field: Field, earlier: Sequence[ColumnTransform]) -> bool:
        return isinstance(field, Rendered) and not any(step.makes_floats for step in earlier)

    def _filter(self, field: Field | None) -> Interpolation | None:
        if self.interpolation is not None:
            return one_interpolation(self.interpolation)
        return None if integer_dtype(field) is None else Interpolation.NEAREST

    def follow(self, draft: Draft, track: Track, context: Context) -> None:
        assert draft.field is not None
        canvas = draft.canvas(context.ids)
        self._check_sizes(canvas, track.geometry, draft.name)
        if is_stack_of_objects(draft.field):
            canvas.ragged = True
        canvas.follow(track.geometry, self.fill, self._filter(draft.field))
        draft.stacked = False

    def _check_sizes(self, canvas: Canvas, geometry: Geometry, name: str) -> None:
        for row in np.flatnonzero(~geometry.fits(canvas.sizes)):
            advice = "store them at one size or at whole multiples, or say that it stays with the entry []"
            raise ValueError(
                f"record {canvas.ids[row]}: {name!r} is {_pixels(canvas.sizes[row])} pixels, but "
                f"{self.column!r} is {_pixels(geometry.before[row])} when upright; "
                f"{'for boxes, use BoxesOf' if canvas.sizes[row, 0] == 4 else advice}"
            )
        factors, after = grid_of(geometry.before, canvas.sizes), geometry.after.repeat(geometry.tiles, 0)
        for row in np.flatnonzero((after % factors[:, None]).any(1)):
            raise ValueError(
                f"record {canvas.ids[row]}: {self.column!r} is {factors[row]} times as large as {name!r}, "
                f"and becomes {_pixels(after[row])} pixels; give its steps sizes that {factors[row]} divides"
            )


class GeometryAndPaddingOf(GeometryOf):
    """For a follower with no `Pad` of its own, which is padded with its image."""

    name = "GeometryOf"

    def follow(self, draft: Draft, track: Track, context: Context) -> None:
        super().follow(draft, track, context)
        if track.padded is not None:
            canvas = draft.canvas(context.ids)
            size = np.maximum(track.padded * canvas.sizes[0] // track.geometry.after[0], canvas.sizes.max(0))
            canvas.crop(np.zeros(2, np.int64), size.tolist(), fill=self.fill)


def grid_of(leader_sizes: np.ndarray, follower_sizes: np.ndarray) -> np.ndarray:
    """How many of the leader's pixels lie along one of the follower's, and at least 1."""
    return (leader_sizes[:, 0] // follower_sizes[:, 0].clip(1)).clip(1)


def is_stack_of_objects(field: Field) -> bool:
    """Whether the values are (objects, H, W) masks, of which each record has its own number."""
    shape = field.decoded_shape or ()
    return len(shape) == 3 and shape[0] is None and integer_dtype(field) is not None


def _pixels(size: np.ndarray) -> str:
    return " x ".join(map(str, size))
