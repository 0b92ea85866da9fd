"""Where a batch's pixels were moved, as a value that masks and boxes can follow."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensoryard.image._steps import Step, StepKind


@dataclass(frozen=True)
class Geometry:
    """All the crops, resizes, flips and warps of a canvas."""

    before: np.ndarray  # Each image's (width, height)...
    after: np.ndarray  # ...and what the steps made of it.
    size: tuple[int, int] | None  # (height, width) after them, if that is the same whatever the batch.
    steps: tuple[Step, ...]

    def then(self, later: Geometry) -> Geometry:
        return Geometry(self.before, later.after, later.size, self.steps + later.steps)

    def boxes(self, boxes: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Where boxes of (left, top, right, bottom) end up. Box i lies in the image `rows[i]`.

        They are clipped after each step, and one that has no area left stays empty.
        """
        sizes = self.before[rows]
        corners = np.asarray(boxes, np.float64).reshape(-1, 2, 2).clip(0, sizes[:, None])
        for kind, steps in self.steps:
            steps = steps[rows]
            taken = (steps["kind"] == kind) & (corners[:, 1] > corners[:, 0]).all(1)
            corners[taken] = _moved(corners[taken], sizes[taken], kind, steps[taken])
            sizes = steps["size"]
            corners = corners.clip(0, sizes[:, None])
        return corners.reshape(-1, 4)


def _moved(corners: np.ndarray, sizes: np.ndarray, kind: StepKind, steps: np.ndarray) -> np.ndarray:
    """`corners` is (box, top left or bottom right, x or y), and may be changed."""
    if kind in (StepKind.CROP, StepKind.PAD):
        return corners - steps["corner"][:, None]
    if kind == StepKind.RESIZE:
        return corners * steps["size"][:, None] / sizes[:, None]
    if kind == StepKind.WARP:
        a, b, c, d, e, f = steps["values"].T[..., None]
        x, y = corners[:, [0, 0, 1, 1], 0] - c, corners[:, [0, 1, 0, 1], 1] - f
        points = np.stack([e * x - b * y, a * y - d * x], 2) / (a * e - b * d)[..., None]
        return np.stack([points.min(1), points.max(1)], 1)
    axis = 0 if kind == StepKind.MIRROR else 1
    corners[..., axis] = sizes[:, axis, None] - corners[:, ::-1, axis]
    return corners
