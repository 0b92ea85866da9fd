"""Columns that follow the geometry of another: masks, depth maps, boxes and the boxes' labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import torch

from tensoryard.fields import Field, as_numpy
from tensoryard.image import Canvas, Column
from tensoryard.transforms._arguments import finite_numbers
from tensoryard.transforms._transform import Context, Transform, Value, as_canvas, decoded


@dataclass(frozen=True)
class _Follower(Transform):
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
class GeometryOf(_Follower):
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

    def can_plan(self, canvas: Canvas, context: Context) -> bool:
        return self.column in context.geometries

    def apply(self, value: Value, context: Context) -> Canvas:
        canvas, geometry = as_canvas(value, context), context.geometries[self.column]
        for row in np.flatnonzero((canvas.sizes != geometry.before).any(1)):
            ours, theirs = (" x ".join(map(str, sizes[row])) for sizes in (canvas.sizes, geometry.before))
            raise ValueError(
                f"record {context.ids[row]}: {context.column!r} is {ours} pixels, but {self.column!r} is "
                f"{theirs} when upright; store them at one size, without max_side"
            )
        assert context.field is not None
        holds_classes = not context.field.is_picture and _integer_dtype(context.field) is not None
        canvas.follow(geometry, self.fill, nearest=holds_classes or None)
        context.stacked = canvas.size is not None
        return canvas


def _integer_dtype(field: Field) -> torch.dtype | None:
    dtype = torch.uint8 if field.is_picture else getattr(field, "dtype", None)
    return None if dtype is None or dtype.is_floating_point or dtype.is_complex else dtype


@dataclass(frozen=True)
class BoxesOf(_Follower):
    """Move boxes of (left, top, right, bottom), in pixels of the upright image, as `column` was moved.

    Boxes are clipped to the image, and a turned box becomes the upright one around it. One with no area
    left is dropped, together with its row in each column of `labels`. The result is a list of (boxes, 4)
    tensors, as float32 unless they were stored in another floating-point dtype.

    Example:
        transforms={"image": [T.RandomResizedCrop(640)], "boxes": [T.BoxesOf("image", labels=["classes"])]}
    """

    labels: Sequence[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        labels = [self.labels] if isinstance(self.labels, str) else self.labels
        object.__setattr__(self, "labels", tuple(dict.fromkeys(labels)))

    def check_leader(self, field: Field, steps: Sequence[Transform]) -> None:
        super().check_leader(field, steps)
        if getattr(field, "max_side", None) is not None:
            raise ValueError(
                f"{self.column!r} is {field}, so its images may have shrunk while the boxes did not; pack "
                "them without max_side"
            )

    def companions(self, column: str) -> Mapping[str, Transform]:
        return {label: _KeptRows(column) for label in self.labels}

    def apply(self, value: Value, context: Context) -> Column:
        samples = decoded(value, context.output)
        stored = [self._rows(sample, record, context) for sample, record in zip(samples, context.ids)]
        counts = [len(boxes) for boxes in stored]
        owners = np.repeat(np.arange(len(stored)), counts)
        boxes = context.geometries[self.column].boxes(np.concatenate(stored), owners)
        is_float = isinstance(samples[0], torch.Tensor) and samples[0].is_floating_point()
        moved = torch.from_numpy(boxes).to(samples[0].dtype if is_float else torch.float32)
        kept = (moved[:, 2:] > moved[:, :2]).all(1)
        context.kept_rows[context.column] = np.split(kept.numpy(), np.cumsum(counts)[:-1])
        context.stacked = False
        return list(moved[kept].split(np.bincount(owners[kept.numpy()], minlength=len(stored)).tolist()))

    @staticmethod
    def _rows(sample: Any, record: int, context: Context) -> np.ndarray:
        boxes = as_numpy(sample).astype(np.float64)
        place = f"record {record}, column {context.column!r}"
        if boxes.size and (boxes.ndim not in (1, 2) or boxes.shape[-1] != 4):
            raise ValueError(f"{place}: boxes must be rows of four numbers; got the shape {boxes.shape}")
        boxes = boxes.reshape(-1, 4)
        if not (np.isfinite(boxes).all() and (boxes[:, 2:] >= boxes[:, :2]).all()):
            raise ValueError(
                f"{place}: a box must be (left, top, right, bottom), not (left, top, width, height); "
                f"got {boxes.tolist()!r:.200}"
            )
        return boxes


@dataclass(frozen=True)
class _KeptRows(Transform):
    """Drops the rows of a label whose boxes were dropped."""

    boxes: str
    batchwise = False
    name = "BoxesOf"

    @property
    def leader(self) -> str:
        return self.boxes

    def apply(self, value: Value, context: Context) -> Column:
        results = []
        for record, rows, kept in zip(
            context.ids, decoded(value, context.output), context.kept_rows[self.boxes]
        ):
            rows = torch.atleast_1d(rows) if isinstance(rows, torch.Tensor) else rows
            if not isinstance(rows, torch.Tensor | list) or len(rows) != len(kept):
                raise ValueError(
                    f"record {record} has {len(kept)} rows in {self.boxes!r}, so {context.column!r} "
                    f"must be an array or a list of as many; got {rows!r:.200}"
                )
            results.append(
                list(compress(rows, kept)) if isinstance(rows, list) else rows[torch.from_numpy(kept)]
            )
        context.stacked = False
        return results
