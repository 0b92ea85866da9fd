"""Columns that look like any other in the schema, and that a few records show to be annotations or labels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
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
    ObjectAnnotation,
    Rendered,
    Schema,
)
from tensoryard.format import Output
from tensoryard.transforms._boxes import BoxesOf
from tensoryard.transforms._chain import Chain
from tensoryard.transforms._columns import Columns
from tensoryard.transforms._fields import annotation_named, integer_dtype, sizes_of
from tensoryard.transforms._mix import PairTransform
from tensoryard.transforms._objects import RowsOf
from tensoryard.transforms._pad import NotGiven, Pad
from tensoryard.transforms._policies import leaves_of
from tensoryard.transforms._transform import Transform

_IGNORED = -100
Read = Callable[[Schema], Mapping[str, LazyColumn]]  # Gives these fields of some records.


def refuse_by_records(columns: Columns, batch_steps: Sequence[Transform], read: Read) -> None:
    _json_left_behind(columns, batch_steps, read)
    _planes_left_behind(columns, batch_steps, read)
    _unnamed_labels(columns, read)
    _trained_padding(columns, read)


def _changed_images(columns: Columns, batch_steps: Sequence[Transform]) -> list[Chain]:
    mixed = {step.image for step in leaves_of(batch_steps) if isinstance(step, PairTransform)}
    return [c for c in columns.chains.values() if isinstance(c.field, Image) and (c.moves or c.name in mixed)]


def _json_left_behind(columns: Columns, batch_steps: Sequence[Transform], read: Read) -> None:
    """Hugging Face's detection datasets keep their boxes under a key, as in {"bbox": [...]}."""
    unsaid = [c for c in columns.chains.values() if isinstance(c.field, Json) and columns.is_unexplained(c)]
    if not unsaid or not (images := _changed_images(columns, batch_steps)):
        return
    stored = read({chain.source: chain.stored for chain in unsaid})
    for chain in unsaid:
        for key in filter(annotation_named, _keys_in(stored[chain.source].decode(Output()))):
            raise ValueError(
                f"{chain.name!r} holds {key!r}, which would stay behind when {images[0].name!r} is moved or "
                f"mixed; pack that as a field of its own, ty.{annotation_named(key)}(), with map=. If it is "
                f"not to follow, give {chain.name!r} the entry [] or leave it out of fields="
            )


def _keys_in(value: Any) -> Iterator[str]:
    waiting = [value]
    while waiting:
        if isinstance(each := waiting.pop(), dict):
            yield from each
            waiting += each.values()
        elif isinstance(each, list):
            waiting += each


def _planes_left_behind(columns: Columns, batch_steps: Sequence[Transform], read: Read) -> None:
    """An `Array` with its image's height and width in all of the records is a mask or a depth map."""
    chains = columns.chains.values()
    images = [chain for chain in _changed_images(columns, batch_steps) if not chain.is_nested]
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


def _trained_padding(columns: Columns, read: Read) -> None:
    """Labels beside tokens, or that hold the number which losses ignore, must not get Pad's default of 0."""
    has_tokens = not {"input_ids", "tokens"}.isdisjoint(columns.chains)
    for chain in columns.chains.values():
        is_unsaid = any(isinstance(step, Pad) and isinstance(step.value, NotGiven) for step in chain.steps)
        if not (is_unsaid and "label" in chain.name and integer_dtype(chain.field)) or chain.leaders:
            continue
        values = [] if has_tokens else read({chain.source: chain.stored})[chain.source].decode(Output())
        if has_tokens or any(
            isinstance(each, torch.Tensor) and (each.long() == _IGNORED).any() for each in values
        ):
            raise ValueError(
                f"Pad would fill {chain.name!r} with 0, which a loss takes for a real label; pass "
                f"Pad(value={_IGNORED}), which losses ignore, or Pad(value=0) if that is meant"
            )


def _unnamed_labels(columns: Columns, read: Read) -> None:
    """A column that has a row for each box in all of some records must lose rows with them."""
    chains = columns.chains.values()
    boxes = [chain for chain in chains if chain.steps and isinstance(chain.steps[0], BoxesOf)]
    # Without boxes no row is dropped, but a mosaic still joins the objects of several records.
    boxes = boxes or [c for c in chains if c.tiles > 1 and isinstance(c.field, ObjectAnnotation)]
    if not boxes:
        return
    unexplained = [chain for chain in chains if not columns.stays(chain) and not columns.is_views(chain)]
    loose = [
        c
        for c in unexplained
        if _may_have_rows(c) and c not in boxes and not any(isinstance(s, RowsOf | BoxesOf) for s in c.steps)
    ]
    if not loose:
        return
    stored = read({chain.source: chain.stored for chain in boxes + loose})
    lengths = {name: list(map(_length, column.decode(Output()))) for name, column in stored.items()}
    for chain in loose:
        for each in boxes:
            if lengths[chain.source] and lengths[chain.source] == lengths[each.source]:
                image = next(iter(each.leaders))
                raise ValueError(
                    f"{chain.name!r} has a row for each box or object of {each.name!r}, and would not keep "
                    "in step as those are dropped or joined; pack it among the labels= of a ty.Boxes, or "
                    f"give the boxes [T.BoxesOf({image!r}, labels=[{chain.name!r}])]. If the two are "
                    f"unrelated, give {chain.name!r} the entry []"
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
