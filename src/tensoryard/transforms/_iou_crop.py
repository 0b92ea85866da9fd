"""SSD's crop, which looks at the boxes before it draws."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensoryard.transforms._arguments import checked_integer, checked_range, finite_numbers
from tensoryard.transforms._draft import Draft
from tensoryard.transforms._random import Draws, between, integers
from tensoryard.transforms._track import Sieve, areas, centred_within
from tensoryard.transforms._transform import Context, Moves, Recording

_OVERLAPS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)
# torchvision tries for ever. With its defaults, one search in five million is still open after these.
_ROUNDS = 100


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
        if draft.boxes is None:
            raise ValueError("RandomIoUCrop needs boxes, so it runs only in a loader")
        canvas, track = draft.canvas(context.ids), draft.track
        assert track.geometry is not None
        boxes, kept = track.boxes(draft.boxes)
        images = draft.boxes.rows.owners // track.tiles
        kept &= canvas.active[images]
        crops = self._search(canvas.sizes, boxes[kept], images[kept], context.draws)
        cropped = areas(crops) > 0
        draft.notes = replace(draft.notes, sieves=(*track.sieves, Sieve(track.geometry, cropped, crops)))
        canvas.crop(crops[:, :2], np.where(cropped[:, None], crops[:, 2:] - crops[:, :2], canvas.sizes))

    def _search(self, sizes: np.ndarray, boxes: np.ndarray, images: np.ndarray, draws: Draws) -> np.ndarray:
        """The corners of each image's crop, or zeros. `images` says, in order, which one each box is in."""
        crops = np.zeros((len(sizes), 4), np.int64)
        for number in range(_ROUNDS):
            own = draws.of(number)
            least = self._overlaps[integers(len(self._overlaps), own.uniform(1)[0])]
            boxes, images = boxes[least[images] < 1], images[least[images] < 1]
            if not len(images):
                break
            searching, firsts, places = np.unique(images, return_index=True, return_inverse=True)
            tried, allowed = self._trials(sizes[searching], own[searching].of("trials"))
            around = tried[:, places]
            good = centred_within(boxes, around) & (_overlap(boxes, around) >= least[images])
            fits = allowed & np.logical_or.reduceat(good, firsts, axis=1)
            found = fits.any(0)
            crops[searching[found]] = tried[fits.argmax(0)[found], np.flatnonzero(found)]
            boxes, images = boxes[~found[places]], images[~found[places]]
        return crops

    def _trials(self, whole: np.ndarray, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
        """(trials, images, 4) corners, and whether each has an allowed shape."""
        uniform = draws.uniform(4 * self.trials).reshape(2, 2, self.trials, -1)
        for_size, for_corner = np.moveaxis(uniform, 1, -1)
        sizes = (whole * between(self.min_scale, self.max_scale, for_size)).astype(np.int64)
        corners = ((whole - sizes) * for_corner).astype(np.int64)
        ratios = sizes[..., 0] / sizes[..., 1].clip(1)
        allowed = (self.min_aspect_ratio <= ratios) & (ratios <= self.max_aspect_ratio)
        return np.concatenate([corners, corners + sizes], 2), allowed


def _overlap(boxes: np.ndarray, crops: np.ndarray) -> np.ndarray:
    low, high = np.maximum(boxes[..., :2], crops[..., :2]), np.minimum(boxes[..., 2:], crops[..., 2:])
    shared = areas(np.concatenate([low, high], -1))
    return shared / (areas(boxes) + areas(crops) - shared)
