"""The steps of one image, for another that shows the same at a whole multiple or fraction of its size."""

from __future__ import annotations

import numpy as np

from tensoryard.image._steps import Interpolation, Step, StepKind


def factors_between(theirs: np.ndarray, ours: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Columns of whole numbers, of which one is 1: `ours` is about `theirs` * up / down."""
    return np.maximum(ours[:, :1] // theirs[:, :1], 1), np.maximum(theirs[:, :1] // ours[:, :1], 1)


def scaled_steps(
    steps: tuple[Step, ...], theirs: np.ndarray, ours: np.ndarray, factors: np.ndarray, joins: bool = False
) -> tuple[tuple[Step, ...], np.ndarray, np.ndarray]:
    """The steps for images of the sizes `ours` and not `theirs`, and both sizes after them.

    With `joins`, the last step places tiles, which can lie only on whole pixels.
    """
    scaled = []
    for number, (kind, their_rows) in enumerate(steps, 1):
        rows, taken = their_rows.copy(), their_rows["kind"] == kind
        sizes = np.maximum(np.rint(rows["size"] * factors), 1)
        rows["size"] = np.where(taken[:, None], sizes, ours)
        if kind == StepKind.WARP:
            rows["values"] = _scaled_warps(rows["values"], ours / theirs, their_rows["size"] / rows["size"])
        if joins and number == len(steps):
            rows["corner"] = np.rint(rows["corner"] * factors)
        if kind in (StepKind.CROP, StepKind.PAD) and not (joins and number == len(steps)):
            starts = their_rows["corner"] * ours / theirs
            ends = (their_rows["corner"] + their_rows["size"]) * ours / theirs
            scaled += _cuts(Step(kind, rows), starts, ends)
        else:
            scaled.append(Step(kind, rows))
        theirs, ours = their_rows["size"], rows["size"]
    return tuple(scaled), theirs, ours


def _scaled_warps(values: np.ndarray, of_source: np.ndarray, of_result: np.ndarray) -> np.ndarray:
    matrices = np.c_[values, np.ones(len(values))].reshape(-1, 3, 3)
    matrices[:, :2] *= of_source[:, :, None]
    matrices[:, :, :2] *= of_result[:, None]
    return matrices.reshape(-1, 9)[:, :8]


def _cuts(step: Step, starts: np.ndarray, ends: np.ndarray) -> list[Step]:
    """Cut out the whole pixels around each rectangle, and resample those whose edges lie between pixels."""
    cuts, warps = step.rows.copy(), step.rows.copy()
    taken, corners = cuts["kind"] == step.kind, np.floor(starts)
    cuts["corner"] = corners
    cuts["size"][taken] = (np.ceil(ends) - corners)[taken]
    between = taken & ((corners != starts) | (ends - starts != warps["size"])).any(1)
    if not between.any():
        return [Step(step.kind, cuts)]
    warps["kind"], warps["mode"] = between * int(StepKind.WARP), Interpolation.BILINEAR
    warps["values"][:, [0, 4]], warps["values"][:, [2, 5]] = (ends - starts) / warps["size"], starts - corners
    return [Step(step.kind, cuts), Step(StepKind.WARP, warps)]
