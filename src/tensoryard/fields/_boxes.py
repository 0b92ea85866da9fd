"""The field types for coordinates on an image: boxes and keypoints."""

from __future__ import annotations

import struct
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import numpy as np
import torch

from tensoryard.errors import SchemaError
from tensoryard.fields._annotation import ObjectAnnotation, Size, checked_name
from tensoryard.fields._array import Array
from tensoryard.fields._field import Cells, Field
from tensoryard.fields._numbers import as_numpy
from tensoryard.storage import Buffer

_SLACK = 1.01  # Pixels. Annotation tools round, and some count from 1.
_NORMALIZED_SLACK = 0.01


class _Coordinates(Array, ObjectAnnotation):
    """Stored as a float32 array, with a row for each object."""

    def __repr__(self) -> str:
        defaults = type(self)().options()  # type: ignore[call-arg]
        given = [f"{name}={value!r}" for name, value in self.options().items() if value != defaults[name]]
        return f"{type(self).__name__}({', '.join(given)})"

    def options(self) -> dict[str, Any]:
        return {option.name: getattr(self, option.name) for option in fields(self) if option.init}

    @abstractmethod
    def _checked(self, value: Any) -> np.ndarray:
        """The value as float64 of the field's shape, after the checks that need no image."""

    def to_cells(self, value: Any) -> Sequence[Buffer]:
        return self._cells(self._checked(value))

    def _cells(self, numbers: np.ndarray) -> Sequence[Buffer]:
        return Array.to_cells(self, numbers)

    def encoder(self) -> Callable[[Any], Sequence[Buffer]]:
        return self.to_cells

    def encode_column(self, values: Any) -> list[Cells]:
        return Field.encode_column(self, values)

    def count(self, cells: Sequence[Buffer]) -> int:
        return struct.unpack_from("<q", cells[1])[0]


def _are_fractions(numbers: np.ndarray) -> bool:
    return bool(numbers.size and numbers.max() <= 1 + _NORMALIZED_SLACK and (numbers % 1).any())


@dataclass(frozen=True, repr=False)
class Boxes(_Coordinates):
    """Bounding boxes, float32 (objects, 4), which follow their image and come out as they went in.

    A box that lies outside its image, or is in another format or unit, is refused when it is put.

    Args:
        format: "xyxy" is (left, top, right, bottom), "xywh" (left, top, width, height), and "cxcywh"
            (centre x, centre y, width, height), all in the upright image.
        normalized: The numbers are fractions of the image's width and height, not pixels.
        labels: The name, or the names, of the fields that have a row for each box. A box that a step drops
            takes those rows along, and its keypoints and instance mask.
        image: The image field that they belong to, if the table has several.

    Example:
        schema = {"image": ty.Image(), "boxes": ty.Boxes(labels="names"), "names": ty.ListOf(ty.Text())}
    """

    dtype: torch.dtype = field(default=torch.float32, init=False)
    shape: tuple[int | None, ...] = field(default=(None, 4), init=False)
    format: Literal["xyxy", "xywh", "cxcywh"] = "xyxy"
    normalized: bool = False
    labels: Any = None  # Kept as a tuple of names.
    image: str | None = None

    def __post_init__(self) -> None:
        if self.format not in ("xyxy", "xywh", "cxcywh"):
            raise SchemaError(f"format must be 'xyxy', 'xywh' or 'cxcywh'; got {self.format!r}")
        if not isinstance(self.normalized, bool):
            raise SchemaError(f"normalized must be True or False; got {self.normalized!r:.60}")
        labels = () if self.labels is None else [self.labels] if isinstance(self.labels, str) else self.labels
        if not isinstance(labels, list | tuple) or not all(isinstance(name, str) for name in labels):
            raise SchemaError(f"labels is the name of a field, or a list of names; got {self.labels!r:.60}")
        object.__setattr__(self, "labels", tuple(dict.fromkeys(labels)))
        checked_name(self.image)

    def renamed(self, names: Mapping[str, str]) -> Field:
        labels = [names[name] for name in self.labels if name in names]
        return replace(self, labels=labels, image=self.image and names.get(self.image, self.image))

    def to_corners(self, boxes: np.ndarray, sizes: Any) -> np.ndarray:
        """Rows as (left, top, right, bottom) in pixels. `sizes` is a (width, height) for all, or for each."""
        first, second = boxes[:, :2], boxes[:, 2:]
        if self.format == "xywh":
            second = first + second
        elif self.format == "cxcywh":
            first, second = first - second / 2, first + second / 2
        corners = np.concatenate([first, second], 1)
        return corners * np.tile(sizes, 2) if self.normalized else corners

    def from_corners(self, corners: np.ndarray, sizes: Any) -> np.ndarray:
        """The way back from `to_corners`."""
        corners = corners / np.tile(sizes, 2) if self.normalized else corners
        first, second = corners[:, :2], corners[:, 2:]
        if self.format == "xywh":
            second = second - first
        elif self.format == "cxcywh":
            first, second = (first + second) / 2, second - first
        return np.concatenate([first, second], 1)

    def _checked(self, value: Any) -> np.ndarray:
        self._check_declared_format(value)
        boxes = as_numpy(value)
        if boxes.shape in ((0,), (4,)):
            boxes = boxes.reshape(-1, 4)
        if boxes.ndim != 2 or boxes.shape[1] != 4 or boxes.dtype.kind not in "iuf":
            raise SchemaError(f"boxes are rows of four numbers; got {boxes.dtype} {boxes.shape}")
        boxes = boxes.astype(np.float64)
        self._refuse(boxes, ~np.isfinite(boxes).all(1), "is not finite")
        corners = self.to_corners(boxes, (1, 1))
        self._refuse(
            boxes,
            (corners[:, 2:] < corners[:, :2]).any(1),
            f"has a negative width or height as {self.format!r}; give Boxes the format= that it is in",
        )
        if self.normalized:
            self._refuse(
                boxes,
                (corners > 2).any(1),
                "is not in fractions of the image; for pixels, leave normalized=True out",
            )
        elif _are_fractions(boxes):
            raise SchemaError(
                f"the boxes seem to be fractions of the image, like {boxes[0].round(4).tolist()}, and the "
                "schema says pixels; use ty.Boxes(normalized=True)"
            )
        return boxes

    def _check_declared_format(self, value: Any) -> None:
        """torchvision's BoundingBoxes know their own format."""
        declared = getattr(getattr(value, "format", None), "name", self.format).lower()
        if declared != self.format:
            raise SchemaError(
                f"the boxes say that they are {declared!r}, and the schema says {self.format!r}"
            )

    def _refuse(self, boxes: np.ndarray, wrong: Any, why: str) -> None:
        if wrong.any():
            row = int(wrong.argmax())
            raise SchemaError(f"box {row}, {boxes[row].round(4).tolist()}, {why}")

    def cells_on(self, value: Any, given: Size, stored: Size) -> Sequence[Buffer]:
        boxes, (height, width) = self._checked(value), given
        corners, limits = self.to_corners(boxes, (width, height)), np.array([width, height] * 2)
        slack = np.maximum(_SLACK, _NORMALIZED_SLACK * limits if self.normalized else 0)
        self._refuse(
            boxes,
            ((corners < -slack) | (corners > limits + slack)).any(1),
            f"as {self.format!r} reaches outside its image, which is {width} wide and {height} high; check "
            "the format= of Boxes and the exif= of Image, or clip the box",
        )
        return self._cells(boxes if self.normalized else boxes * np.tile(np.divide(stored, given)[::-1], 2))


