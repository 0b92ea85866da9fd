"""Guessing a schema from a sample of records."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np
import PIL.Image
import torch

from tensoryard.errors import SchemaError
from tensoryard.fields import (
    Array,
    Boxes,
    Bytes,
    CodedFrame,
    Field,
    FileField,
    Frame,
    Image,
    InstanceMasks,
    Json,
    ListOf,
    Mask,
    Optional,
    Schema,
    Text,
    as_numpy,
    field_for_file,
    naming,
    required,
)
from tensoryard.packing.sources._media import usual_name
from tensoryard.packing.sources._values import SCHEMA_ARGUMENT, nullable
from tensoryard.table import Record

SAMPLE_RECORDS = 64
UNKNOWN = Array("float64", (0,))  # The guess for an empty list, or another value that shows no type.
_NOT_JSON = (Field, PIL.Image.Image, os.PathLike, bytes, bytearray, memoryview, np.ndarray, torch.Tensor)


def as_record(item: Any) -> Record:
    """A dataset's item as a record: a bare value is a record of one field."""
    if isinstance(item, tuple) and hasattr(item, "_asdict"):
        return item._asdict()
    return item if isinstance(item, Mapping | tuple | list) else (item,)


def readable(attempts: Iterable[Callable[[], Record]]) -> Iterator[Record]:
    """The records that can be made. Packing reports the others, unless there is nothing else."""
    first_error, any_made = None, False
    for make_record in attempts:
        try:
            record = make_record()
        except Exception as error:
            first_error = first_error or error
        else:
            any_made = True
            yield record
    if first_error is not None and not any_made:
        raise first_error


def infer_schema(records: Iterable[Record], keys_may_lack: bool = True) -> Schema:
    """The schema that most of `records` fit; the others are for packing to refuse by name.

    A key that only some records have is Optional, unless they have nothing in common with the usual ones.
    """
    guesses: list[dict[Any, Field | None]] = []
    for record in records:
        values = record if isinstance(record, Mapping) else dict(enumerate(record))
        guesses.append({key: guess_field(key, value) for key, value in values.items()})
    if not guesses:
        raise SchemaError(f"the source has no records to infer a schema from; use {SCHEMA_ARGUMENT}")
    usual = _commonest(map(frozenset, guesses))
    alike = [guess for guess in guesses if guess.keys() == usual]
    are_tuples = list(alike[0]) == list(range(len(usual)))
    if keys_may_lack and not are_tuples:
        alike += [guess for guess in guesses if guess.keys() != usual and guess.keys() & usual]
    fields = {}
    for key in dict.fromkeys(chain.from_iterable(alike)):
        field = merged_field([guess[key] for guess in alike if key in guess])
        fields[key] = field if all(key in guess for guess in alike) else Optional(required(field))
    return dict(zip(_names_for(list(fields.values())), fields.values())) if are_tuples else fields


def with_names(record: Record) -> Mapping[str, Any]:
    if isinstance(record, Mapping):
        return record
    first = Image() if record and isinstance(record[0], PIL.Image.Image | os.PathLike) else Json()
    return dict(zip(_names_for([first] * len(record)), record))


def _names_for(fields: Sequence[Field]) -> list[str]:
    first = (
        usual_name(required(fields[0])) if fields and isinstance(required(fields[0]), FileField) else "data"
    )
    return [first, "label"][: len(fields)] if len(fields) <= 2 else [f"field{n}" for n in range(len(fields))]


def guess_field(key: Any, value: Any) -> Field | None:
    """None for a null. A source that knows a value's type may give that in its place."""
    if value is None or isinstance(value, Field):
        return value
    if isinstance(value, os.PathLike):
        return field_for_file(os.fsdecode(value)) or Image()
    if isinstance(value, PIL.Image.Image):
        return Image()
    if isinstance(value, CodedFrame):
        return Frame()
    if isinstance(value, str):
        return Text()
    if isinstance(value, bytes | bytearray | memoryview):
        return Bytes()
    if isinstance(value, Mapping):
        return Json()
    if isinstance(value, list | tuple):
        if value and isinstance(value[0], PIL.Image.Image):  # NumPy would take them for pixels.
            return _list_field(key, value)
        try:
            value = as_numpy(value)
        except SchemaError:
            return _list_field(key, value)
        if value.shape == (0,):
            return UNKNOWN
    with naming(f"field {key!r}"):
        if is_tv_tensor(value) and (annotation := _annotation_of(value)):
            return annotation
        array = value if isinstance(value, torch.Tensor | np.ndarray) else as_numpy(value)
        return Array(array.dtype, array.shape)


def is_tv_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and type(value).__module__.startswith("torchvision.tv_tensors")


def _annotation_of(value: Any) -> Field | None:
    """torchvision's types say what they are. As plain arrays they would stay behind when the image moves."""
    if type(value).__name__ == "BoundingBoxes":
        return Boxes(value.format.name.lower())
    if type(value).__name__ == "KeyPoints":
        raise SchemaError(
            "torchvision's KeyPoints say neither what is visible nor which points a flip swaps; give them as "
            "(objects, points, 3) with ty.Keypoints(flip_pairs=...) in schema=, or ty.Array there if they "
            "stay"
        )
    if type(value).__name__ != "Mask":
        return None
    if value.ndim == 2 or (value.ndim == 3 and len(value) == 1 and value.dtype != torch.bool):
        return Mask("uint8" if value.dtype == torch.bool else value.dtype)
    return InstanceMasks()


def _list_field(key: Any, items: Sequence[Any]) -> Field:
    """For a list that no array can hold."""
    if any(isinstance(item, _NOT_JSON) for item in items):
        return ListOf(merged_field([guess_field(key, item) for item in items]))
    return Json()


def _commonest(values: Iterable[Any]) -> Any:
    return Counter(values).most_common(1)[0][0]


def merged_field(guesses: Sequence[Field | None]) -> Field:
    """The field for values of all these guesses, or else of most."""
    field = _merged([required(guess) for guess in guesses if guess is not None])
    has_nulls = any(guess is None or isinstance(guess, Optional) for guess in guesses)
    if Optional(Json()) in guesses:  # Unlike Json, it may be absent.
        return Optional(field)
    return nullable(field) if has_nulls else field


def _merged(guesses: Sequence[Field]) -> Field:
    known = [guess for guess in guesses if guess is not UNKNOWN]
    if items := [guess.field for guess in known if isinstance(guess, ListOf)]:
        # Arrays in a list look like one array where they happen to have one shape.
        stacks = [guess for guess in known if isinstance(guess, Array) and guess.shape]
        return ListOf(merged_field(items + [Array(stack.dtype, stack.shape[1:]) for stack in stacks]))
    if not known or Json() in known:
        return Json()
    if InstanceMasks() in known:  # The masks of one object look like a Mask.
        return InstanceMasks()
    if (kind := _commonest(map(type, known))) is not Array:
        return next(guess for guess in known if type(guess) is kind)
    arrays = [guess for guess in known if isinstance(guess, Array)]
    dimensions = _commonest(len(array.shape) for array in arrays)
    arrays = [array for array in arrays if len(array.shape) == dimensions]
    shape = [lengths[0] if len(set(lengths)) == 1 else None for lengths in zip(*(a.shape for a in arrays))]
    if shape and any(guess is UNKNOWN for guess in guesses):
        shape[0] = None
    dtypes = [array.dtype for array in arrays]
    try:
        return Array(reduce(torch.promote_types, dict.fromkeys(dtypes)), shape)
    except RuntimeError:  # torch promotes neither wide unsigned types nor float8.
        return Array(_commonest(dtypes), shape)
