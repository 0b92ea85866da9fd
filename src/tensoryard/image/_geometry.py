"""Where a batch's pixels were moved, as a value that masks, boxes and keypoints can follow."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensoryard.image._scaling import factors_between, scaled_steps
from tensoryard.image._steps import Interpolation, Step, StepKind

_FLIPS = {StepKind.MIRROR: 0, StepKind.UPSIDE_DOWN: 1}  # The axis that each turns over.


@dataclass(frozen=True)
class Geometry:
    """All the crops, resizes, flips and warps of a canvas.

    `rows` count stored images. In a mosaic, row r ends up in the result r // tiles.
    """

    before: np.ndarray  # Each stored image's (width, height).
    after: np.ndarray  # Each result's.
    size: tuple[int, int] | None  # (height, width) of the results, if that is the same whatever the batch.
    steps: tuple[Step, ...]  # With a row for each result.
    tile_steps: tuple[Step, ...] = ()  # Before those, a row for each tile. The last pads it to its mosaic.

    @property
    def tiles(self) -> int:
        return len(self.before) // len(self.after) if self.tile_steps and len(self.after) else 1

    def then(self, later: Geometry) -> Geometry:
        if later.tile_steps:
            return replace(later, before=self.before, tile_steps=self.steps + later.tile_steps)
        return replace(self, after=later.after, size=later.size, steps=self.steps + later.steps)

    def __getitem__(self, rows: slice | np.ndarray) -> Geometry:
        if self.tile_steps:
            raise ValueError("the geometry of mosaics cannot be cut")
        steps = tuple(Step(kind, its_rows[rows]) for kind, its_rows in self.steps)
        return Geometry(self.before[rows], self.after[rows], self.size, steps)

    def fits(self, sizes: np.ndarray) -> np.ndarray:
        """Which of these images can follow: their size is `before`, or a whole multiple or fraction of it."""
        up, down = factors_between(self.before, sizes)
        fitting: np.ndarray = (self.before * up == sizes * down).all(1)
        return fitting

    def scaled_to(self, sizes: np.ndarray) -> Geometry:
        """The same moves, for images of other `sizes` that fit."""
        if np.array_equal(sizes, self.before):
            return self
        up, down = factors_between(self.before, sizes)
        firsts = slice(None, None, self.tiles)
        if not self.fits(sizes).all() or np.ptp((up / down).reshape(-1, self.tiles), axis=1).any():
            raise ValueError("an image must be a whole multiple or fraction of its leader, alike in a mosaic")
        tile_steps, theirs, ours = scaled_steps(self.tile_steps, self.before, sizes, up / down, joins=True)
        steps, _, after = scaled_steps(self.steps, theirs[firsts], ours[firsts], (up / down)[firsts])
        size = (int(after[0, 1]), int(after[0, 0])) if self.size and (after == after[0]).all() else None
        return Geometry(sizes, after, size, steps, tile_steps)

    def drawn_with(self, fill: Any, interpolation: Interpolation | None) -> Geometry:
        """The same moves with another fill and, unless that is None, another filter."""

        def redrawn(step: Step) -> Step:
            rows = step.rows.copy()
            rows["fill"] = fill
            if interpolation is not None and step.kind == StepKind.RESIZE:
                rows["mode"] = interpolation
            if interpolation is not None and step.kind == StepKind.WARP:
                rows["mode"] = min(interpolation, Interpolation.BICUBIC)  # The sharpest that a warp has.
            return Step(step.kind, rows)

        steps, tile_steps = tuple(map(redrawn, self.steps)), tuple(map(redrawn, self.tile_steps))
        return replace(self, steps=steps, tile_steps=tile_steps)

    def boxes(self, boxes: np.ndarray, rows: np.ndarray, clip: bool = True) -> np.ndarray:
        """Where boxes of (left, top, right, bottom) end up. Box i lies in the image `rows[i]`.

        They are clipped after each step, and one that has no area left stays empty.
        """
        corners = np.array(boxes, np.float64).reshape(-1, 2, 2)
        if clip:
            corners = corners.clip(0, self.before[rows, None])
        for kind, steps, sizes in self._steps_of(rows):
            taken = (steps["kind"] == kind) & (corners[:, 1] > corners[:, 0]).all(1)
            points = _four_corners(corners) if kind == StepKind.WARP else corners
            points = _moved(points[taken], sizes[taken], kind, steps[taken])
            corners[taken, 0], corners[taken, 1] = points.min(1), points.max(1)
            if clip:
                corners = corners.clip(0, steps["size"][:, None])
        return corners.reshape(-1, 4)

    def points(self, points: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where points of (x, y) end up, and which of them no step has cut away.

        As in torchvision, a flip takes them for the numbers of pixels: x becomes width - 1 - x.
        """
        points, inside = np.array(points, np.float64).reshape(-1, 1, 2), np.ones(len(rows), np.bool_)
        for kind, steps, sizes in self._steps_of(rows):
            taken = steps["kind"] == kind
            points[taken] = _moved(points[taken], sizes[taken] - (kind in _FLIPS), kind, steps[taken])
            if kind not in _FLIPS and kind != StepKind.RESIZE:
                inside &= ~taken | ((points[:, 0] >= 0) & (points[:, 0] < steps["size"])).all(1)
        return points[:, 0], inside

    @property
    def matrices(self) -> np.ndarray:
        """For each stored image, the 3 x 3 map from its (x, y, 1) to its result's."""
        matrices = np.tile(np.eye(3), (len(self.before), 1, 1))
        for kind, steps, sizes in self._steps_of(np.arange(len(self.before))):
            taken = steps["kind"] == kind
            matrices[taken] = _matrices(sizes[taken], kind, steps[taken]) @ matrices[taken]
        return matrices

    @property
    def mirrored(self) -> np.ndarray:
        """Which stored images are shown as in a mirror, so that a left hand looks like a right one."""
        matrices = self.matrices
        depths = (matrices[:, 2, :2] * self.before / 2).sum(1) + matrices[:, 2, 2]
        swapped: np.ndarray = np.linalg.det(matrices) * depths < 0
        return swapped

    def _steps_of(self, rows: np.ndarray) -> Iterator[tuple[StepKind, np.ndarray, np.ndarray]]:
        """Each step of these stored images, with their sizes before it."""
        sizes = self.before[rows]
        for steps, its_rows in (self.tile_steps, rows), (self.steps, rows // self.tiles):
            for kind, all_rows in steps:
                chosen = all_rows.take(its_rows)
                yield kind, chosen, sizes
                sizes = chosen["size"]


def _four_corners(corners: np.ndarray) -> np.ndarray:
    return np.stack([corners[:, [0, 0, 1, 1], 0], corners[:, [0, 1, 0, 1], 1]], 2)


def _moved(points: np.ndarray, sizes: np.ndarray, kind: StepKind, steps: np.ndarray) -> np.ndarray:
    """`points` is (row, point, x or y), and may be changed. Only a warp needs a matrix, which rounds more."""
    if kind in (StepKind.CROP, StepKind.PAD):
        return points - steps["corner"][:, None]
    if kind == StepKind.RESIZE:
        return points * steps["size"][:, None] / sizes[:, None]
    if kind == StepKind.WARP:
        matrices = _matrices(sizes, kind, steps)
        moved = points @ matrices[:, :, :2].swapaxes(1, 2) + matrices[:, None, :, 2]
        return moved[..., :2] / moved[..., 2:]
    points[..., _FLIPS[kind]] = sizes[:, _FLIPS[kind], None] - points[..., _FLIPS[kind]]
    return points


def _matrices(sizes: np.ndarray, kind: StepKind, steps: np.ndarray) -> np.ndarray:
    """From positions before a step to those after it."""
    if kind == StepKind.WARP:
        return np.linalg.inv(np.c_[steps["values"], np.ones(len(steps))].reshape(-1, 3, 3))
    origin, unit = _moved(np.tile([[0.0], [1.0]], (len(steps), 1, 2)), sizes, kind, steps).swapaxes(0, 1)
    matrices = np.tile(np.eye(3), (len(steps), 1, 1))
    matrices[:, [0, 1], [0, 1]], matrices[:, :2, 2] = unit - origin, origin
    return matrices
