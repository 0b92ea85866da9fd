"""The first step of every pipeline: from a table's column to a batch in FFCV's layout."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tensoryard.compat.ffcv.pipeline.operation import Operation
from tensoryard.fields import Array, Bytes, Field, Image, Json, checked_size
from tensoryard.image import Canvas
from tensoryard.transforms import Draws
from tensoryard.transforms import _images as native


class _Decoder(Operation):
    _reads: Any = Field

    def _batch(self, column: Any) -> Any:
        return column


class NDArrayDecoder(_Decoder):
    _reads = Array

    def _batch(self, column: Any) -> Any:
        return column.unsqueeze(1) if isinstance(column, torch.Tensor) and column.ndim == 1 else column


class IntDecoder(NDArrayDecoder):
    pass


class FloatDecoder(NDArrayDecoder):
    pass


def as_bytes(value: Any) -> bytes:
    """A value of a Bytes or Json field, as FFCV stores it."""
    return value if isinstance(value, bytes) else json.dumps(value).encode() + b"\0"


class BytesDecoder(_Decoder):
    """Rows of uint8, as wide as the dataset's longest value, and zero after their own."""

    _reads = Bytes | Json
    _width = 0

    def _batch(self, column: Any) -> torch.Tensor:
        rows = bytearray().join([as_bytes(value).ljust(self._width, b"\0") for value in column])
        return torch.from_numpy(np.frombuffer(rows, np.uint8).reshape(len(column), self._width))


class _ImageDecoder(_Decoder):
    _reads = Image

    def __post_init__(self) -> None:
        self._kernel()  # So that a bad argument raises where it was given.

    def _batch(self, column: Any) -> torch.Tensor:
        return column.permute(0, 2, 3, 1)


class SimpleRGBImageDecoder(_ImageDecoder):
    """For images that all have one size."""


def _size(output_size: Any) -> tuple[int, int]:
    return checked_size(np.ravel(output_size).tolist(), "output_size")


@dataclass(eq=False)
class RandomResizedCropRGBImageDecoder(_ImageDecoder):
    output_size: Sequence[int]
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (0.75, 4 / 3)

    def _kernel(self) -> native.ImageTransform:
        return native.RandomResizedCrop(_size(self.output_size), self.scale, self.ratio)


@dataclass(frozen=True)
class _CentralSquare(native.ImageTransform):
    size: tuple[int, int]
    ratio: float

    def _apply(self, canvas: Canvas, draws: Draws) -> None:
        if not 0 < self.ratio <= 1:
            raise ValueError(f"ratio must be above 0 and at most 1; got {self.ratio!r}")
        sides = (self.ratio * canvas.sizes.min(1, keepdims=True)).astype(np.int64).clip(1).repeat(2, 1)
        canvas.crop((canvas.sizes - sides) // 2, sides, may_pad=False)
        canvas.resize(self.size[::-1])


@dataclass(eq=False)
class CenterCropRGBImageDecoder(_ImageDecoder):
    """The central square of `ratio` times the shorter side, resized."""

    output_size: Sequence[int]
    ratio: float

    def _kernel(self) -> native.ImageTransform:
        return _CentralSquare(_size(self.output_size), self.ratio)


def default_decoder(field: Field) -> _Decoder:
    kinds = SimpleRGBImageDecoder, NDArrayDecoder, BytesDecoder, _Decoder
    return next(kind for kind in kinds if isinstance(field, kind._reads))()
