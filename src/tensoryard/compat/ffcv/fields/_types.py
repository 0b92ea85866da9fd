"""FFCV's built-in field types: each names a field of ours, and turns a dataset's values into what that takes.

The writer takes that short way. `encode` and `_of_entry` are the way through FFCV's entries, for subclasses.
"""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
import torch

from tensoryard import fields as ours
from tensoryard.compat.ffcv.fields import decoders
from tensoryard.compat.ffcv.fields.base import ARG_TYPE, Field, Malloc
from tensoryard.compat.ffcv.pipeline.operation import Operation, is_custom
from tensoryard.errors import SchemaError
from tensoryard.fields import Array, Image, as_numpy
from tensoryard.format import dtype_of
from tensoryard.image import as_file, rgb_of, rgb_of_array

_WRITE_MODES = ("raw", "jpg", "smart", "proportion")
_ARRAY_ARGUMENTS = struct.Struct("<32QQ")  # Shape, and the length of the dtype's description, which follows.
_Memory = Mapping[int, np.ndarray]


class BuiltInField(Field):
    _type_id: int  # In FFCV's own files.
    _decoder: type[Operation]
    _is_scalar = False

    def get_decoder_class(self) -> type[Operation]:
        return self._decoder

    def _stored(self) -> ours.Field:
        raise NotImplementedError

    def _value(self, value: Any) -> Any:
        raise NotImplementedError

    def _of_entry(self, entry: Any, memory: _Memory) -> Any:
        raise NotImplementedError


def _allocated(data: Any, malloc: Malloc) -> int:
    address, buffer = malloc(len(data))
    buffer[:] = np.frombuffer(data, np.uint8)
    return address


def _reshaped(value: Any, shape: tuple[int, ...]) -> Any:
    array = value if isinstance(value, torch.Tensor) else as_numpy(value)
    return array.reshape(shape) if math.prod(array.shape) == math.prod(shape) else array


class IntField(BuiltInField):
    metadata_type: np.dtype = np.dtype("<i8")
    _decoder: type[Operation] = decoders.IntDecoder
    _type_id, _is_scalar = 1, True

    def encode(self, destination: np.ndarray, field: Any, malloc: Malloc) -> None:
        (data,) = self._stored().to_cells(self._value(field))
        destination[:] = np.frombuffer(data, self.metadata_type)

    def _stored(self) -> ours.Field:
        return Array(self.metadata_type)

    def _value(self, value: Any) -> Any:
        return _reshaped(value, ())

    def _of_entry(self, entry: Any, memory: _Memory) -> Any:
        return entry


class FloatField(IntField):
    metadata_type = np.dtype("<f8")
    _type_id, _decoder = 0, decoders.FloatDecoder


@dataclass
class NDArrayField(BuiltInField):
    dtype: Any
    shape: tuple[int, ...]
    metadata_type = np.dtype("<u8")
    _type_id, _decoder = 4, decoders.NDArrayDecoder

    def encode(self, destination: np.ndarray, field: Any, malloc: Malloc) -> None:
        (data,) = self._stored().to_cells(self._value(field))
        destination[0] = _allocated(bytes(data), malloc)

    def to_binary(self) -> Any:
        dtype = json.dumps(dtype_of(self.dtype).carrier.descr).encode()
        header = _ARRAY_ARGUMENTS.pack(*self.shape, *[0] * (32 - len(self.shape)), len(dtype))
        return np.frombuffer(bytearray(header + dtype).ljust(ARG_TYPE.itemsize, b"\0"), ARG_TYPE)[0]

    @classmethod
    def from_binary(cls, binary: np.ndarray) -> Field:
        *shape, length = _ARRAY_ARGUMENTS.unpack_from(binary.tobytes())
        ((_, dtype),) = json.loads(binary[_ARRAY_ARGUMENTS.size :][:length].tobytes())
        return NDArrayField(np.dtype(dtype), tuple(np.trim_zeros(shape, "b")))

    def _stored(self) -> ours.Field:
        return Array(self.dtype, self.shape)

    def _value(self, value: Any) -> Any:
        return _reshaped(value, tuple(self.shape))

    def _of_entry(self, entry: Any, memory: _Memory) -> Any:
        dtype = dtype_of(self.dtype)
        return _reshaped(dtype.tensor(memory[int(entry)].view(dtype.carrier)), tuple(self.shape))


class TorchTensorField(NDArrayField):
    pass


