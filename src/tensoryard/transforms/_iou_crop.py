"""SSD's crop, which looks at the boxes before it draws."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tensoryard.transforms._arguments import checked_integer, checked_range, finite_numbers
from tensoryard.transforms._draft import Draft
from tensoryard.transforms._random import Draws, between, integers
from tensoryard.transforms._rows import Rows
from tensoryard.transforms._track import BoxFilter, areas, centred_within
from tensoryard.transforms._transform import Context, Moves, Recording

_OVERLAPS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)
# A round draws an overlap and makes its trials. They are taken in a few passes, each for the images that
# have no crop yet. torchvision goes on for ever; with its defaults, one search in five million needs more.
_PASSES = (slice(0, 1), slice(1, 8), slice(8, 100))
_TESTS_AT_ONCE = 1 << 20  # Of one box against one trial. It bounds the memory.


class BoxReader(Recording):
    """A recording that finds the boxes which follow its column in `draft.boxes`."""


@dataclass(frozen=True)
class RandomIoUCrop(BoxReader):
    """Crop so that some box overlaps the crop enough, as SSD does. Boxes whose centre is outside are dropped.

    The least overlap (intersection over union) is drawn from `sampler_options`, where 1 means no crop. Each
    side is a share of the image's from `min_scale` to `max_scale`, and width over height is from
    `min_aspect_ratio` to `max_aspect_ratio`. After `trials` crops that fail, another overlap is drawn. An
    image without boxes stays whole.

    Example:
        [T.RandomZoomOut(), T.RandomIoUCrop(), T.RandomHorizontalFlip(), T.Resize((300, 300))]
    """

    min_scale: float = 0.3
    max_scale: float = 1.0
    min_aspect_ratio: float = 0.5
    max_aspect_ratio: float = 2.0
    sampler_options: Sequence[float] | None = None
    trials: int = 40
    moves = Moves.AT_RANDOM

    def __post_init__(self) -> None:
        checked_range("(min_scale, max_scale)", (self.min_scale, self.max_scale), 0, 1)
        checked_range(
            "(min_aspect_ratio, max_aspect_ratio)", (self.min_aspect_ratio, self.max_aspect_ratio), 0
        )
        checked_integer("trials", self.trials, 1, 1000)
        finite_numbers("sampler_options", self._overlaps, max(len(self._overlaps), 1))

    @property
    def _overlaps(self) -> np.ndarray:
        return np.ravel(_OVERLAPS if self.sampler_options is None else self.sampler_options)

    def record(self, draft: Draft, context: Context) -> None:
        if not draft.boxes:
            raise ValueError("RandomIoUCrop needs boxes, so it runs only in a loader")
        canvas, track = draft.canvas(context.ids), draft.track
        boxes, kept = map(np.concatenate, zip(*map(track.boxes, draft.boxes)))
        images = np.concatenate([each.rows.owners for each in draft.boxes]) // track.geometry.tiles
        seen = np.flatnonzero(kept & canvas.active[images])
        seen = seen[images[seen].argsort(kind="stable")]
        rows = Rows(torch.from_numpy(boxes[seen]), np.bincount(images[seen], minlength=len(canvas.ids)))
        crops = self._search(canvas.sizes, rows, context.draws)
        cropped = crops[:, 2] > 0
        draft.filters += (BoxFilter(track.geometry, cropped, crops),)
        canvas.crop(crops[:, :2], np.where(cropped[:, None], crops[:, 2:] - crops[:, :2], canvas.sizes))

    def _search(self, sizes: np.ndarray, boxes: Rows, draws: Draws) -> np.ndarray:
        """The corners of each image's crop, or zeros."""
        crops = np.zeros((len(sizes), 4), np.int64)
        overlaps = self._overlaps[integers(len(self._overlaps), draws.uniform(_PASSES[-1].stop))].T
        is_reached = np.logical_and.accumulate(overlaps < 1, 1) & (boxes.counts > 0)[:, None]
        for part in _PASSES:
            images, rounds = np.nonzero(is_reached[:, part] & ~crops.any(1, keepdims=True))
            rounds += part.start
            tests = (boxes.counts[images] * self.trials).cumsum()
            cuts = np.flatnonzero(np.diff(tests // _TESTS_AT_ONCE)) + 1
            # Backward, so that an image ends with the crop of its earliest round that has one.
            for its, numbers in zip(np.split(images, cuts)[::-1], np.split(rounds, cuts)[::-1]):
                tried = self._trials(sizes[its], draws[its].within(numbers))
                fits = self._fitting(tried, boxes[its], overlaps[its, numbers])
                found = np.flatnonzero(fits.any(1))
                found = found[np.unique(its[found], return_index=True)[1]]
                crops[its[found]] = tried[:, found, fits[found].argmax(1)].T
        return crops

    def _trials(self, whole: np.ndarray, draws: Draws) -> np.ndarray:
        """Left, top, right and bottom, each of (rounds, trials)."""
        for_size, for_corner = (
            draws.uniform(4 * self.trials).reshape(2, 2, self.trials, len(whole)).swapaxes(2, 3)
        )
        sides = whole.T[..., None]
        sizes = (sides * between(self.min_scale, self.max_scale, for_size)).astype(np.int64)
        corners = ((sides - sizes) * for_corner).astype(np.int64)
        return np.concatenate([corners, corners + sizes])

    def _fitting(self, tried: np.ndarray, boxes: Rows, overlaps: np.ndarray) -> np.ndarray:
        """Which trials have an allowed shape, and hold the centre of a box that overlaps them enough."""
        ratios = (tried[2] - tried[0]) / (tried[3] - tried[1]).clip(1)
        allowed = (self.min_aspect_ratio <= ratios) & (ratios <= self.max_aspect_ratio)
        corners, owners = boxes.values.numpy().T, boxes.owners
        rows, trials = np.nonzero(allowed[owners] & centred_within(corners[..., None], tried[:, owners]))
        ours, crops, rounds = corners[:, rows], tried[:, owners[rows], trials], owners[rows]
        shared = areas(np.concatenate([np.maximum(ours[:2], crops[:2]), np.minimum(ours[2:], crops[2:])]))
        enough = shared >= overlaps[rounds] * (areas(ours) + areas(crops) - shared)
        fits = np.zeros_like(allowed)
        fits[rounds[enough], trials[enough]] = True
        return fits
