"""Tensors of (..., H, W) as images for the kernels, and the way back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from tensoryard.format import address_of, host_array
from tensoryard.image._batch import ImageBatch
from tensoryard.image._render import Allocate, Column, Program
from tensoryard.image._steps import NUMBER_TYPES, Encoding


class Form(NamedTuple):
    """What a tensor has beyond its planes."""

    leading: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class TensorBatch(ImageBatch):
    """Tensors that go through the kernels as planes, and come out in their own forms."""

    forms: list[Form]  # Of each source.

    @property
    def channels(self) -> np.ndarray:
        return np.array([form.leading[-1] if form.leading else 1 for form in self.forms])

    @property
    def dtypes(self) -> set[torch.dtype]:
        return {form.dtype for form in set(self.forms)}

    @property
    def is_ragged(self) -> bool:
        return len(set(self.forms)) > 1

    @property
    def holds_whole_numbers(self) -> bool:
        return not any(dtype.is_floating_point or dtype.is_complex for dtype in self.dtypes)

    def take(self, rows: slice | np.ndarray) -> ImageBatch:
        forms = self.forms[rows] if isinstance(rows, slice) else [self.forms[row] for row in rows]
        return super().take(rows)._with(forms=forms)

    def run(self, programs: Sequence[Program], allocate: Allocate | None = None) -> list[Column]:
        return [self._in_forms(column) for column in super().run(programs, allocate)]

    def _in_forms(self, column: Column) -> Column:
        if isinstance(column, torch.Tensor):
            return _in_form(column, self.forms[0]._replace(leading=(len(column), *self.forms[0].leading)))
        views = range(len(column) // max(len(self), 1))
        return list(map(_in_form, column, [form for form in self.forms[:: self.tiles.each] for _ in views]))


def batch_of_tensors(column: Column, ids: np.ndarray) -> ImageBatch:
    """uint8 RGB becomes RGB images, and other tensors become planes."""
    stacked = isinstance(column, torch.Tensor)
    samples = list(column[:1] if stacked else column)  # One stands for all of a stack.
    for record, value in zip(ids, samples):
        if not isinstance(value, torch.Tensor) or value.ndim < 2 or 0 in value.shape[-2:]:
            got = f"shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__
            raise ValueError(f"record {record}: an image transform needs a (..., H, W) tensor; got {got}")
    forms = [Form(tuple(sample.shape[:-2]), sample.dtype, sample.device) for sample in samples]
    if set(forms) <= {Form((3,), torch.uint8, torch.device("cpu"))}:
        return ImageBatch.of_pixels([_interleaved(tensor.numpy()) for tensor in column])

    tensors = [_as_planes(each) for each in ([column] if isinstance(column, torch.Tensor) else column)]
    arrays = [np.ascontiguousarray(host_array(tensor)) for tensor in tensors]
    each = len(column) // len(arrays)
    rows = np.array(
        [
            (address_of(a), a.nbytes // each, *a.shape[-2:], 1, Encoding.RAW, math.prod(a.shape[:-2]) // each)
            for a in arrays
        ]
    ).repeat(each, 0)
    addresses = rows[:, 0] + np.arange(len(rows)) % each * rows[:, 1]
    types = [NUMBER_TYPES[tensor.dtype] for tensor in tensors]
    batch = TensorBatch.of_native(addresses, rows[:, 1], rows[:, 2:6], rows[:, 6], types, arrays)
    return batch._with(forms=forms * each)


def _interleaved(planes: np.ndarray) -> np.ndarray:
    """NumPy copies plane by plane several times as fast as it copies a transposed array."""
    pixels = planes.transpose(1, 2, 0)
    return pixels if pixels.flags.c_contiguous else np.stack(list(planes), 2)


def _as_planes(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj()).movedim(-1, -3)
    return tensor if tensor.dtype in NUMBER_TYPES else tensor.float()


def _in_form(planes: torch.Tensor, form: Form) -> torch.Tensor:
    if form.dtype.is_complex:
        planes = torch.complex(*planes.reshape(*form.leading, 2, *planes.shape[-2:]).unbind(-3))
    dtype = planes.dtype if form.dtype in NUMBER_TYPES else form.dtype
    return planes.reshape(*form.leading, *planes.shape[-2:]).to(form.device, dtype)