class BytesField(BuiltInField):
    metadata_type = np.dtype([("ptr", "<u8"), ("size", "<u8")])
    _type_id, _decoder = 3, decoders.BytesDecoder

    def encode(self, destination: np.ndarray, field: Any, malloc: Malloc) -> None:
        (data,) = ours.Bytes().to_cells(BytesField._value(self, field))
        destination[0] = _allocated(data, malloc), len(data)

    def _stored(self) -> ours.Field:
        return ours.Bytes()

    def _value(self, value: Any) -> Any:
        if isinstance(value, bytes | bytearray | memoryview | str):
            return value
        return Array("uint8", (None,)).to_cells(as_numpy(value).ravel())[0]

    def _of_entry(self, entry: Any, memory: _Memory) -> Any:
        return memory[int(entry["ptr"])].tobytes()


class JSONField(BytesField):
    _type_id = 5

    def encode(self, destination: np.ndarray, field: Any, malloc: Malloc) -> None:
        super().encode(destination, decoders.as_bytes(self._value(field)), malloc)

    @staticmethod
    def unpack(batch: np.ndarray | torch.Tensor) -> Any:
        """The values in a batch of this field, or the value in one of its rows."""
        rows = as_numpy(batch)
        values = [json.loads(row.tobytes().partition(b"\0")[0]) for row in np.atleast_2d(rows)]
        return values[0] if rows.ndim == 1 else values

    def _stored(self) -> ours.Field:
        return ours.Json()

    def _value(self, value: Any) -> Any:
        return json.loads(json.dumps(value, default=ours.plain_json))  # As in FFCV, keys become text.

    def _of_entry(self, entry: Any, memory: _Memory) -> Any:
        return self.unpack(memory[int(entry["ptr"])])


@dataclass
class RGBImageField(BuiltInField):
    """Raw pixels or JPEG: "smart" compresses those over `smart_threshold` bytes, "proportion" at random."""

    write_mode: str = "raw"
    max_resolution: int | None = None
    smart_threshold: int | None = None
    jpeg_quality: int = 90
    compress_probability: float = 0.5
    metadata_type = np.dtype([("mode", "u1"), ("width", "<u2"), ("height", "<u2"), ("data_ptr", "<u8")])
    _type_id, _decoder = 2, decoders.SimpleRGBImageDecoder

    def encode(self, destination: np.ndarray, field: Any, malloc: Malloc) -> None:
        pixels = self._pixels(field)
        value = self._compressed(pixels)
        height, width, _ = pixels.shape
        is_raw = value is pixels  # The mode is 1 for raw pixels, and 0 for JPEG.
        destination[0] = is_raw, width, height, _allocated(pixels.tobytes() if is_raw else value, malloc)

    def _stored(self) -> ours.Field:
        if self.write_mode not in _WRITE_MODES:
            raise SchemaError(f"write_mode must be one of {_WRITE_MODES}; got {self.write_mode!r}")
        return Image(quality=int(self.jpeg_quality))

    def _value(self, value: Any) -> np.ndarray | bytes:
        return self._compressed(self._pixels(value))

    def _of_entry(self, entry: Any, memory: _Memory) -> Any:
        data = memory[int(entry["data_ptr"])]
        return data.reshape(entry["height"], entry["width"], 3) if entry["mode"] else data.tobytes()

    def _pixels(self, value: Any) -> np.ndarray:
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
        return pixels

    def _compressed(self, pixels: np.ndarray) -> np.ndarray | bytes:
        compresses = self.write_mode == "jpg"
        if self.write_mode == "smart":
            compresses = self.smart_threshold is not None and pixels.nbytes > self.smart_threshold
        if self.write_mode == "proportion":
            compresses = np.random.random() < self.compress_probability  # pack seeds this for each piece.
        return as_file(pixels, "JPEG", quality=int(self.jpeg_quality)) if compresses else pixels


def field_like(field: ours.Field) -> BuiltInField:
    """FFCV's type for a table's field. What FFCV has no type for counts as its stored bytes."""
    if isinstance(field, Array) and field.shape == ():
        return FloatField() if field.dtype.is_floating_point else IntField()
    if isinstance(field, Array) and None not in field.shape:
        dtype = dtype_of(field.dtype)
        return NDArrayField(dtype.carrier if dtype.in_numpy else field.dtype, field.shape)  # type: ignore[arg-type]
    return RGBImageField() if isinstance(field, Image) and not field.keeps_bands else BytesField()


def built_in_behind(field: Field) -> BuiltInField | None:
    """The built-in field whose entries a custom one makes, or None if it has a decoder of its own."""
    decoder = field.get_decoder_class()
    if is_custom(decoder):
        return None
    if isinstance(field, BuiltInField):
        return field
    for kind in (IntField, FloatField, BytesField, RGBImageField):
        if issubclass(decoder, kind._decoder) and field.metadata_type == kind.metadata_type:
            return kind()
    raise TypeError(
        f"{decoder.__name__} cannot read entries of {field.metadata_type}; derive {type(field).__name__} "
        "from a built-in field, or give it a decoder with its own generate_code"
    )
