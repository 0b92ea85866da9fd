"""The user's own functions as steps: of one value, of one record, or of one batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
import torch

from tensoryard.fields import Field, Schema
from tensoryard.image import Canvas, Column
from tensoryard.runtime import while_wanted
from tensoryard.transforms._transform import Context, Transform, Value, as_tensor, decoded, stack_if_alike

Step = Transform | Callable[..., Any]
RecordMap = Callable[[dict[str, Any], np.random.Generator], Mapping[str, Any]]


@dataclass(frozen=True)
class _Function(Transform):
    function: Callable[..., Any]

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    @property
    def native(self) -> bool:
        return False


class PerSample(_Function):
    for_batches = False

    def apply(self, value: Value, context: Context) -> Column:
        samples = decoded(value, context.output)
        results = [self.function(sample) for sample in _seeded(samples, context)]
        for record, before, after in zip(context.ids, samples, results) if context.followed else ():
            if _size_of(before) != _size_of(after):
                raise ValueError(
                    f"{self.name} changed the size of record {record} from {_size_of(before)} to "
                    f"{_size_of(after)}, which the columns that follow {context.column!r} cannot see; use a "
                    "built-in transform for that, or do all of them in map"
                )
        return results


def _size_of(image: Any) -> tuple[int, ...]:
    return image.size[::-1] if isinstance(image, PIL.Image.Image) else tuple(getattr(image, "shape", ())[-2:])


@dataclass(frozen=True)
class Stack(Transform):
    """Make one tensor of a column whose samples have one shape, where the loader cannot know that in advance.

    A Python step leaves images of any size as a list, and this stacks what it returned: tensors, arrays,
    numbers, or PIL images, which become uint8 (3, H, W). Samples of one batch that differ in shape after all
    are an error that names the records. Values of other types stay a list.

    Example:
        [my_own_resize, T.Normalize(mean, std), T.Stack()]
    """

    for_batches = False

    def apply(self, value: Value, context: Context) -> Value:
        context.stacked = True
        if isinstance(value, Canvas):
            stack_if_alike(value)
            value.contiguous = False  # Stacked images are channels last.
        return list(map(as_tensor, value)) if isinstance(value, list) else value


class PerBatch(_Function):
    def apply(self, value: Mapping[str, Any], context: Context) -> Mapping[str, Any]:
        if context.seed_globals:
            next(context.draws[:1].seeding_globals())
        batch = self.function(value, context.draws.batch_generator())
        if not isinstance(batch, Mapping):
            raise TypeError(f"{self.name} must return the batch, a dict; got {type(batch).__name__}")
        return batch


@dataclass(frozen=True)
class PerRecord(_Function):
    """The loader's `map`."""

    fields: Schema  # What each column was read from.

    def apply(self, value: dict[str, Column], context: Context) -> dict[str, Column]:
        ids, records = context.ids, list[Mapping[str, Any]]()
        for row, rng in enumerate(_seeded(context.draws.generators(), context)):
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


def _seeded(samples: Any, context: Context) -> Any:
    if context.seed_globals:
        samples = (sample for sample, _ in zip(samples, context.draws.seeding_globals()))
    return while_wanted(samples)


def as_transform(step: Step, place: str, wrapper: type[_Function] = PerSample) -> Transform:
    if isinstance(step, Transform):
        return step
    if isinstance(step, type) and issubclass(step, Transform):
        raise TypeError(f"{place} holds the class {step.__name__}; call it: {step.__name__}(...)")
    if not callable(step):
        raise TypeError(f"{place} holds {step!r}, which is neither a transform nor callable")
    if wrapper is PerBatch and is_foreign(step):
        raise TypeError(
            f"{place} holds {type(step).__name__}, which is no function of (batch, rng); use the MixUp and "
            "CutMix of tensoryard.transforms"
        )
    return wrapper(step)


def is_foreign(step: Any) -> bool:
    """Whether its class is one of torchvision's or timm's."""
    return type(step).__module__.partition(".")[0] in ("torchvision", "timm")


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
    if field is not None and field.is_picture and tensors[0].ndim == 3:
        return torch.stack([tensor.permute(1, 2, 0) for tensor in tensors]).contiguous().permute(0, 3, 1, 2)
    return torch.stack(tensors)
