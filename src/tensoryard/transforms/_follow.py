"""Columns that follow the geometry of another: masks, depth maps and second images."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tensoryard.fields import Field
from tensoryard.image import Canvas
from tensoryard.transforms._arguments import finite_numbers
from tensoryard.transforms._transform import Context, Transform, Value, as_canvas


@dataclass(frozen=True)
class Follower(Transform):
    column: str
    for_batches = False
    batchwise = False

    def __post_init__(self) -> None:
        if not isinstance(self.column, str):
            raise ValueError(f"{self.name} takes the name of the column to follow; got {self.column!r}")

    @property
    def leader(self) -> str:
        return self.column

    def check(self, field: Field, earlier: Sequence[Transform]) -> None:
        for step in earlier:
            if step.moves:
                raise ValueError(
                    f"{self} needs its column as it was stored, so it cannot come after {step.name}"
                )

    def check_leader(self, field: Field, steps: Sequence[Transform]) -> None:
        if not field.takes_files and not any(step.moves or step.leader for step in steps):
            raise ValueError(
                f"{self} has nothing to follow: {self.column!r} is {field}, and no step moves it"
            )


@dataclass(frozen=True)
class GeometryOf(Follower):
    """Give this column the crops, resizes, flips and warps that `column` got, sample by sample.

    Each value must have the size of that column's upright image. A `ty.Mask` or an integer `Array` is
    sampled by nearest neighbour; a second image or a floating-point `Array` is interpolated. Padding gets the
    value `fill`. What a Python step does to `column` is not seen, and one that changes its size is an error.

    Example:
        transforms={"image": [T.RandomResizedCrop(320)], "mask": [T.GeometryOf("image", fill=255)]}
    """

    fill: float | Sequence[float] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not np.isnan(np.asarray(self.fill, np.float64)).all():  # NaN is the usual mark for unknown depth.
            finite_numbers("fill", self.fill, 1, 3)

    def check(self, field: Field, earlier: Sequence[Transform]) -> None:
        super().check(field, earlier)
        dtype = _integer_dtype(field)
        if dtype is not None and all(step.native for step in earlier):
            fill = np.asarray(self.fill, np.float64)
            low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
            if not ((low <= fill) & (fill <= high) & (fill == np.rint(fill))).all():
                raise ValueError(
                    f"{field} cannot hold fill={self.fill!r}; use an integer from {low} to {high}"
                )

    def is_native_after(self, field: Field, earlier: Sequence[Transform]) -> bool:
        return field.takes_files and not any(step.makes_floats for step in earlier)

    def can_plan(self, canvas: Canvas, context: Context) -> bool:
        return self.column in context.geometries

    def apply(self, value: Value, context: Context) -> Canvas:
        canvas, geometry = as_canvas(value, context), context.geometries[self.column]
        for row in np.flatnonzero((canvas.sizes != geometry.before).any(1)):
            ours, theirs = (" x ".join(map(str, sizes[row])) for sizes in (canvas.sizes, geometry.before))
            advice = (
                "for boxes, use BoxesOf"
                if canvas.sizes[row, 0] == 4
                else "store them at one size, without max_side"
            )
            raise ValueError(
                f"record {context.ids[row]}: {context.column!r} is {ours} pixels, but {self.column!r} is "
                f"{theirs} when upright; {advice}"
            )
        assert context.field is not None
        holds_classes = not context.field.is_picture and _integer_dtype(context.field) is not None
        canvas.follow(geometry, self.fill, nearest=holds_classes or None)
        context.stacked = canvas.size is not None
        return canvas


def _integer_dtype(field: Field) -> torch.dtype | None:
    dtype = torch.uint8 if field.is_picture else getattr(field, "dtype", None)
    return None if dtype is None or dtype.is_floating_point or dtype.is_complex else dtype
