"""A batch: a dict of columns that knows which records it holds."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree


class Batch(dict[str, Any]):
    """A dict of columns. `ids` are the records' int64 ids, and `valid` is False where one is padding."""

    _labels: dict[str, np.ndarray]

    # Made on demand: a tensor costs as much as copying a small batch.
    @cached_property
    def ids(self) -> torch.Tensor:
        return torch.from_numpy(self._labels["ids"])

    @cached_property
    def valid(self) -> torch.Tensor:
        return torch.from_numpy(self._labels["valid"])

    def copy(self) -> Batch:
        return copy.copy(self)


def labelled(columns: Mapping[str, Any], labels: dict[str, np.ndarray]) -> Batch:
    batch = Batch(columns)
    batch._labels = labels
    return batch


def map_tensors(batch: Batch, function: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
    """A batch with `function` applied to every tensor, `ids` and `valid` included."""

    def mapped(value: Any) -> Any:
        if isinstance(value, list):
            return [mapped(item) for item in value]
        return function(value) if isinstance(value, torch.Tensor) else value

    result = labelled({name: mapped(column) for name, column in batch.items()}, batch._labels)
    result.ids, result.valid = function(batch.ids), function(batch.valid)
    return result


def _unflatten(columns: Iterable[Any], context: tuple[list[str], dict[str, Any]]) -> Batch:
    names, attributes = context
    batch = Batch(zip(names, columns))
    vars(batch).update(attributes)
    return batch


# Or torch's tree_map would take a batch for one leaf, where it looks inside a dict.
_pytree.register_pytree_node(
    Batch, lambda batch: (list(batch.values()), (list(batch), vars(batch))), _unflatten
)
