"""Columns that look like any other in the schema, and that a few records show to belong to an image."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tensoryard.fields import (
    Array,
    Boxes,
    Field,
    Image,
    InstanceMasks,
    Json,
    LazyColumn,
    ListOf,
    Rendered,
    Schema,
)
from tensoryard.format import Output
from tensoryard.transforms._boxes import BoxesOf
from tensoryard.transforms._chain import Chain
from tensoryard.transforms._columns import Columns
from tensoryard.transforms._fields import sizes_of
from tensoryard.transforms._mix import PairTransform
from tensoryard.transforms._objects import RowsOf
from tensoryard.transforms._policies import leaves_of
from tensoryard.transforms._transform import Transform

Read = Callable[[Schema], Mapping[str, LazyColumn]]  # Gives these fields of some records.


def refuse_planes_left_behind(columns: Columns, batch_steps: Sequence[Transform], read: Read) -> None:
    """An `Array` with its image's height and width in all of the records is a mask or a depth map."""
    mixed = {step.image for step in leaves_of(batch_steps) if isinstance(step, PairTransform)}
    chains = columns.chains.values()
    images = [c for c in chains if isinstance(c.stored, Image) and (c.moves or c.name in mixed)]
    unsaid = [chain for chain in chains if type(chain.stored) is Array and columns.is_unexplained(chain)]
    planes = [chain for chain in unsaid if len(chain.field.decoded_shape or ()) >= 2]
    if not images or not planes:
        return
    stored = read({chain.source: chain.stored for chain in images + planes})
    sizes = {name: sizes_of(column) for name, column in stored.items() if len(column)}
    for chain in planes if sizes else ():
        for image in images:
            if np.array_equal(sizes[chain.source], sizes[image.source]):
                raise ValueError(
                    f"{chain.name!r} has the height and width of {image.name!r}, and would stay behind when "
                    f"that is moved or mixed; give it [T.GeometryOf({image.name!r})] to follow it. If it "
                    "does not belong to the image, give it the entry [] or leave it out of fields="
                )


def refuse_unnamed_labels(columns: Columns, read: Read) -> None:
    """A column that has a row for each box in all of some records must lose rows with them."""
    chains = columns.chains.values()
    boxes = [chain for chain in chains if chain.steps and isinstance(chain.steps[0], BoxesOf)]
    if not boxes:
        return
    unexplained = [chain for chain in chains if not columns.stays(chain) and not columns.is_views(chain)]
    loose = [
        c
        for c in unexplained
        if _may_have_rows(c) and not any(isinstance(s, RowsOf | BoxesOf) for s in c.steps)
    ]
    if not loose:
        return
    stored = read({chain.source: chain.stored for chain in boxes + loose})
    lengths = {name: list(map(_length, column.decode(Output()))) for name, column in stored.items()}
    for chain in loose:
        for each in boxes:
            if lengths[chain.source] and lengths[chain.source] == lengths[each.source]:
                raise ValueError(
                    f"{chain.name!r} has a row for each box of {each.name!r}, and would keep those of boxes "
                    f"that are dropped; give {each.name!r} [T.BoxesOf({next(iter(each.leaders))!r}, "
                    f"labels=[{chain.name!r}])], or pack it as ty.Boxes(labels=). If the two are unrelated, "
                    f"give {chain.name!r} the entry []"
                )


def _may_have_rows(chain: Chain) -> bool:
    field: Field = chain.field
    is_list = isinstance(chain.stored, ListOf) and not isinstance(field, Rendered)
    is_array = isinstance(field, Array) and bool(field.shape) and not isinstance(field, Boxes)
    return is_list or is_array or isinstance(field, Json | InstanceMasks)


def _length(value: Any) -> int | None:
    if value is None:
        return 0
    return len(value) if isinstance(value, list | torch.Tensor) else None
