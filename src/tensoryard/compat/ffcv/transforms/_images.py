"""Operations on images. Straight after a decoder they are fused with it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tensoryard import transforms as native
from tensoryard.compat.ffcv.pipeline.operation import _Context, _ImageOperation
from tensoryard.format import dtype_of
from tensoryard.image import Canvas, Edit, Lookup, checked_size
from tensoryard.transforms import Draws, anywhere, between


def _colour(fill: Any) -> list[int]:
    levels = np.asarray(fill, np.float64).ravel()
    if len(levels) not in (1, 3) or not ((levels >= 0) & (levels < 256)).all():
        raise ValueError(f"fill must be (red, green, blue), each from 0 to 255; got {fill!r}")
    return np.resize(levels, 3).astype(np.uint8).tolist()


@dataclass(eq=False)
class RandomHorizontalFlip(_ImageOperation):
    flip_prob: float = 0.5

    def _draw(self, canvas: Canvas, draws: Draws) -> None:
        native.RandomHorizontalFlip(self.flip_prob).draw(canvas, draws)


@dataclass(eq=False)
class RandomResizedCrop(_ImageOperation):
    scale: tuple[float, float]
    ratio: tuple[float, float]
    size: int

    def _draw(self, canvas: Canvas, draws: Draws) -> None:
        native.RandomResizedCrop(self.size, self.scale, self.ratio).draw(canvas, draws)


@dataclass(eq=False)
class RandomTranslate(_ImageOperation):
    """Move each image by up to `padding` pixels across and down."""

    padding: int
    fill: Sequence[int] = (0, 0, 0)

    def _draw(self, canvas: Canvas, draws: Draws) -> None:
        if not isinstance(self.padding, int | np.integer) or self.padding < 0:
            raise ValueError(f"padding must be an integer from 0 up; got {self.padding!r}")
        corners = anywhere(np.array(2 * self.padding), draws.uniform(2)) - self.padding
        canvas.crop(corners, canvas.size[::-1] if canvas.size else canvas.sizes, fill=_colour(self.fill))


@dataclass(eq=False)
class Cutout(_ImageOperation):
    crop_size: int
    fill: Sequence[int] = (0, 0, 0)

    def _draw(self, canvas: Canvas, draws: Draws) -> None:
        sizes = np.minimum(checked_size(self.crop_size)[::-1], canvas.sizes)
        corners = anywhere(canvas.sizes - sizes, draws.uniform(2))
        canvas.erase(np.hstack([corners, sizes]), _colour(self.fill))


@dataclass(eq=False)
class _ColourOperation(_ImageOperation):
    """With probability `p`, a factor between 1 - `magnitude` (at least 0) and 1 + `magnitude`."""

    magnitude: float
    p: float = 0.5
    _kind = Edit.NONE

    def _draw(self, canvas: Canvas, draws: Draws) -> None:
        if not (self.magnitude >= 0 and 0 <= self.p <= 1):
            raise ValueError(
                f"magnitude must be 0 or more, and p from 0 to 1; got {self.magnitude}, {self.p}"
            )
        chance, amount = draws.uniform(2)
        factors = between(max(0, 1 - self.magnitude), 1 + self.magnitude, amount)
        canvas.edit(np.where(chance < self.p, self._kind, Edit.NONE), factors)


class RandomBrightness(_ColourOperation):
    _kind = Edit.BRIGHTNESS


class RandomContrast(_ColourOperation):
    _kind = Edit.CONTRAST


class RandomSaturation(_ColourOperation):
    _kind = Edit.SATURATION


@dataclass(eq=False)
class NormalizeImage(_ImageOperation):
    """(pixel - mean) / std as `type`, with `mean` and `std` from 0 to 255. It runs where the batch is."""

    mean: Any
    std: Any
    type: Any

    def __post_init__(self) -> None:
        native.Normalize(self.mean, self.std, self.type)  # It checks the arguments.
        self._statistics: dict[torch.device, list[torch.Tensor]] = {}

    def _draw(self, canvas: Canvas, draws: Draws) -> None:
        mean, std = (np.reshape(values, (-1, 1)).astype(np.float64) for values in (self.mean, self.std))
        if not {len(mean), len(std)} <= {1, 3}:
            raise ValueError(f"mean and std need a value for each of 3 channels; got {self.mean}, {self.std}")
        levels, dtype = (np.tile(np.arange(256), (3, 1)) - mean) / std, dtype_of(self.type)
        if dtype.in_numpy:  # NumPy rounds once, as FFCV does; torch would go through float32.
            levels = levels.astype(dtype.carrier)
        canvas.look_up(Lookup(torch.from_numpy(levels).to(dtype.in_torch)))

    def _run(self, batch: torch.Tensor, context: _Context) -> torch.Tensor:
        channels = batch.shape[1 if context.channels_first else -1]
        if batch.is_cpu and batch.dtype == torch.uint8 and batch.ndim == 4 and channels == 3:
            return super()._run(batch, context)
        dtype = dtype_of(self.type).in_torch
        if batch.device not in self._statistics:  # Once, since a copy to a GPU waits for the training step.
            exact = torch.promote_types(dtype, torch.float32)
            self._statistics[batch.device] = [
                torch.as_tensor(values, dtype=exact, device=batch.device) for values in (self.mean, self.std)
            ]
        shape = (-1, 1, 1) if context.channels_first else (-1,)
        mean, std = (values.reshape(shape) for values in self._statistics[batch.device])
        return (batch - mean).div_(std).to(dtype)
