"""Stacking arrays whose shapes differ."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from tensoryard._native import memory, text
from tensoryard.fields import Field, Image, Mask, VaryingColumn, exactly_as, naming
from tensoryard.format import INT64, UINT8, DType, Output, address_of, dtype_of, host_array
from tensoryard.image import Canvas
from tensoryard.transforms._draft import Batches, Draft
from tensoryard.transforms._rows import Rows
from tensoryard.transforms._transform import Collation, ColumnTransform, Context, Recording


class NotGiven(int):
    """The default of 0, which can be told from a 0 that was asked for."""


_NOT_GIVEN = NotGiven()


class _Arrays(NamedTuple):
    """Contiguous arrays of one dtype in memory."""

    addresses: np.ndarray
    shapes: np.ndarray
    dtype: DType
    owner: Any

    def samples(self) -> Iterator[np.ndarray]:
        for address, shape in zip(self.addresses.tolist(), self.shapes.tolist()):
            data = memory.view(address, math.prod(shape) * self.dtype.itemsize)
            yield np.frombuffer(data, self.dtype.carrier).reshape(shape)


@dataclasses.dataclass(frozen=True)
class Pad(Collation):
    """Stack variable arrays, filling each dimension with `value` up to the largest in this rank's batch.

    The other arguments concern the first variable dimension. Images and masks are padded at the bottom and
    the right, and their `mask` is (batch, height, width).

    Args:
        length: Pad it to this length. A longer sample is an error, unless `truncate` is set.
        value: What to fill with. The labels of tokens must say it, since 0 would be trained on.
        mask: The name of an int64 column to add, (batch, length): 1 where a sample is real, 0 on padding.
        side: "right" pads at the end, and "left" at the start, as generation needs.
        truncate: Keep only the first `length` entries of a longer sample.
        dtype: Convert the result, such as uint16 tokens to "int64". A number that would change is an error.

    Example:
        ty.Loader(table, 32, transforms={"tokens": [T.Pad(mask="attention_mask", dtype="int64")]})
    """

    length: int | None = None
    value: float = _NOT_GIVEN
    _: dataclasses.KW_ONLY
    mask: str | None = None
    side: Literal["right", "left"] = "right"
    truncate: bool = False
    dtype: Any = None
    pads = True

    def __post_init__(self) -> None:
        if self.length is not None and (not isinstance(self.length, int | np.integer) or self.length < 0):
            raise ValueError(f"length must be None or an integer from 0 up; got {self.length!r}")
        if self.value is None:
            raise ValueError("value must be a number, not None; with no pad token, pad with the eos token")
        if self.mask is not None and not (isinstance(self.mask, str) and self.mask):
            raise ValueError(f"mask is the name of a column to add, like 'attention_mask'; got {self.mask!r}")
        if self.side not in ("right", "left"):
            raise ValueError(f"side must be 'right' or 'left'; got {self.side!r}")
        if self.truncate and self.length is None:
            raise ValueError("truncate=True needs a length to cut to")
        if self.dtype is not None:
            self._filling(dtype_of(self.dtype))

    def __repr__(self) -> str:
        options = [o for o in dataclasses.fields(self) if not o.kw_only or getattr(self, o.name) != o.default]
        return f"Pad({', '.join(f'{option.name}={getattr(self, option.name)!r}' for option in options)})"

    @property
    def added_columns(self) -> Sequence[str]:
        return () if self.mask is None else (self.mask,)

    def check(self, field: Field, earlier: Sequence[ColumnTransform]) -> None:
        # A Python step may turn an image into anything, so after one, `apply` has to look.
        recorded = any(isinstance(step, Recording) and not step.makes_floats for step in earlier)
        if (isinstance(field, Image | Mask) or recorded) and not any(step.runs_python for step in earlier):
            self._check_for_images()

    def _check_for_images(self) -> None:
        if self.length is not None or self.side != "right":
            raise ValueError(
                f"{self} would pad only the first dimension of an image; for a border around it, use "
                "RandomCrop(size, padding=)"
            )

    def apply(self, draft: Draft, context: Context) -> None:
        has_pixels = draft.field and isinstance(draft.field.per_frame, Image | Mask)
        if isinstance(draft.values, Canvas) and has_pixels and self.dtype is None:
            self._pad_canvas(draft, draft.values, context)
            return
        arrays, field = _arrays_of(draft, context.output), draft.field
        is_image = isinstance(field, Image | Mask) and arrays.shapes.shape[1] == len(field.decoded_shape)
        is_image |= bool(field and field.needs_clip and draft.canvases) and arrays.shapes.shape[1] == 4
        if is_image:
            self._check_for_images()
            draft.padded = int(arrays.shapes[:, -1].max()), int(arrays.shapes[:, -2].max())
        if self.dtype is not None:
            with naming(str(self)):
                arrays = _converted(arrays, dtype_of(self.dtype))
        declared = field.decoded_shape if field and not isinstance(field, Image) else None
        axis = min(declared.index(None) if declared and None in declared else 0, arrays.shapes.shape[1] - 1)
        lengths = arrays.shapes[:, axis]
        # Many batches are padded at once, each to its own shape: Python's cost is for each call.
        starts = np.arange(0, len(lengths), context.batch_size or len(lengths))
        shapes = np.column_stack(
            [np.diff(starts, append=len(lengths)), np.maximum.reduceat(arrays.shapes, starts)]
        )
        if self.length is not None:
            if lengths.max() > self.length and not self.truncate:
                raise ValueError(
                    f"record {context.ids[lengths.argmax()]} has length {lengths.max()}, too long for {self}"
                    "; raise the length, or pass truncate=True"
                )
            shapes[:, 1 + axis] = self.length
        stacks = self._stacks(arrays, axis, shapes, self._filling(arrays.dtype), context.output)
        if self.mask is not None and is_image:
            draft.added[self.mask] = _real_pixels(arrays.shapes[:, :-3:-1], context.output)
        elif self.mask is not None:
            ones = np.ones(shapes[:, 1 + axis].max(), np.int64)
            real = _Arrays(np.full(len(lengths), address_of(ones)), lengths[:, None], INT64, ones)
            masks = self._stacks(real, 0, shapes[:, [0, 1 + axis]], 0, context.output)
            draft.added[self.mask] = Batches(masks) if context.batch_size else masks[0]
        draft.values = Batches(stacks) if context.batch_size else stacks[0]

    def _pad_canvas(self, draft: Draft, canvas: Canvas, context: Context) -> None:
        """Have the kernels write each image straight into its place."""
        self._check_for_images()
        if canvas.is_rgb:
            self._filling(UINT8)
        if self.mask is not None:
            draft.added[self.mask] = _real_pixels(canvas.sizes, context.output)
        draft.padded = int(canvas.sizes[:, 0].max()), int(canvas.sizes[:, 1].max())
        canvas.pad_output(draft.padded, self.value)

    def _filling(self, dtype: DType) -> np.ndarray:
        with naming(f"the value of {self}, whose dtype= can widen the result"):
            return exactly_as(self.value, dtype)

    def _stacks(
        self, arrays: _Arrays, axis: int, shapes: np.ndarray, filling: Any, output: Output
    ) -> list[torch.Tensor]:
        """A tensor for each row of `shapes`, which starts with the number of samples in it."""
        dtype, left, stops = arrays.dtype, self.side == "left", np.cumsum(shapes.prod(1)).tolist()
        flat = output.empty((stops[-1],), dtype)
        stacks = [
            flat[start:stop].reshape(shape) for start, stop, shape in zip([0, *stops], stops, shapes.tolist())
        ]
        padded = np.repeat(shapes[:, 1:], shapes[:, 0], axis=0)
        kept = np.minimum(arrays.shapes, padded)
        if axis == 0 and (kept[:, 1:] == padded[:, 1:]).all():  # Each sample is one stretch of its row.
            sizes, widths = kept.prod(1) * dtype.itemsize, padded.prod(1) * dtype.itemsize
            padding = np.full(widths.max() // dtype.itemsize, filling, dtype.carrier).view(np.uint8)
            text.pad_rows(arrays.addresses, sizes, widths, padding, left, flat.view(np.uint8))
        else:
            flat[...] = filling
            for row, sample, shape in zip(chain.from_iterable(stacks), arrays.samples(), kept.tolist()):
                corner = list(map(slice, shape))
                sample = sample[tuple(corner)]
                if left:
                    corner[axis] = slice(row.shape[axis] - shape[axis], None)
                row[tuple(corner)] = sample
        return list(map(dtype.tensor, stacks))


def _converted(arrays: _Arrays, dtype: DType) -> _Arrays:
    counts, old = arrays.shapes.prod(1), arrays.dtype
    joined, sizes = np.empty(counts.sum(), old.carrier), counts * old.itemsize
    text.pad_rows(arrays.addresses, sizes, sizes, np.empty(0, np.uint8), False, joined.view(np.uint8))
    joined = exactly_as(old.tensor(joined), dtype)
    addresses = address_of(joined) + (np.cumsum(counts) - counts) * dtype.itemsize
    return _Arrays(addresses, arrays.shapes, dtype, joined)


def _real_pixels(sizes: np.ndarray, output: Output) -> torch.Tensor:
    """(B, H, W): 1 within each (width, height), and 0 in the padding."""
    across, down = ((np.arange(sides.max()) < sides[:, None]).astype(np.int64) for sides in sizes.T)
    mask = output.empty((len(sizes), down.shape[1], across.shape[1]), INT64)
    return torch.from_numpy(np.multiply(down[:, :, None], across[:, None], out=mask))


def _arrays_of(draft: Draft, output: Output) -> _Arrays:
    value = draft.values
    if isinstance(value, Rows):
        dtype, joined = dtype_of(value.values.dtype), np.ascontiguousarray(host_array(value.values))
        shapes = np.tile(joined.shape, (len(value.counts), 1))
        shapes[:, 0] = value.counts
        sizes = shapes.prod(1) * dtype.itemsize
        return _Arrays(address_of(joined) + sizes.cumsum() - sizes, shapes, dtype, joined)
    if isinstance(value, VaryingColumn):  # Straight from the stored bytes, with no tensor for each sample.
        return _Arrays(value.spans[0].addresses, value.shapes(), value.dtype, value)
    tensors = [torch.as_tensor(sample) for sample in draft.decoded(output)]
    if len({tensor.ndim for tensor in tensors}) > 1 or tensors[0].ndim == 0:
        raise ValueError("Pad needs arrays with one number of dimensions, and at least one")
    dtype = dtype_of(max(tensors, key=torch.Tensor.numel).dtype)  # An empty list has no dtype of its own.
    arrays = [np.ascontiguousarray(exactly_as(tensor, dtype)) for tensor in tensors]
    addresses = np.array([address_of(array) for array in arrays], np.int64)
    return _Arrays(addresses, np.array([array.shape for array in arrays], np.int64), dtype, arrays)
