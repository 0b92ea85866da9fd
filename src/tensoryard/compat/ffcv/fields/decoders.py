"""The first step of every pipeline: from a table's column to a batch in FFCV's layout."""

from __future__ import annotations

import io
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from tensoryard.compat.ffcv.pipeline.compiler import Compiler, _seed_this_thread
from tensoryard.compat.ffcv.pipeline.operation import (
    AllocationQuery,
    Operation,
    State,
    _Context,
    _ImageOperation,
)
from tensoryard.fields import Array, Bytes, Field, Image, Json
from tensoryard.image import Canvas, checked_size, identify, rgb_of
from tensoryard.transforms import Draws, RandomResizedCrop

__all__ = [
    "BytesDecoder",
    "CenterCropRGBImageDecoder",
    "FloatDecoder",
    "IntDecoder",
    "NDArrayDecoder",
    "RandomResizedCropRGBImageDecoder",
    "ResizedCropRGBImageDecoder",
    "SimpleRGBImageDecoder",
]


class _Decoder(Operation):
    _reads: Any = Field


class NDArrayDecoder(_Decoder):
    _reads = Array

    def _run(self, batch: Any, context: _Context) -> Any:
        return batch.unsqueeze(1) if isinstance(batch, torch.Tensor) and batch.ndim == 1 else batch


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

    def _run(self, batch: Any, context: _Context) -> torch.Tensor:
        rows = bytearray().join([as_bytes(value).ljust(self._width, b"\0") for value in batch])
        return torch.from_numpy(np.frombuffer(rows, np.uint8).reshape(len(batch), self._width))


class _ImageDecoder(_Decoder):
    _reads = Image

    def _run(self, batch: torch.Tensor, context: _Context) -> torch.Tensor:
        return batch.permute(0, 2, 3, 1)


class SimpleRGBImageDecoder(_ImageDecoder):
    """For images that all have one size. A Loader decodes natively, without the methods below."""

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, AllocationQuery]:
        sizes = np.unique(self.metadata[["height", "width"]]).tolist()
        if len(sizes) != 1:
            raise TypeError(f"{type(self).__name__} needs images of one size; there are {len(sizes)} sizes")
        state = replace(previous_state, jit_mode=True, shape=(*sizes[0], 3), dtype=np.dtype(np.uint8))
        return state, AllocationQuery(state.shape, state.dtype)

    def generate_code(self) -> Callable[..., np.ndarray]:
        def decode(ids: np.ndarray, images: np.ndarray, metadata: np.ndarray, memory: Any) -> np.ndarray:
            for row, entry in enumerate(metadata[ids]):
                data = self.memory_read(entry["data_ptr"], memory)
                pixels = data if entry["mode"] else rgb_of(identify(io.BytesIO(data.tobytes())))
                images[row] = pixels.reshape(entry["height"], entry["width"], 3)
            return images[: len(ids)]

        return decode


@dataclass(eq=False)
class ResizedCropRGBImageDecoder(_ImageDecoder, _ImageOperation):
    """The base of the decoders that crop, and resize to `output_size`: (height, width).

    A subclass may choose the crops: its property `get_crop_generator` is a function from an image's height
    and width, and the decoder's `scale` and `ratio`, to (top, left, height, width).
    """

    output_size: Sequence[int]

    def __init_subclass__(cls) -> None:
        if hasattr(cls, "get_crop_generator"):  # It also replaces the crops of a built-in decoder.
            cls._draw = ResizedCropRGBImageDecoder._draw  # type: ignore[method-assign]

    @property
    def size(self) -> tuple[int, int]:
        return checked_size(np.ravel(self.output_size).tolist(), "output_size")

    def _draw(self: Any, canvas: Canvas, draws: Draws) -> None:
        given = (getattr(self, name, None) for name in ("scale", "ratio"))
        scale, ratio = (np.array(each) if isinstance(each, tuple) else each for each in given)
        boxes = np.zeros((len(canvas.sizes), 4), np.int64)
        for row, (width, height) in enumerate(canvas.sizes.tolist()):
            _seed_this_thread(draws[row : row + 1])
            crop = Compiler.compile(self.get_crop_generator)
            boxes[row] = top, left, down, across = crop(height, width, scale, ratio)
            if not (0 <= top < top + down <= height and 0 <= left < left + across <= width):
                raise ValueError(f"get_crop_generator gave {boxes[row]} for an image of {height} x {width}")
        canvas.crop(boxes[:, [1, 0]], boxes[:, [3, 2]])
        canvas.resize(self.size[::-1])


@dataclass(eq=False)
class RandomResizedCropRGBImageDecoder(ResizedCropRGBImageDecoder):
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (0.75, 4 / 3)

    def _draw(self, canvas: Canvas, draws: Draws) -> None:
        RandomResizedCrop(self.size, self.scale, self.ratio).draw(canvas, draws)


@dataclass(eq=False)
class CenterCropRGBImageDecoder(ResizedCropRGBImageDecoder):
    """The central square of `ratio` times the shorter side, resized."""

    ratio: float

    def _draw(self, canvas: Canvas, draws: Draws) -> None:
        if not 0 < self.ratio <= 1:
            raise ValueError(f"ratio must be above 0 and at most 1; got {self.ratio!r}")
        sides = (self.ratio * canvas.sizes.min(1, keepdims=True)).astype(np.int64).clip(1).repeat(2, 1)
        canvas.crop((canvas.sizes - sides) // 2, sides)
        canvas.resize(self.size[::-1])
