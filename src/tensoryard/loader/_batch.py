"""A batch: a dict of columns that knows which records it holds."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree


class Batch(dict[str, Any]):
    """A dict of columns, as a `Loader` hands it out. It is yours to keep and to change.

    Its attributes survive `copy`, `to` and pickling. Frameworks that rebuild a batch from its items lose
    them, unless the loader has `id_columns=True`.

        for batch in loader:
            batch = batch.to("cuda", non_blocking=True)
            loss = (losses(batch["image"], batch["label"]) * batch.valid).sum()
    """

    _labels: Mapping[str, np.ndarray] = {}

    # Made on demand: a tensor costs as much as copying a small batch.
    @cached_property
    def ids(self) -> torch.Tensor:
        """Each sample's record id, as int64. In a mixture they count within each source."""
        return self._label("ids")

    @cached_property
    def valid(self) -> torch.Tensor:
        """False for the samples that only pad an epoch's last step."""
        return self._label("valid")

    @cached_property
    def source(self) -> torch.Tensor:
        """In a mixture, each sample's source, by its position in the dict."""
        return self._label("source")

    def copy(self) -> Batch:
        return copy.copy(self)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Batch:
        """A batch with every tensor on `device`: at any depth of a column, and the attributes too."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"a batch moves to a device; cast a column by batch[name].to({device})")
        apart = TakenApart(self)
        return apart.rebuilt(tensor.to(device, non_blocking=non_blocking) for tensor in apart.tensors)

    def _label(self, name: str) -> torch.Tensor:
        if name in self._labels:
            return torch.from_numpy(self._labels[name])
        if self._labels:
            raise AttributeError(f"only a batch of a ty.mix has .{name}")
        if name not in self:
            raise AttributeError(
                f"this batch was rebuilt from its columns, which lost .{name}; make the loader with "
                "id_columns=True"
            )
        column: torch.Tensor = self[name]
        return column


def labelled(columns: Mapping[str, Any], labels: Mapping[str, np.ndarray]) -> Batch:
    batch = Batch(columns)
    batch._labels = labels
    return batch


def add_id_columns(batch: Batch) -> None:
    for name in batch._labels:
        if name in batch:
            raise ValueError(f"id_columns=True adds {name!r}, but the batch has such a column; rename that")
        batch[name] = getattr(batch, name)


class TakenApart:
    """A batch's tensors at any depth, and the way to put others in their places."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._trees: dict[str, tuple[list[Any], _pytree.TreeSpec]] = {}  # Of the columns that hold tensors.
        self.tensors: list[torch.Tensor] = []
        for name, column in batch.items():
            leaves, shape = _pytree.tree_flatten(column)
            if tensors := [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]:
                self._trees[name] = leaves, shape
                self.tensors += tensors
        self.tensors += [getattr(batch, name) for name in batch._labels]

    def rebuilt(self, tensors: Iterable[torch.Tensor]) -> Batch:
        batch, new = self._batch.copy(), iter(tensors)
        for name, (leaves, shape) in self._trees.items():
            replaced = [next(new) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
            batch[name] = _pytree.tree_unflatten(replaced, shape)
        for name in batch._labels:
            setattr(batch, name, next(new))
        return batch


def _unflatten(columns: Iterable[Any], context: tuple[list[str], dict[str, Any]]) -> Batch:
    names, attributes = context
    batch = Batch(zip(names, columns))
    vars(batch).update(attributes)
    return batch


# Or torch's tree_map would take a batch for one leaf, where it looks inside a dict.
_pytree.register_pytree_node(
    Batch, lambda batch: (list(batch.values()), (list(batch), vars(batch))), _unflatten
)
