"""Four images in one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensoryard.fields import Field, Image
from tensoryard.transforms._arguments import Fill, Size, checked_fill, checked_probability, width_height
from tensoryard.transforms._draft import Draft
from tensoryard.transforms._random import between
from tensoryard.transforms._resize import fitted_within
from tensoryard.transforms._transform import ColumnTransform, Context, Moves, Recording

# Along x and y, whether each tile ends at the point where they meet, or begins there.
_ENDS_THERE = np.array([[1, 1], [0, 1], [1, 0], [0, 0]])


@dataclass(frozen=True)
class Mosaic(Recording):
    """Join the image and three others, each resized to fit within `size`, on a canvas of twice `size`.

    They meet at a random point of the canvas's middle half, as in YOLO, and what they leave bare gets the
    colour `fill`. With probability 1 - `p` the image lies alone in the middle. Annotations are those of all
    four; other columns are the sample's own. The partners depend only on the seed, epoch and position.

    Example:
        [T.Mosaic(640), T.RandomAffine(0, (0.05, 0.05), (0.5, 1.5), None, "bilinear", 114), T.CenterCrop(640)]
    """

    size: Size
    p: float = 1.0
    fill: Fill = 114
    moves = Moves.AT_RANDOM
    tiles = len(_ENDS_THERE)

    def __post_init__(self) -> None:
        width_height(self.size)
        checked_probability(self.p)
        checked_fill(self.fill)

    def check(self, field: Field, earlier: Sequence[ColumnTransform]) -> None:
        if not isinstance(field, Image):
            raise ValueError(f"Mosaic is for a ty.Image, whose annotations follow it; got {field}")
        for step in earlier:
            if step.makes_floats or step.added_columns:
                raise ValueError(f"Mosaic cannot come after {step}")

    def record(self, draft: Draft, context: Context) -> None:
        canvas, size = draft.canvas(context.ids.repeat(self.tiles)), np.array(width_height(self.size))
        if len(canvas.ids) != self.tiles * len(context.ids):
            raise ValueError("Mosaic needs other images, so it runs only in a loader")
        canvas.resize(fitted_within(canvas.sizes, size))
        uniform, tiles = context.draws.uniform(3), canvas.sizes.reshape(-1, self.tiles, 2)
        meeting = (between(0.5, 1.5, uniform[1:].T) * size).astype(np.int64)
        corners = meeting[:, None] - tiles * _ENDS_THERE
        alone = uniform[0] >= self.p
        corners[alone, 0], corners[alone, 1:] = size - (tiles[alone, 0] + 1) // 2, 2 * size
        canvas.join(self.tiles, corners.reshape(-1, 2), (2 * size).tolist(), checked_fill(self.fill))

    @property
    def sample_bytes(self) -> int:
        return super().sample_bytes * self.tiles
