"""What happened to a column, as a value that other columns can follow."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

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
class Sieve:
    """Which boxes stay, judged where `geometry` has taken them."""

    geometry: Geometry
    active: np.ndarray  # Which images it applies to.
    windows: np.ndarray | None = None  # For each image, the corners within which a box's centre must lie.
    min_size: float = 0
    min_area: float = 0
    min_visibility: float = 0

    def __getitem__(self, images: slice | np.ndarray) -> Sieve:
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
    """Where a column's pixels went, and which of its objects are left."""

    geometry: Geometry | None = None
    sieves: tuple[Sieve, ...] = ()
    box_format: Boxes | None = None  # If boxes are to come out in another than they were stored in.
    kept: Rows | None = None  # Of a column of boxes: a bool for each stored box.
    has_boxes: np.ndarray | None = None  # Which rows `kept` is of, if not of all.
    tiles: int = 1  # How many stored records make one sample.

    def __getitem__(self, rows: slice | np.ndarray) -> Track:
        return replace(
            self,
            geometry=None if self.geometry is None else self.geometry[rows],
            sieves=tuple(sieve[rows] for sieve in self.sieves),
            kept=None if self.kept is None else self.kept[rows],
        )

    def at(self, values: np.ndarray, views: int) -> Track:
        """Of these values, with `views` rows each. -1 is for a record whose boxes are None."""
        rows = (values[values >= 0, None] * views + np.arange(views)).ravel()
        return replace(self[rows], has_boxes=(values >= 0).repeat(views))

    def boxes(self, stored: StoredBoxes) -> tuple[np.ndarray, np.ndarray]:
        """The corners of all boxes, clipped, and whether each is still there."""
        assert self.geometry is not None
        corners, owners = stored.corners(self.geometry.before), stored.rows.owners
        moved = self.geometry.boxes(corners, owners)
        kept = _shorter_sides(moved.T) > _SLIVER
        for sieve in self.sieves:
            kept &= sieve.keeps(corners, owners)
        return moved, kept


# These take left, top, right and bottom along the first dimension.


def areas(corners: np.ndarray) -> np.ndarray:
    return (corners[2] - corners[0]) * (corners[3] - corners[1])


def centred_within(corners: np.ndarray, windows: np.ndarray) -> np.ndarray:
    x, y = (corners[:2] + corners[2:]) / 2
    return (windows[0] < x) & (x < windows[2]) & (windows[1] < y) & (y < windows[3])


def _shorter_sides(corners: np.ndarray) -> np.ndarray:
    return np.minimum(corners[2] - corners[0], corners[3] - corners[1])
