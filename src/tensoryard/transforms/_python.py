"""The user's own functions as steps: of one value, of one record, or of one batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import PIL.Image
import torch

from tensoryard.fields import Field, Schema
from tensoryard.image import Canvas, Column
from tensoryard.runtime import while_wanted
from tensoryard.transforms._draft import Draft, as_tensor, stack_if_alike
from tensoryard.transforms._fields import is_rgb
from tensoryard.transforms._held_generators import HeldGenerators
from tensoryard.transforms._transform import (
    BatchTransform,
    Collation,
    ColumnTransform,
    Context,
    Moves,
    Transform,
)

Step = Transform | Callable[..., Any]
RecordMap = Callable[[dict[str, Any], np.random.Generator], Mapping[str, Any]]


@dataclass(frozen=True)
class _Function(Transform):
    function: Callable[..., Any]
    runs_python = True

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    @cached_property
    def _held(self) -> HeldGenerators:
        return HeldGenerators(self.function)

    def _seeded(self, samples: Iterable[Any], context: Context) -> Iterator[Any]:
        """Each sample, once the generators that the function may use are seeded for it."""
        keys = context.draws.seeding_globals() if context.seed_globals else None
        for sample in while_wanted(samples):
            if keys is not None:
                self._held.seed(next(keys))
            yield sample


class PerSample(_Function, ColumnTransform):
    def apply(self, draft: Draft, context: Context) -> None:
        draft.values = [self.function(each) for each in self._seeded(draft.decoded(context.output), context)]


class PixelsOnly(PerSample):
    """A Python step that moves no pixel, such as noise or a change of colours.

    Masks, boxes and keypoints cannot see what a Python step does, so an image that they follow takes one only
    in this form. If `function` changes an image's size, that is an error.

    Example:
        [T.RandomResizedCrop(512), T.PixelsOnly(add_fog), T.Normalize(mean, std)]
    """

    moves = Moves.NEVER

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function) or isinstance(function, type):
            raise TypeError(f"PixelsOnly takes a function of one image; got {function!r}")
        if isinstance(function, Transform):
            raise TypeError(f"{function.name} is a built-in step, and needs no PixelsOnly")
        super().__init__(function)

    def __call__(self, image: Any) -> Any:
        return self.function(image)

    def apply(self, draft: Draft, context: Context) -> None:
        sizes = list(map(_size_of, draft.decoded(context.output)))
        super().apply(draft, context)
        for record, before, after in zip(context.ids, sizes, map(_size_of, draft.decoded(context.output))):
            if before != after:
                raise ValueError(
                    f"PixelsOnly({self.name}) changed the size of record {record} from {before} to {after}; "
                    "use a built-in transform for that, or move the image and its annotations in map"
                )


def _size_of(image: Any) -> tuple[int, ...]:
    return image.size[::-1] if isinstance(image, PIL.Image.Image) else tuple(getattr(image, "shape", ())[-2:])


@dataclass(frozen=True)
class Stack(Collation):
    """Make one tensor of a column whose samples have one shape, where the loader cannot know that in advance.

    A Python step leaves images of any size as a list, and this stacks what it returned: tensors, arrays,
    numbers, or PIL images, which become uint8 (3, H, W). Samples of one batch that differ in shape after all
    are an error that names the records. Values of other types stay a list.

    Example:
        [my_own_resize, T.Normalize(mean, std), T.Stack()]
    """

    def apply(self, draft: Draft, context: Context) -> None:
        draft.stacked = True
        if isinstance(draft.values, Canvas):
            stack_if_alike(draft.values)
        elif isinstance(draft.values, list):
            draft.values = list(map(as_tensor, draft.values))


class PerBatch(_Function, BatchTransform):
    def apply(self, batch: Mapping[str, Any], context: Context) -> Mapping[str, Any]:
        (batch,) = self._seeded([batch], context.at(slice(1)))
        batch = self.function(batch, context.draws.batch_generator())
        if not isinstance(batch, Mapping):
            raise TypeError(f"{self.name} must return the batch, a dict; got {type(batch).__name__}")
        return batch


@dataclass(frozen=True)
class PerRecord(_Function):
    """The loader's `map`."""

    fields: Schema  # What each column was read from.

    def apply(self, value: dict[str, Column], context: Context) -> dict[str, Column]:
        ids, records = context.ids, list[Mapping[str, Any]]()
        for row, rng in enumerate(self._seeded(context.draws.generators(), context)):
            record = self.function({name: column[row] for name, column in value.items()}, rng)
            if not isinstance(record, Mapping):
                raise TypeError(f"map must return the record, a dict; got {type(record).__name__}")
            if records and record.keys() != records[0].keys():
                raise ValueError(
                    f"map gave record {ids[0]} the keys {list(records[0])}, "
                    f"and record {ids[row]} the keys {list(record)}"
                )
            records.append(record)
        columns: dict[str, Column] = {}
        for name in records[0]:
            values = [record[name] for record in records]
            was_list = isinstance(value.get(name), list)
            columns[name] = values if was_list else collated(values, name, self.fields.get(name), ids)
        return columns


def as_transform(step: Step, place: str, wrapper: type[_Function] = PerSample) -> Transform:
    if isinstance(step, Transform):
        return step
    if isinstance(step, type) and issubclass(step, Transform):
        raise TypeError(f"{place} holds the class {step.__name__}; call it: {step.__name__}(...)")
    if not callable(step):
        raise TypeError(f"{place} holds {step!r}, which is neither a transform nor callable")
    return wrapper(step)


def collated(values: list[Any], name: str, field: Field | None, ids: np.ndarray) -> Column:
    """Stack what the user's code made of a stacked column, if that is numbers."""
    if not isinstance(values[0], torch.Tensor | np.ndarray | np.number | np.bool_ | int | float):
        return values
    tensors = [v if isinstance(v, torch.Tensor) else torch.from_numpy(np.array(v, order="C")) for v in values]
    for row, tensor in enumerate(tensors):
        if tensor.shape != tensors[0].shape:
            raise ValueError(
                f"column {name!r} is stacked, but record {ids[0]} became {tuple(tensors[0].shape)} and "
                f"record {ids[row]} {tuple(tensor.shape)}; give them one shape, or wrap each in a list"
            )
    if is_rgb(field) and tensors[0].ndim == 3:
        return torch.stack([tensor.permute(1, 2, 0) for tensor in tensors]).contiguous().permute(0, 3, 1, 2)
    return torch.stack(tensors)
