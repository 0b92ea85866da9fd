"""COCO's polygons and run lengths as masks, with the very pixels that pycocotools gives.

Runs go down the columns, and start with one of background.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tensoryard.errors import SchemaError
from tensoryard.fields import as_numpy, exactly_as
from tensoryard.format import INT64

_FINE = 5  # Outlines are traced on a grid that is so many times finer than the pixels.


def mask_of(segmentation: Any, height: int, width: int) -> np.ndarray:
    """Booleans of (height, width), from a list of polygons or a dict of run lengths."""
    if isinstance(segmentation, dict):
        return _of_runs(_checked_runs(segmentation, height, width), height, width)
    if not isinstance(segmentation, list) or not segmentation:
        raise SchemaError("it has no segmentation, and others have; leave 'masks' out with fields=")
    masks = [_of_runs(_runs_inside(polygon, height, width), height, width) for polygon in segmentation]
    return masks[0] if len(masks) == 1 else np.logical_or.reduce(masks)


def _of_runs(runs: np.ndarray, height: int, width: int) -> np.ndarray:
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(width, height).T


def _checked_runs(encoded: dict[str, Any], height: int, width: int) -> np.ndarray:
    if encoded.get("size") != [height, width]:
        raise SchemaError(
            f"its mask's size is {encoded.get('size')!r:.40}, and the image's {[height, width]}"
        )
    counts = encoded.get("counts")
    runs = exactly_as(_unpacked(counts) if isinstance(counts, str) else counts, INT64)
    is_valid = runs.ndim == 1 and (runs >= 0).all()
    if not is_valid or runs.sum(dtype=np.float64) != height * width:
        raise SchemaError(f"its run lengths do not add up to the image's {height * width} pixels")
    return runs


def _unpacked(text: str) -> list[int]:
    """Each character, less 48, has five bits of a signed number, lowest first, and a sixth if more follow.

    From the fourth on, a number is the difference to the run before the last.
    """
    runs: list[int] = []
    number = shift = 0
    for character in text:
        bits = ord(character) - 48
        if not 0 <= bits < 64 or shift > 60:
            raise SchemaError(f"its run lengths are not in COCO's compressed form: {text!r:.40}")
        number, shift = number | (bits & 31) << shift, shift + 5
        if bits < 32:
            number -= (bits & 16) >> 4 << shift
            runs.append(number + (runs[-2] if len(runs) > 2 else 0))
            number = shift = 0
    return runs


def _runs_inside(polygon: Any, height: int, width: int) -> np.ndarray:
    """A run ends wherever the outline crosses the middle of a column."""
    corners = as_numpy(polygon)
    if corners.ndim != 1 or len(corners) % 2:
        raise SchemaError(f"a segmentation is a list of polygons, each x, y, x, y...; got {polygon!r:.60}")
    if not (abs(corners.reshape(-1, 2) - (width / 2, height / 2)) <= 2 * max(width, height)).all():
        raise SchemaError(f"its polygon lies far outside the image, which is {width} wide and {height} high")
    x, y = _outline((corners.reshape(-1, 2) * _FINE + 0.5).astype(np.int64))
    steps = np.flatnonzero(np.diff(x))
    before, after = x[steps], x[steps + 1]
    columns, rest = np.divmod(np.where(after < before, after, after - 1) - _FINE // 2, _FINE)
    rows = np.ceil(((np.minimum(y[steps], y[steps + 1]) + 0.5) / _FINE - 0.5).clip(0, height))
    crosses = (rest == 0) & (columns >= 0) & (columns < width)
    ends = np.sort((columns * height + rows.astype(np.int64))[crosses])
    return np.diff(ends, prepend=0, append=height * width)


def _outline(corners: np.ndarray) -> np.ndarray:
    """The x and the y of a point at every step along each edge's longer direction."""
    starts, ends = corners, np.roll(corners, -1, 0)
    is_steep = abs(ends - starts).argmax(1) == 1
    starts, ends = (np.where(is_steep[:, None], each[:, ::-1], each) for each in (starts, ends))
    # An edge is rounded from its lower end, so that it has the same points in both directions.
    is_backward = starts[:, 0] > ends[:, 0]
    low, high = np.where(is_backward[:, None], ends, starts), np.where(is_backward[:, None], starts, ends)
    lengths, rises = (high - low).T
    edge = np.repeat(np.arange(len(corners)), lengths + 1)
    step = np.arange(len(edge)) - (np.cumsum(lengths + 1) - lengths - 1)[edge]
    step = np.where(is_backward[edge], lengths[edge] - step, step)
    across = (low[edge, 1] + (rises / np.maximum(lengths, 1))[edge] * step + 0.5).astype(np.int64)
    points = np.stack([low[edge, 0] + step, across])
    return np.where(is_steep[edge], points[::-1], points)
