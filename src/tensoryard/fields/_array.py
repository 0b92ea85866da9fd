"""The field type for numbers and tensors."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch

from tensoryard._native import memory
from tensoryard.errors import CorruptError, SchemaError
from tensoryard.fields._field import Cells, Field, LazyColumn, Outline, Strip
from tensoryard.fields._numbers import exactly_as
from tensoryard.fields._ragged import Ragged
from tensoryard.format import INT64, RESERVED_PREFIX, DType, Output, Spans, bytes_of, dtype_of
from tensoryard.image import Column
from tensoryard.storage import Buffer

MAX_DIMENSIONS = 30
_NUMBERS_SHOWN = 8
_SMALL_BYTES = 1 << 20  # Above it, NumPy's huge pages matter more than the cost of a call.
_SIZED = str.maketrans("lL", "qQ")  # With "=", struct checks ranges, but takes a long for 4 bytes.


@dataclass(frozen=True, init=False)
class Array(Field):
    """A field of numbers or tensors. A value that would change in its dtype is refused.

    Args:
        dtype: A name, a torch dtype or a NumPy dtype.
        shape: That of one value. A None is a length that differs from record to record; a batch of such
            values is a list, where others are stacked.

    Example:
        schema = {"label": ty.Array("int64"), "tokens": ty.Array("uint16", (None,))}
    """

    dtype: torch.dtype
    shape: tuple[int | None, ...]

    def __init__(self, dtype: Any, shape: Sequence[int | None] | int = ()) -> None:
        object.__setattr__(self, "dtype", dtype_of(dtype).in_torch)
        object.__setattr__(self, "shape", _checked_shape(shape))

    def __repr__(self) -> str:
        return f"Array({self._dtype.name!r}, {self.shape})" if self.shape else f"Array({self._dtype.name!r})"

    @cached_property
    def _dtype(self) -> DType:
        return dtype_of(self.dtype)

    @cached_property
    def _fixed_shape(self) -> tuple[int, ...] | None:
        return None if None in self.shape else cast("tuple[int, ...]", self.shape)

    @property
    def decoded_shape(self) -> tuple[int | None, ...]:
        return self.shape

    @property
    def decoded_dtype(self) -> DType:
        return self._dtype

    def lengths(self, outline: Outline) -> np.ndarray | None:
        """The first dimension that varies, or else the first."""
        if self._fixed_shape is not None:
            return np.full(len(outline), self.shape[0], np.int64) if self.shape else None
        if len(self.shape) == 1:
            return outline.cell_sizes(0) // self._dtype.itemsize
        return outline.rows(1)[:, self.shape.index(None)]

    def describe(self, value: torch.Tensor) -> Any:
        if value.ndim == 0 and not value.is_complex():
            return value.item()
        first = ", ".join(map(str, value.flatten()[:_NUMBERS_SHOWN].tolist()))
        return f"{tuple(value.shape)}: {first}{', ...' if value.numel() > _NUMBERS_SHOWN else ''}"

    def options(self) -> dict[str, Any]:
        return {"dtype": self._dtype.name, "shape": self.shape}

    def strips(self, name: str) -> list[Strip]:
        data = Strip(name, self._dtype, self._fixed_shape)
        if self._fixed_shape is not None:
            return [data]
        return [data, Strip(f"{RESERVED_PREFIX}shapes/{name}", INT64, (len(self.shape),))]

    def encoder(self) -> Callable[[Any], Sequence[Buffer]]:
        dtype, shape, the_long_way = self._dtype, self._fixed_shape, self.to_cells
        if shape is None:
            return self._list_encoder() if self.shape == (None,) else the_long_way
        in_torch, size = dtype.in_torch, math.prod(shape) * dtype.itemsize
        is_complex = dtype.carrier.kind == "c"
        tensor, copy, number = torch.Tensor, memory.copy, None
        if dtype.in_numpy and shape == () and (dtype.carrier.kind in "biu" or dtype.carrier.char in "fd"):
            number = type(dtype.carrier.type().item())
            pack = struct.Struct("=" + dtype.carrier.char.translate(_SIZED)).pack

        def encode(value: Any) -> Sequence[Buffer]:
            """Take the bytes of a value that needs no conversion; with tiny records, checks are the cost."""
            kind = type(value)
            try:
                if kind is tensor and value.dtype is in_torch and value.shape == shape and value.is_cpu:
                    lazy = value.is_neg() or (is_complex and value.is_conj())
                    if not lazy and value.is_contiguous() and (address := value.data_ptr()):
                        return (copy(address, size),)
                elif kind is number:
                    return (pack(value),)
            except (RuntimeError, OverflowError, struct.error):
                pass  # The long way tells what is wrong with it.
            return the_long_way(value)

        return encode

    def _list_encoder(self) -> Callable[[Any], Sequence[Buffer]]:
        """For tokens: lists of Python integers, and flat arrays that need no conversion."""
        carrier, the_long_way = self._dtype.carrier, self.to_cells
        if not self._dtype.in_numpy or carrier.kind not in "iu":
            return the_long_way
        code, pack_length = carrier.char.translate(_SIZED), struct.Struct("=q").pack

        def encode(value: Any) -> Sequence[Buffer]:
            if type(value) is list and value and type(value[0]) is int:
                try:
                    return struct.pack(f"={len(value)}{code}", *value), pack_length(len(value))
                except (struct.error, TypeError, RuntimeError):
                    pass  # The long way converts it, or tells what is wrong with it.
            elif type(value) is np.ndarray and value.dtype == carrier and value.ndim == 1:
                return value.tobytes(), pack_length(len(value))
            return the_long_way(value)

        return encode

    def to_cells(self, value: Any) -> Sequence[Buffer]:
        array = exactly_as(value, self._dtype)
        if array.shape == self._fixed_shape:
            return (array.tobytes(),)
        shape = array.shape
        if shape == (0,) and self.shape[:1] == (None,):  # [] means "no rows", whatever a row's shape.
            shape = (0, *(length or 0 for length in self.shape[1:]))
        if len(shape) != len(self.shape) or any(a not in (None, b) for a, b in zip(self.shape, shape)):
            raise SchemaError(
                f"the shape is {shape}, and the schema says {self.shape}; write None there for a length "
                "that varies"
            )
        return array.tobytes(), np.array(shape, np.int64).tobytes()

    def encode_column(self, values: Any) -> list[Cells]:
        if isinstance(values, Ragged) and self.shape == (None, *values.values.shape[1:]):
            with suppress(SchemaError):  # Row by row, the bad one is named.
                return self._encode_ragged(values)
        is_numbers = isinstance(values, torch.Tensor | np.ndarray) and values.dtype != object
        if self._fixed_shape is None or not is_numbers:
            return super().encode_column(values)
        array = exactly_as(values, self._dtype)
        if array.shape[1:] != self._fixed_shape:
            raise SchemaError(f"the rows have shape {array.shape[1:]}, and the schema says {self.shape}")
        return [np.frombuffer(bytes_of(array), np.uint8).reshape(len(array), array.nbytes // len(array))]

    def _encode_ragged(self, column: Ragged) -> list[Cells]:
        array = exactly_as(column.joined, self._dtype)
        offsets = column.offsets.astype(np.int64) - column.offsets[0]
        shapes = np.tile(np.array(array.shape, np.int64), (len(column), 1))
        shapes[:, 0] = np.diff(offsets)
        row_bytes = math.prod(array.shape[1:]) * array.itemsize
        return [Ragged(np.frombuffer(bytes_of(array), np.uint8), offsets * row_bytes), shapes.view(np.uint8)]

    def from_cells(self, cells: Sequence[memoryview]) -> torch.Tensor:
        dtype, shape = self._dtype, self._fixed_shape
        if shape is None:
            shape = tuple(cells[1].cast("q"))
            if min(shape) < 0 or math.prod(shape) * dtype.itemsize != len(cells[0]):
                raise CorruptError(f"a stored array of {len(cells[0])} bytes claims the shape {shape}")
        return dtype.tensor(np.ndarray(shape, dtype.carrier, cells[0]).copy())

    def decoder(self, first: int) -> Callable[[Sequence[memoryview]], Any]:
        dtype, shape = self._dtype, self._fixed_shape
        if shape is None or not 0 < math.prod(shape) * dtype.itemsize < _SMALL_BYTES:
            return super().decoder(first)
        if len(shape) == 1:
            return lambda cells: torch.frombuffer(bytearray(cells[first]), dtype=dtype.in_torch)
        as_tensor = torch.from_numpy if dtype.in_numpy else dtype.tensor
        return lambda cells: as_tensor(np.ndarray(shape, dtype.carrier, bytearray(cells[first])))

    def lazy_column(self, spans: Sequence[Spans], ids: np.ndarray) -> LazyColumn:
        return (VaryingColumn if self._fixed_shape is None else _StackedColumn)(self, spans, ids)


class VaryingColumn(LazyColumn):
    """Arrays whose shapes differ. Their numbers are in `spans[0]`."""

    @property
    def dtype(self) -> DType:
        return self.field._dtype

    def shapes(self) -> np.ndarray:
        """A row for each array."""
        data, stored = self.spans
        shapes = stored.gather(np.empty((len(self), len(self.field.shape)), np.int64))
        # Floats, since a product of damaged lengths could wrap around.
        wrong = (shapes.prod(1, dtype=np.float64) * self.dtype.itemsize != data.sizes) | (shapes < 0).any(1)
        if wrong.any():
            raise CorruptError(
                f"the stored array of record {self.ids[wrong][0]} claims the shape {shapes[wrong][0]}"
            )
        return shapes


class _StackedColumn(LazyColumn):
    def decode(self, output: Output) -> Column:
        dtype = self.field._dtype
        stack = output.empty((len(self), *self.field.shape), dtype)
        return dtype.tensor(self.spans[0].gather(stack, output.threads))


def _checked_shape(shape: Any) -> tuple[int | None, ...]:
    try:
        lengths = (shape,) if isinstance(shape, int) else shape
        checked = tuple(None if length is None else operator.index(length) for length in lengths)
        if len(checked) <= MAX_DIMENSIONS and all(length is None or length >= 0 for length in checked):
            return checked
    except TypeError:
        pass
    raise SchemaError(
        f"a shape is a tuple of up to {MAX_DIMENSIONS} lengths, with None for one that varies; got {shape!r}"
    )
