"""What happened to a column, as a value that other columns can follow."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch

from tensoryard.fields import Boxes
from tensoryard.image import Geometry
from tensoryard.transforms._rows import Rows

_SLIVER = 1e-6  # In pixels: what rounding may leave of a box that ends on the edge of a crop.


@dataclass(frozen=True)
class StoredBoxes:
    rows: Rows
    format: Boxes

    def __getitem__(self, samples: slice | np.ndarray) -> StoredBoxes:
        return StoredBoxes(self.rows[samples], self.format)

    def corners(self, sizes: np.ndarray) -> np.ndarray:
        """From the stored (width, height) of each sample's image."""
        return self.format.to_corners(self.rows.values.double().numpy(), sizes[self.rows.owners])


@dataclass(frozen=True)
class BoxFilter:
    """Which boxes stay, judged where `geometry` has taken them."""

    geometry: Geometry
    active: np.ndarray  # Which images it applies to.
    windows: np.ndarray | None = None  # For each image, the corners within which a box's centre must lie.
    min_size: float = 0
    min_area: float = 0
    min_visibility: float = 0

    def __getitem__(self, images: slice | np.ndarray) -> BoxFilter:
        windows = None if self.windows is None else self.windows[images]
        return replace(self, geometry=self.geometry[images], active=self.active[images], windows=windows)

    def keeps(self, stored: np.ndarray, owners: np.ndarray) -> np.ndarray:
        corners, images = self.geometry.boxes(stored, owners).T, owners // self.geometry.tiles
        kept = _shorter_sides(corners) >= self.min_size - _SLIVER
        kept &= areas(corners) >= self.min_area - _SLIVER
        if self.min_visibility:
            whole = areas(self.geometry.boxes(stored, owners, clip=False).T)
            kept &= areas(corners) >= self.min_visibility * whole - _SLIVER
        if self.windows is not None:
            kept &= centred_within(corners, self.windows[images].T)
        return kept | ~self.active[images]


@dataclass(frozen=True)
class Track:
    """Where a column's pixels went, and the rules for the boxes that follow them."""

    geometry: Geometry
    filters: tuple[BoxFilter, ...] = ()
    box_format: Boxes | None = None  # If boxes are to come out in another than they were stored in.
    padded: tuple[int, int] | None = None  # The (width, height) to which `Pad` then filled all images.

    def at(self, values: np.ndarray, views: int) -> Track:
        """Of these values, which have `views` rows each."""
        rows = _rows_of(values, views)
        return replace(self, geometry=self.geometry[rows], filters=tuple(each[rows] for each in self.filters))

    def boxes(self, stored: StoredBoxes) -> tuple[np.ndarray, np.ndarray]:
        """The corners of all boxes, clipped, and whether each is still there."""
        corners, owners = stored.corners(self.geometry.before), stored.rows.owners
        moved = self.geometry.boxes(corners, owners)
        kept = _shorter_sides(moved.T) > _SLIVER
        for each in self.filters:
            kept &= each.keeps(corners, owners)
        return moved, kept


@dataclass(frozen=True)
class KeptRows:
    """Which of a column's boxes are left."""

    kept: Rows  # A bool for each stored box of the records that have boxes.
    has_boxes: np.ndarray  # For each record, whether its boxes are not None.
    tiles: int = 1  # How many records make one sample.

    @staticmethod
    def without_boxes(records: int, tiles: int = 1) -> KeptRows:
        nothing = Rows(torch.zeros(0, dtype=torch.bool, device="cpu"), np.zeros(0, np.int64))
        return KeptRows(nothing, np.zeros(records, np.bool_), tiles)

    def at(self, values: np.ndarray, views: int) -> KeptRows:
        """Of these values, which have `views` rows each. -1 is for a record whose boxes are None."""
        return KeptRows(self.kept[_rows_of(values[values >= 0], views)], (values >= 0).repeat(views))


Lead = Track | KeptRows  # What a column leaves for those that follow it.


def _rows_of(values: np.ndarray, views: int) -> np.ndarray:
    return (values[:, None] * views + np.arange(views)).ravel()


# These take left, top, right and bottom along the first dimension.


def areas(corners: np.ndarray) -> np.ndarray:
    return (corners[2] - corners[0]) * (corners[3] - corners[1])


def centred_within(corners: np.ndarray, windows: np.ndarray) -> np.ndarray:
    x, y = (corners[:2] + corners[2:]) / 2
    return (windows[0] < x) & (x < windows[2]) & (windows[1] < y) & (y < windows[3])


def _shorter_sides(corners: np.ndarray) -> np.ndarray:
    return np.minimum(corners[2] - corners[0], corners[3] - corners[1])
