"""Operations on images. Straight after a decoder they are fused with it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from tensoryard.compat.ffcv.pipeline.operation import Operation, _Context
from tensoryard.format import Output, bytes_of, dtype_of, host_array
from tensoryard.image import Canvas, EditKind
from tensoryard.transforms import Draws
from tensoryard.transforms import _images as native


def _colour(fill: Any) -> int:
    levels = np.asarray(fill, np.float64).ravel()
    if len(levels) not in (1, 3) or not ((levels >= 0) & (levels < 256)).all():
        raise ValueError(f"fill must be (red, green, blue), each from 0 to 255; got {fill!r}")
    return int.from_bytes(np.resize(levels, 3).astype(np.uint8).tobytes(), "big")


@dataclass(frozen=True)
class _Shift(native.ImageTransform):
    reach: int
    fill: int

    def _apply(self, canvas: Canvas, draws: Draws) -> None:
        if not isinstance(self.reach, int | np.integer) or self.reach < 0:
            raise ValueError(f"padding must be an integer from 0 up; got {self.reach!r}")
        corners = native._anywhere(np.array(2 * self.reach), draws.uniform(2)) - self.reach
        canvas.crop(corners, canvas.size[::-1] if canvas.size else canvas.sizes, may_pad=True, fill=self.fill)


@dataclass(frozen=True)
class _ColouredCutout(native.Cutout):
    fill: int

    def _colour(self) -> int:
        return self.fill


@dataclass(frozen=True)
class _SometimesEdit(native.ImageTransform):
    kind: EditKind
    magnitude: float
    p: float

    def _apply(self, canvas: Canvas, draws: Draws) -> None:
        if not (self.magnitude >= 0 and 0 <= self.p <= 1):
            raise ValueError(
                f"magnitude must be 0 or more, and p from 0 to 1; got {self.magnitude}, {self.p}"
            )
        chance, amount = draws.uniform(2)
        factors = native._between(max(0, 1 - self.magnitude), 1 + self.magnitude, amount)
        canvas.edit(np.where(chance < self.p, self.kind, EditKind.NONE), factors)


@dataclass(frozen=True)
class _NormalizeLevels(native.Normalize):
    """With `mean` and `std` from 0 to 255, and rounded once, from float64, as FFCV's table is."""

    @cached_property
    def _lookup(self) -> np.ndarray:
        mean, std = (np.reshape(values, (-1, 1)).astype(np.float64) for values in (self.mean, self.std))
        if not {len(mean), len(std)} <= {1, 3}:
            raise ValueError(f"mean and std need a value for each of 3 channels; got {self.mean}, {self.std}")
        levels, dtype = (np.tile(np.arange(256), (3, 1)) - mean) / std, dtype_of(self.dtype)
        table = (
            levels.astype(dtype.carrier)
            if dtype.in_numpy
            else host_array(torch.tensor(levels).to(dtype.in_torch))
        )
        return np.frombuffer(bytes_of(table), np.uint8).reshape(3, 256, -1)


def _canvas_of(batch: torch.Tensor, context: _Context) -> Canvas:
    return Canvas(batch if context.channels_first else batch.movedim(-1, 1), None, context.ids)


def _in_layout(images: Any, context: _Context) -> torch.Tensor:
    return images if context.channels_first else images.movedim(1, -1).contiguous()


class _ImageOperation(Operation):
    def __post_init__(self) -> None:
        self._kernel()  # So that a bad argument raises where it was given.

    def _run(self, batch: torch.Tensor, context: _Context) -> torch.Tensor:
        kernel = self._kernel()
        assert isinstance(kernel, native.ImageTransform)
        if batch.ndim != 4:
            raise ValueError(f"{self} needs images with channels; got a batch of shape {tuple(batch.shape)}")
        canvas = _canvas_of(batch, context)
        kernel._apply(canvas, context.draws.of(*context.stream))
        return _in_layout(canvas.finish(Output()), context)


@dataclass(eq=False)
class RandomHorizontalFlip(_ImageOperation):
    flip_prob: float = 0.5

    def _kernel(self) -> native.ImageTransform:
        return native.RandomHorizontalFlip(self.flip_prob)


@dataclass(eq=False)
class RandomTranslate(_ImageOperation):
    """Move each image by up to `padding` pixels across and down."""

    padding: int
    fill: Sequence[int] = (0, 0, 0)

    def _kernel(self) -> native.ImageTransform:
        return _Shift(self.padding, _colour(self.fill))


@dataclass(eq=False)
class Cutout(_ImageOperation):
    crop_size: int
    fill: Sequence[int] = (0, 0, 0)

    def _kernel(self) -> native.ImageTransform:
        return _ColouredCutout(self.crop_size, _colour(self.fill))


@dataclass(eq=False)
class RandomResizedCrop(_ImageOperation):
    scale: tuple[float, float]
    ratio: tuple[float, float]
    size: int

    def _kernel(self) -> native.ImageTransform:
        return native.RandomResizedCrop(self.size, self.scale, self.ratio)


@dataclass(eq=False)
class _ColourOperation(_ImageOperation):
    """With probability `p`, a factor between 1 - `magnitude` (at least 0) and 1 + `magnitude`."""

    magnitude: float
    p: float = 0.5
    _kind = EditKind.NONE

    def _kernel(self) -> native.ImageTransform:
        return _SometimesEdit(self._kind, self.magnitude, self.p)


class RandomBrightness(_ColourOperation):
    _kind = EditKind.BRIGHTNESS


class RandomContrast(_ColourOperation):
    _kind = EditKind.CONTRAST


class RandomSaturation(_ColourOperation):
    _kind = EditKind.SATURATION


@dataclass(eq=False)
class NormalizeImage(Operation):
    """(pixel - mean) / std as `type`, with `mean` and `std` from 0 to 255. It runs where the batch is."""

    mean: Any
    std: Any
    type: Any

    def __post_init__(self) -> None:
        self._kernel()
        self._statistics: dict[torch.device, list[torch.Tensor]] = {}

    def _kernel(self) -> _NormalizeLevels:
        return _NormalizeLevels(self.mean, self.std, self.type)

    def _run(self, batch: torch.Tensor, context: _Context) -> torch.Tensor:
        channels = batch.shape[1 if context.channels_first else -1]
        if batch.is_cpu and batch.dtype == torch.uint8 and batch.ndim == 4 and channels == 3:
            return _in_layout(self._kernel()._finish(_canvas_of(batch, context), Output()), context)
        if batch.device not in self._statistics:  # Once, since a copy to a GPU waits for the training step.
            self._statistics[batch.device] = [each.to(batch.device) for each in self._kernel()._statistics]
        mean, std = (
            each if context.channels_first else each.flatten() for each in self._statistics[batch.device]
        )
        return (batch - mean).div_(std).to(dtype_of(self.type).in_torch)
