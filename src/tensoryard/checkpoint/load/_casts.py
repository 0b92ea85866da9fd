"""The conversions between floating-point dtypes that would change a model."""

from __future__ import annotations

import math
from functools import cache

import torch

from tensoryard.checkpoint._index import Index


@cache
def limit_for(source: torch.dtype, target: torch.dtype) -> float | None:
    """The largest magnitude that a conversion keeps, or None if it only rounds."""
    if not (source.is_floating_point and target.is_floating_point):
        return None
    limit = torch.finfo(target).max
    return limit if 2 * limit < torch.finfo(source).max else None


def beyond(values: torch.Tensor, limit: float) -> float | None:
    """A finite value whose magnitude is over `limit`. Infinite ones, as in masks, are meant."""
    values = values.float() if values.element_size() == 1 else values
    if all(abs(extreme.item()) <= limit for extreme in values.aminmax()):
        return None
    largest = values.nan_to_num(0, 0, 0).abs().max().item()
    return largest if limit < largest < math.inf else None


def scale_beside(index: Index, tensor: int) -> str | None:
    """The name of a scale that is stored beside a float8 tensor, which means nothing without it."""
    dtype = index.layout.tensors[tensor].dtype
    if dtype.itemsize > 1 or not dtype.in_torch.is_floating_point:
        return None
    scales = index.layout.scales
    return next((scales[source] for source in index.stored_sources(tensor) if source in scales), None)
