"""Boxes that follow the geometry of an image, and the steps that say which stay and in what form."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from enum import Enum
from typing import Any

import numpy as np
import torch

from tensoryard.errors import SchemaError
from tensoryard.fields import Boxes, Field, as_numpy
from tensoryard.transforms._arguments import finite_numbers
from tensoryard.transforms._draft import Draft
from tensoryard.transforms._follow import GeometryFollower
from tensoryard.transforms._rows import Rows, has_rows
from tensoryard.transforms._track import BoxFilter, KeptRows, StoredBoxes, Track
from tensoryard.transforms._transform import ColumnTransform, Context, Recording


class BoxRule(Recording):
    """Changes no pixel, only the boxes that follow. It may stand in the image's chain or in the boxes'."""

    @abstractmethod
    def added_to(self, track: Track, active: np.ndarray) -> Track:
        """The track with this rule for the `active` images."""

    def record(self, draft: Draft, context: Context) -> None:
        active = draft.canvas(context.ids).active
        track = self.added_to(draft.track, active)
        draft.filters, draft.box_format = track.filters, track.box_format


@dataclass(frozen=True)
class SanitizeBoundingBoxes(BoxRule):
    """Drop the boxes that are too small at this point of the chain, with their labels, keypoints and masks.

    A box stays if both sides are at least `min_size` pixels, its area is at least `min_area`, and at least
    the share `min_visibility` of it is still in the image. A box with no area is dropped without this step.

    Example:
        [T.RandomIoUCrop(), T.Resize((640, 640)), T.SanitizeBoundingBoxes(min_size=2)]
    """

    min_size: float = 1.0
    min_area: float = 1.0
    _: KW_ONLY
    min_visibility: float = 0.0

    def __post_init__(self) -> None:
        for name, most in (("min_size", np.inf), ("min_area", np.inf), ("min_visibility", 1)):
            if not 0 <= finite_numbers(name, getattr(self, name), 1)[0] <= most:
                raise ValueError(f"{name} must be from 0 to {most}; got {getattr(self, name)!r}")

    def added_to(self, track: Track, active: np.ndarray) -> Track:
        added = BoxFilter(track.geometry, active, None, self.min_size, self.min_area, self.min_visibility)
        return replace(track, filters=(*track.filters, added))


@dataclass(frozen=True)
class ConvertBoundingBoxFormat(BoxRule):
    """Have boxes come out in the `format` "xyxy", "xywh" or "cxcywh", however they were stored.

    They are in pixels or, if `normalized`, in shares of the finished image's width and height, before `Pad`.

    Example:
        [T.Resize((640, 640)), T.ConvertBoundingBoxFormat("cxcywh", normalized=True)]
    """

    format: str | Enum
    _: KW_ONLY
    normalized: bool = False

    def __post_init__(self) -> None:
        try:
            self.field  # noqa: B018
        except SchemaError as error:
            raise ValueError(str(error)) from None

    @property
    def field(self) -> Boxes:
        name: Any = str(self.format.value if isinstance(self.format, Enum) else self.format).lower()
        return Boxes(name, self.normalized)

    def added_to(self, track: Track, active: np.ndarray) -> Track:
        return replace(track, box_format=self.field)


@dataclass(frozen=True)
class BoxesOf(GeometryFollower):
    """Move an `Array` of (left, top, right, bottom), in pixels of the upright image, as `column` was moved.

    A `ty.Boxes` field needs this only to choose among views. Boxes are clipped to the image, and a turned box
    becomes the upright one around it. One with no area left is dropped, together with its row in each column
    of `labels`. The result is a list of (boxes, 4) tensors, as float32 unless they were stored in another
    floating-point dtype.

    Example:
        transforms={"image": [T.RandomResizedCrop(640)], "boxes": [T.BoxesOf("image", labels=["classes"])]}
    """

    labels: Sequence[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        labels = [self.labels] if isinstance(self.labels, str) else self.labels
        object.__setattr__(self, "labels", tuple(dict.fromkeys(labels)))

    @property
    def rules(self) -> tuple[BoxRule, ...]:
        return ()

    def then(self, rule: BoxRule) -> BoxesOf:
        """As one step with a rule that comes after it, since labels must see what that drops."""
        return _BoxesWithRules(self.column, self.labels, (*self.rules, rule))

    def is_native(self, field: Field, earlier: Sequence[ColumnTransform]) -> bool:
        return has_rows(field) and not earlier

    def follow(self, draft: Draft, track: Track, context: Context) -> None:
        stored, sizes = stored_boxes(draft, context), track.geometry.after
        for rule in self.rules:
            track = rule.added_to(track, np.ones(len(sizes), np.bool_))
        corners, kept = track.boxes(stored)
        rows = stored.rows
        boxes = (track.box_format or stored.format).from_corners(
            corners, sizes[rows.owners // track.geometry.tiles]
        )
        dtype = rows.values.dtype if rows.values.is_floating_point() else torch.float32
        # A narrow dtype may round a small box's area away.
        rounded = torch.from_numpy(corners).to(dtype)
        kept &= (rounded[:, 2:] > rounded[:, :2]).all(1).numpy()
        draft.values = (
            Rows(torch.from_numpy(boxes).to(dtype), rows.counts).where(kept).merged(track.geometry.tiles)
        )
        draft.stacked = False
        has_boxes = np.ones(len(rows.counts), np.bool_)
        draft.kept = KeptRows(Rows(torch.from_numpy(kept), rows.counts), has_boxes, track.geometry.tiles)


@dataclass(frozen=True)
class _BoxesWithRules(BoxesOf):
    rules: tuple[BoxRule, ...] = ()
    name = "BoxesOf"


def stored_boxes(draft: Draft, context: Context) -> StoredBoxes:
    """The draft's values as boxes. Those of a `ty.Boxes` were checked when they were packed."""
    rows = _four_wide(draft, context)
    if isinstance(draft.field, Boxes):
        return StoredBoxes(rows, draft.field)
    boxes, owners = rows.values.double().numpy(), rows.owners

    def refuse(samples: np.ndarray, cause: str) -> None:
        for row in samples:
            got = f"{boxes[owners == row].tolist()!r:.200}"
            raise ValueError(f"record {context.ids[row]}, column {draft.name!r}: {cause}; got {got}")

    refuse(
        owners[~(np.isfinite(boxes).all(1) & (boxes[:, 2:] >= boxes[:, :2]).all(1))],
        "a box must be (left, top, right, bottom), not (left, top, width, height)",
    )
    refuse(
        np.setdiff1d(owners[(boxes % 1).any(1)], owners[(boxes > 1).any(1)]),
        "all boxes lie within the first pixel; store fractions as ty.Boxes(normalized=True)",
    )
    return StoredBoxes(rows, Boxes())


def _four_wide(draft: Draft, context: Context) -> Rows:
    rows = draft.rows(context.output)
    if rows is not None and rows.values.shape[1:] == (4,):
        return rows
    if rows is not None and rows.values.ndim == 1 and np.isin(rows.counts, (0, 4)).all():  # One bare box.
        return Rows(rows.values.reshape(-1, 4), rows.counts // 4)
    samples = zip(draft.decoded(context.output), context.ids)
    return Rows.joined([_boxes_of_one(sample, record, draft.name) for sample, record in samples])


def _boxes_of_one(sample: Any, record: int, name: str) -> torch.Tensor:
    if not isinstance(sample, torch.Tensor):
        sample = torch.tensor(as_numpy([] if sample is None else sample), dtype=torch.float32)
    if sample.numel() and (sample.ndim not in (1, 2) or sample.shape[-1] != 4):
        raise ValueError(
            f"record {record}, column {name!r}: boxes must be rows of four numbers; got the shape "
            f"{tuple(sample.shape)}"
        )
    return sample.reshape(-1, 4)
