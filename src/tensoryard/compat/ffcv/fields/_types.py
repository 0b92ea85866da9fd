"""FFCV's field types: each names a field of ours, and turns a dataset's values into what that takes."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
import torch

from tensoryard import fields as ours
from tensoryard.errors import SchemaError
from tensoryard.fields import Array, Image, as_numpy
from tensoryard.image import as_file, rgb_of, rgb_of_array

_WRITE_MODES = ("raw", "jpg", "smart", "proportion")


class Field:
    """The base of the field types. Only the built-in ones can be written."""

    def _stored(self) -> ours.Field:
        raise NotImplementedError

    def _value(self, value: Any) -> Any:
        return value


def check_built_in(name: str, kind: type) -> None:
    if not issubclass(kind, Field) or kind._stored is Field._stored or hasattr(kind, "encode"):
        raise NotImplementedError(
            f"field {name!r} is a {kind.__module__}.{kind.__name__}, and only the types in "
            "tensoryard.compat.ffcv.fields are supported; store the values in a BytesField, or use "
            "ty.TableWriter, whose ty.Array takes shapes that vary"
        )


def _reshaped(value: Any, shape: tuple[int, ...]) -> Any:
    array = value if isinstance(value, torch.Tensor) else as_numpy(value)
    return array.reshape(shape) if math.prod(array.shape) == math.prod(shape) else array


class IntField(Field):
    def _stored(self) -> ours.Field:
        return Array("int64")

    def _value(self, value: Any) -> Any:
        return _reshaped(value, ())


class FloatField(IntField):
    def _stored(self) -> ours.Field:
        return Array("float64")


@dataclass
class NDArrayField(Field):
    dtype: Any
    shape: tuple[int, ...]

    def _stored(self) -> ours.Field:
        return Array(self.dtype, self.shape)

    def _value(self, value: Any) -> Any:
        return _reshaped(value, tuple(self.shape))


class TorchTensorField(NDArrayField):
    pass


class BytesField(Field):
    def _stored(self) -> ours.Field:
        return ours.Bytes()

    def _value(self, value: Any) -> Any:
        if isinstance(value, bytes | bytearray | memoryview | str):
            return value
        return Array("uint8", (None,)).to_cells(as_numpy(value).ravel())[0]


class JSONField(Field):
    def _stored(self) -> ours.Field:
        return ours.Json()

    def _value(self, value: Any) -> Any:
        return json.loads(json.dumps(value, default=ours.plain_json))  # As in FFCV, keys become text.

    @staticmethod
    def unpack(batch: np.ndarray | torch.Tensor) -> Any:
        """The values in a batch of this field, or the value in one of its rows."""
        rows = as_numpy(batch)
        values = [json.loads(row.tobytes().partition(b"\0")[0]) for row in np.atleast_2d(rows)]
        return values[0] if rows.ndim == 1 else values


@dataclass
class RGBImageField(Field):
    """Raw pixels or JPEG: "smart" compresses those over `smart_threshold` bytes, "proportion" at random."""

    write_mode: str = "raw"
    max_resolution: int | None = None
    smart_threshold: int | None = None
    jpeg_quality: int = 90
    compress_probability: float = 0.5

    def _stored(self) -> ours.Field:
        if self.write_mode not in _WRITE_MODES:
            raise SchemaError(f"write_mode must be one of {_WRITE_MODES}; got {self.write_mode!r}")
        return Image(quality=int(self.jpeg_quality))

    def _value(self, value: Any) -> np.ndarray | bytes:
        if not isinstance(value, PIL.Image.Image | np.ndarray):
            raise SchemaError(f"expected a PIL image or an (H, W, 3) array, got {type(value).__name__}")
        if isinstance(value, np.ndarray) and value.shape[2:] in ((2,), (4,)):
            raise SchemaError(
                f"expected an (H, W, 3) array, got {value.shape}; NDArrayField keeps every channel"
            )
        pixels = rgb_of_array(value) if isinstance(value, np.ndarray) else rgb_of(value)
        height, width, _ = pixels.shape
        if self.max_resolution and (scale := self.max_resolution / max(height, width)) < 1:
            size = max(1, int(width * scale)), max(1, int(height * scale))  # Rounded down, as FFCV's are.
            pixels = np.asarray(PIL.Image.fromarray(pixels).resize(size, PIL.Image.Resampling.BILINEAR))
        if self._compresses(pixels):
            return as_file(pixels, "JPEG", quality=int(self.jpeg_quality))
        return pixels

    def _compresses(self, pixels: np.ndarray) -> bool:
        if self.write_mode == "smart":
            return self.smart_threshold is not None and pixels.nbytes > self.smart_threshold
        if self.write_mode == "proportion":
            return np.random.random() < self.compress_probability  # pack seeds this for each piece.
        return self.write_mode == "jpg"
