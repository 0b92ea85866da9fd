"""Boxes that follow the geometry of an image, and the labels that go with them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch

from tensoryard.fields import Array, Field, VaryingColumn, as_numpy
from tensoryard.image import Column
from tensoryard.transforms._follow import Follower
from tensoryard.transforms._transform import Context, KeptRows, Transform, Value, decoded


class _Rows(NamedTuple):
    """The arrays of all samples, joined along their first dimension."""

    values: torch.Tensor
    counts: np.ndarray  # How many rows each sample has.


def _joined(column: Value) -> _Rows | None:
    """None if the samples have to be looked at one by one."""
    if isinstance(column, torch.Tensor):
        rows = column if column.ndim > 1 else column[:, None]
        return _Rows(rows.flatten(0, 1), np.full(len(rows), rows.shape[1]))
    if not isinstance(column, VaryingColumn) or None in column.field.shape[1:]:
        return None
    counts = column.shapes()[:, 0]
    numbers = np.frombuffer(bytearray().join(column.spans[0].views()), column.dtype.carrier)
    return _Rows(column.dtype.tensor(numbers.reshape(counts.sum(), *column.field.shape[1:])), counts)


def _joins(field: Field, earlier: Sequence[Transform]) -> bool:
    """Whether `_joined` will take the column."""
    return isinstance(field, Array) and None not in field.shape[1:] and not earlier


def _opened(value: Value, context: Context) -> Value:
    return value if isinstance(value, VaryingColumn) else decoded(value, context.output)


def _split(values: torch.Tensor, rows: KeptRows) -> list[torch.Tensor]:
    """The kept rows of each sample."""
    owners = np.repeat(np.arange(len(rows.counts)), rows.counts)
    kept_counts = np.bincount(owners[rows.kept], minlength=len(rows.counts))
    return list(values[torch.from_numpy(rows.kept)].split(kept_counts.tolist()))


@dataclass(frozen=True)
class BoxesOf(Follower):
    """Move boxes of (left, top, right, bottom), in pixels of the upright image, as `column` was moved.

    Boxes are clipped to the image, and a turned box becomes the upright one around it. One with no area
    left is dropped, together with its row in each column of `labels`: name there every column that has a
    row for each box, or it will no longer line up. The result is a list of (boxes, 4) tensors, as float32
    unless they were stored in another floating-point dtype.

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
        return {label: _LabelsOf(column) for label in self.labels}

    def is_native_after(self, field: Field, earlier: Sequence[Transform]) -> bool:
        return _joins(field, earlier)

    def apply(self, value: Value, context: Context) -> Column:
        stored, counts = _boxes(_opened(value, context), context)
        owners, boxes = np.repeat(np.arange(len(counts)), counts), stored.double().numpy()
        for row in owners[~(np.isfinite(boxes).all(1) & (boxes[:, 2:] >= boxes[:, :2]).all(1))]:
            raise ValueError(
                f"record {context.ids[row]}, column {context.column!r}: a box must be (left, top, right, "
                f"bottom), not (left, top, width, height); got {boxes[owners == row].tolist()!r:.200}"
            )
        moved = torch.from_numpy(context.geometries[self.column].boxes(boxes, owners))
        moved = moved.to(stored.dtype if stored.is_floating_point() else torch.float32)
        rows = KeptRows((moved[:, 2:] > moved[:, :2]).all(1).numpy(), counts)
        context.kept_rows[context.column], context.stacked = rows, False
        return _split(moved, rows)


def _boxes(column: Value, context: Context) -> _Rows:
    rows = _joined(column)
    if rows is not None and rows.values.shape[1:] == (4,):
        return rows
    if rows is not None and rows.values.ndim == 1 and np.isin(rows.counts, (0, 4)).all():  # One bare box.
        return _Rows(rows.values.reshape(-1, 4), rows.counts // 4)
    samples = [
        _boxes_of_one(sample, record, context)
        for record, sample in zip(context.ids, decoded(column, context.output))
    ]
    return _Rows(torch.cat(samples), np.array([len(boxes) for boxes in samples]))


def _boxes_of_one(sample: Any, record: int, context: Context) -> torch.Tensor:
    boxes = (
        sample if isinstance(sample, torch.Tensor) else torch.tensor(as_numpy(sample), dtype=torch.float32)
    )
    if boxes.numel() and (boxes.ndim not in (1, 2) or boxes.shape[-1] != 4):
        raise ValueError(
            f"record {record}, column {context.column!r}: boxes must be rows of four numbers; got the shape "
            f"{tuple(boxes.shape)}"
        )
    return boxes.reshape(-1, 4)


@dataclass(frozen=True)
class _LabelsOf(Transform):
    """Drops the rows of a label whose boxes were dropped."""

    boxes: str
    batchwise = False
    name = "BoxesOf"

    @property
    def leader(self) -> str:
        return self.boxes

    def is_native_after(self, field: Field, earlier: Sequence[Transform]) -> bool:
        return _joins(field, earlier)

    def apply(self, value: Value, context: Context) -> Column:
        column, rows = _opened(value, context), context.kept_rows[self.boxes]
        context.stacked = False
        if (labels := _joined(column)) is not None and np.array_equal(labels.counts, rows.counts):
            return _split(labels.values, rows)
        samples, kept = decoded(column, context.output), np.split(rows.kept, rows.counts.cumsum()[:-1])
        return [self._of_one(*each, context) for each in zip(samples, kept, context.ids)]

    def _of_one(self, labels: Any, kept: np.ndarray, record: int, context: Context) -> Any:
        labels = torch.atleast_1d(labels) if isinstance(labels, torch.Tensor) else labels
        if not isinstance(labels, torch.Tensor | list) or len(labels) != len(kept):
            raise ValueError(
                f"record {record} has {len(kept)} rows in {self.boxes!r}, so {context.column!r} "
                f"must be an array or a list of as many; got {labels!r:.200}"
            )
        return list(compress(labels, kept)) if isinstance(labels, list) else labels[torch.from_numpy(kept)]
