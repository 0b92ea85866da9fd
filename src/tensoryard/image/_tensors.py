"""Tensors of (..., H, W) as images for the kernels, and the way back."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch

from tensoryard.format import address_of, host_array
from tensoryard.image._batch import ImageBatch
from tensoryard.image._render import Column
from tensoryard.image._steps import NUMBER_TYPES, Encoding


class Form(NamedTuple):
    """What a tensor has beyond its planes."""

    leading: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def channels(self) -> int:
        return self.leading[-1] if self.leading else 1

    @property
    def is_continuous(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex


def batch_of_tensors(column: Column, ids: np.ndarray) -> tuple[ImageBatch, list[Form]]:
    """uint8 RGB becomes RGB images. Other tensors become planes, whose forms `restored` needs."""
    stacked = isinstance(column, torch.Tensor)
    samples = list(column[:1] if stacked else column)  # One stands for all of a stack.
    for record, value in zip(ids, samples):
        if not isinstance(value, torch.Tensor) or value.ndim < 2 or 0 in value.shape[-2:]:
            got = f"shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__
            raise ValueError(f"record {record}: an image transform needs a (..., H, W) tensor; got {got}")
    forms = [Form(tuple(sample.shape[:-2]), sample.dtype, sample.device) for sample in samples]
    if set(forms) <= {Form((3,), torch.uint8, torch.device("cpu"))}:
        return ImageBatch.of_pixels([_interleaved(tensor.numpy()) for tensor in column]), []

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
    return ImageBatch.of_native(addresses, rows[:, 1], rows[:, 2:6], rows[:, 6], types, arrays), forms * each


def _interleaved(planes: np.ndarray) -> np.ndarray:
    """NumPy copies plane by plane several times as fast as it copies a transposed array."""
    pixels = planes.transpose(1, 2, 0)
    return pixels if pixels.flags.c_contiguous else np.stack(list(planes), 2)


def _as_planes(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj()).movedim(-1, -3)
    return tensor if tensor.dtype in NUMBER_TYPES else tensor.float()


def restored(column: Column, forms: list[Form]) -> Column:
    """Results of (planes, H, W), in the forms of their tensors."""
    if isinstance(column, torch.Tensor):
        return _in_form(column, forms[0]._replace(leading=(len(column), *forms[0].leading)))
    return list(map(_in_form, column, forms))


def _in_form(planes: torch.Tensor, form: Form) -> torch.Tensor:
    if form.dtype.is_complex:
        planes = torch.complex(*planes.reshape(*form.leading, 2, *planes.shape[-2:]).unbind(-3))
    dtype = planes.dtype if form.dtype in NUMBER_TYPES else form.dtype
    return planes.reshape(*form.leading, *planes.shape[-2:]).to(form.device, dtype)
