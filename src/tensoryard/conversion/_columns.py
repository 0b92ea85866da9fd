"""A loader's `transforms`, with other libraries' steps converted for what each column holds."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch

from tensoryard import transforms as T
from tensoryard.conversion._by_type import for_masks
from tensoryard.conversion._convert import Converted, warn_of_python
from tensoryard.conversion._images import images_in
from tensoryard.conversion._names import TO_DTYPE, flat, is_foreign, known_name, name_of
from tensoryard.conversion._python import GivingTensors
from tensoryard.conversion._stacking import has_one_size
from tensoryard.conversion._steps import OnTensors
from tensoryard.conversion._walk import ToFloats, Walk, takes_pil
from tensoryard.fields import Image, Mask, chosen_fields, images_followed
from tensoryard.table import Table

_IMAGES_LOOKED_AT = 8


def converted(
    transforms: T.ColumnTransforms | None, table: Table, fields: Iterable[str] | None = None
) -> T.ColumnTransforms | None:
    """Entries that hold only our own steps and plain functions stay as they are, and so does a mistake."""
    if not isinstance(transforms, Mapping):
        return transforms
    entries, originals = dict(transforms), {}
    for name, entry in transforms.items():
        source, given = (entry.field, entry.transforms) if isinstance(entry, T.Views) else (name, entry)
        if source in table.schema and _needs_converting(given):
            steps = _steps_for(list(_entry(given)), table, source)
            entries[name] = (
                dataclasses.replace(entry, transforms=steps) if isinstance(entry, T.Views) else steps
            )
            originals[name] = source, list(flat(given))
    for name, (source, given) in originals.items():
        _tell_masks(entries, name, given, _masks_of(source, table, fields))
    return entries


def _entry(given: Any) -> Iterator[Any]:
    """The steps of a chain, where another library's pipeline, or what `convert` made of one, is one step."""
    if isinstance(given, list | tuple | torch.nn.ModuleList) or type(given) is T.Compose:
        for step in given:
            yield from _entry(step)
    else:
        yield given


def _needs_converting(given: Any) -> bool:
    def needs(step: Any) -> bool:
        if isinstance(step, T.RandomApply | T.RandomChoice):
            return _needs_converting(step.transforms)
        if isinstance(step, T.PixelsOnly):
            return is_foreign(step.function)
        return isinstance(step, Converted | ToFloats) or is_foreign(step)

    return any(map(needs, _entry(given)))


def _steps_for(given: Sequence[Any], table: Table, source: str) -> list[T.Step]:
    field = table.schema[source]
    first = next(flat(given), None)
    if is_foreign(first) and known_name(first) not in ("Lambda", *TO_DTYPE):
        T.refuse_channels_last(field.leaf.decoded_shape or (), name_of(first))
    walk = Walk(images_in(field))
    _take(walk, given, are_pictures=isinstance(field.leaf, Image))
    explicit = [step for step in given if isinstance(step, Converted)]
    warn_of_python([name for name in walk.in_python if not any(name in each.in_python for each in explicit)])
    if walk.assumes_rgb and isinstance(field, Image) and _looks_grey(table, source):
        raise ValueError(
            f"the pipeline normalises one channel, and the images in {source!r} are grey, but {field} gives "
            'three. Begin the pipeline with Grayscale(), or pack with pixels="native"; for three channels, '
            "give Normalize three numbers"
        )
    if walk.in_python and has_one_size(list(flat(given)), own_code_sets_it=bool(explicit)):
        walk.steps.append(T.Stack())
    return walk.steps


def _take(walk: Walk, given: Sequence[Any], are_pictures: bool) -> None:
    for are_foreign, neighbours in groupby(given, is_foreign):
        if are_foreign:
            steps = list(flat(list(neighbours)))
            walk.through(steps, takes_pil(steps, False))
            continue
        for step in neighbours:
            if isinstance(step, Converted):
                walk.through(step.original, takes_pil(step.original, are_pictures))
            elif isinstance(step, T.RandomApply | T.RandomChoice) and _needs_converting(step):
                walk.ours(_policy(step, walk, are_pictures))
            elif isinstance(step, T.PixelsOnly) and is_foreign(step.function):
                steps = list(flat(step.function))
                walk.ours(T.PixelsOnly(GivingTensors(tuple(steps), takes_pil(steps, False))))
            else:
                walk.ours(step)


def _policy(policy: T.RandomApply | T.RandomChoice, walk: Walk, are_pictures: bool) -> T.Transform:
    def branch(given: Any) -> T.Compose:
        inner = Walk(walk.images, in_python=walk.in_python)
        _take(inner, list(_entry(given)), are_pictures)
        return T.Compose(inner.steps)

    branches = [policy.transforms] if isinstance(policy, T.RandomApply) else policy.transforms
    return dataclasses.replace(policy, transforms=list(map(branch, branches)))


def _looks_grey(table: Table, source: str) -> bool:
    rows = np.unique(np.linspace(0, len(table) - 1, min(len(table), _IMAGES_LOOKED_AT)).astype(int))
    images = (table[row][source] for row in rows.tolist())
    return len(rows) > 0 and all(bool((image == image[0]).all()) for image in images)


def _masks_of(source: str, table: Table, fields: Iterable[str] | None) -> list[str]:
    followed, loaded = images_followed(table.schema), chosen_fields(table.schema, fields)
    return [name for name in loaded if isinstance(loaded[name].leaf, Mask) and source in followed[name]]


def _tell_masks(entries: dict[str, Any], image: str, given: Sequence[Any], masks: Sequence[str]) -> None:
    """A fill or a dtype that the image's pipeline names for masks goes to the masks that follow it."""
    fills, dtypes = list(for_masks(given, "fill")), list(filter(None, for_masks(given, "dtype")))
    if masks and any(fill != fills[0] for fill in fills):
        raise ValueError(
            f"the pipeline fills masks with each of {fills}, and a mask has one fill; choose one"
        )
    for name in masks:
        steps = list(_entry(entries.get(name, ())))
        if name in entries and (not steps or isinstance(steps[0], T.Views | T.GeometryOf)):
            continue  # The user has said what is to happen.
        if fills and np.any(fills[0]):
            steps.insert(0, T.GeometryOf(image, fill=np.ravel(fills[0])[0].item()))
        if dtypes:
            steps.append(OnTensors(partial(torch.Tensor.to, dtype=dtypes[-1]), "ToDtype", changes_dtype=True))
        if steps:
            entries[name] = steps
