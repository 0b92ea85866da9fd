"""Stacking arrays whose shapes differ."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from tensoryard.fields import Array, exactly_as, naming
from tensoryard.format import dtype_of
from tensoryard.transforms._transform import Context, Transform, Value, decoded


@dataclass(frozen=True)
class Pad(Transform):
    """Stack variable arrays, filling the end of each dimension with `value` up to the batch's largest.

    `length` fixes the first variable dimension instead. A longer sample is an error: nothing is cut off.
    """

    length: int | None = None
    value: float = 0

    def __post_init__(self) -> None:
        if self.length is not None and (not isinstance(self.length, int | np.integer) or self.length < 0):
            raise ValueError(f"length must be None or an integer from 0 up; got {self.length!r}")

    def apply(self, value: Value, context: Context) -> torch.Tensor:
        ids, output = context.ids, context.output
        declared = context.field.shape if isinstance(context.field, Array) else ()
        axis = declared.index(None) if None in declared else 0
        tensors = [torch.as_tensor(sample) for sample in decoded(value, output)]
        if len({tensor.ndim for tensor in tensors}) > 1 or tensors[0].ndim == 0:
            raise ValueError("Pad needs arrays with one number of dimensions, and at least one")
        # An empty list has no dtype of its own.
        dtype = dtype_of(max(tensors, key=torch.Tensor.numel).dtype)
        shapes = np.array([tensor.shape for tensor in tensors])
        shape, axis = shapes.max(0).tolist(), min(axis, shapes.shape[1] - 1)
        if self.length is not None:
            if shape[axis] > self.length:
                longest = ids[shapes[:, axis].argmax()]
                raise ValueError(
                    f"record {longest} has length {shape[axis]}, too long for {self}; raise the length"
                )
            shape[axis] = self.length
        stack = output.empty((len(tensors), *shape), dtype)
        with naming(str(self)):
            stack[...] = exactly_as(self.value, dtype)
        for padded, tensor in zip(stack, tensors):
            padded[tuple(map(slice, tensor.shape))] = exactly_as(tensor, dtype)
        return dtype.tensor(stack)