@dataclass(frozen=True, repr=False)
class Keypoints(_Coordinates):
    """Float32 (objects, points, 3): x and y in pixels, and a visibility that is 0 for a point with no place.

    They follow their image.

    Args:
        flip_pairs: The numbers of the points that change places in a mirror, such as [(1, 2), (3, 4)] for
            the eyes and the ears.
        image: The image field that they belong to, if the table has several.

    Example:
        schema = {"image": ty.Image(), "keypoints": ty.Keypoints(flip_pairs=[(1, 2), (3, 4)])}
    """

    dtype: torch.dtype = field(default=torch.float32, init=False)
    shape: tuple[int | None, ...] = field(default=(None, None, 3), init=False)
    flip_pairs: Any = None  # Kept as None, or as a tuple of pairs.
    image: str | None = None

    def __post_init__(self) -> None:
        checked_name(self.image)
        if self.flip_pairs is None:
            return
        pairs = as_numpy(self.flip_pairs)
        is_pairs = pairs.ndim == 2 and pairs.shape[1] == 2 and pairs.dtype.kind in "iu"
        if pairs.size and not (is_pairs and pairs.min() >= 0 and len(np.unique(pairs)) == pairs.size):
            raise SchemaError(
                "flip_pairs are pairs of the points' numbers, each at most once, like [(1, 2), (3, 4)]; "
                f"got {self.flip_pairs!r:.80}"
            )
        object.__setattr__(self, "flip_pairs", tuple(map(tuple, pairs.tolist())))

    def _checked(self, value: Any) -> np.ndarray:
        points = as_numpy(value)
        if points.shape == (0,):
            points = points.reshape(0, 0, 3)
        if points.ndim != 3 or points.shape[2] != 3 or points.dtype.kind not in "iuf":
            raise SchemaError(
                "keypoints are (objects, points, 3), with x, y and a visibility for each point; got "
                f"{points.dtype} {points.shape}"
            )
        highest = max(map(max, self.flip_pairs or ()), default=-1)
        if len(points) and highest >= points.shape[1]:
            raise SchemaError(f"flip_pairs names point {highest}, and an object has {points.shape[1]} points")
        points = points.astype(np.float64)
        if not (points[..., 2] >= 0).all():
            raise SchemaError("a visibility is 0 for a point with no place, and above 0 for the others")
        placed = points[points[..., 2] > 0]
        if not np.isfinite(placed).all():
            raise SchemaError("a keypoint is not finite; give a point with no place the visibility 0")
        if _are_fractions(placed[:, :2]):
            raise SchemaError(
                f"the keypoints seem to be fractions of the image, like {placed[0, :2].round(4).tolist()}; "
                "multiply them by its width and height"
            )
        return points

    def points_each(self, cells: Sequence[Buffer]) -> int:
        """How many points an object has in these cells; 0 if there is no object."""
        objects, points, _ = struct.unpack("<3q", cells[1])
        return points if objects else 0

    def cells_on(self, value: Any, given: Size, stored: Size) -> Sequence[Buffer]:
        points, (height, width) = self._checked(value), given
        places, placed = points[..., :2], points[..., 2] > 0
        # Single points may lie outside: some datasets place a foot beyond the picture's edge.
        inside = ((places >= -_SLACK) & (places <= np.array([width, height]) + _SLACK)).all(2)
        if (astray := placed.any(1) & ~(placed & inside).any(1)).any():
            raise SchemaError(
                f"all keypoints of object {astray.argmax()} lie outside its image, which is {width} wide and "
                f"{height} high; check their unit, and the exif= of Image"
            )
        return self._cells(points * [stored[1] / width, stored[0] / height, 1])
