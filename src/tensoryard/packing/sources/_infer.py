"""Guessing a schema from a sample of records."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import PIL.Image
import torch

from tensoryard.errors import SchemaError
from tensoryard.fields import Array, Bytes, Field, Image, Json, Schema, Text, as_numpy, naming
from tensoryard.packing.sources._values import SCHEMA_ARGUMENT
from tensoryard.table import Record

SAMPLE_RECORDS = 64
_EMPTY_LIST = Array("float64", (0,))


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


def infer_schema(records: Iterable[Record]) -> Schema:
    """The schema that most of `records` fit; the others are for packing to refuse by name."""
    guesses: dict[Any, list[dict[Any, Field | None]]] = defaultdict(list)
    for record in records:
        values = record if isinstance(record, Mapping) else dict(enumerate(record))
        guesses[frozenset(values)].append({key: guess_field(key, value) for key, value in values.items()})
    if not guesses:
        raise SchemaError(f"the source has no records to infer a schema from; use {SCHEMA_ARGUMENT}")
    alike = max(guesses.values(), key=len)
    fields = {key: merged_field([guess[key] for guess in alike]) for key in alike[0]}
    if list(fields) != list(range(len(fields))):
        return fields
    return dict(zip(_names_for(list(fields.values())), fields.values()))


def with_names(record: Record) -> Mapping[str, Any]:
    if isinstance(record, Mapping):
        return record
    first = Image() if record and isinstance(record[0], PIL.Image.Image | os.PathLike) else Json()
    return dict(zip(_names_for([first] * len(record)), record))


def _names_for(fields: Sequence[Field]) -> list[str]:
    first = "image" if fields and fields[0].is_picture else "data"
    return [first, "label"][: len(fields)] if len(fields) <= 2 else [f"field{n}" for n in range(len(fields))]


def guess_field(key: Any, value: Any) -> Field | None:
    if value is None or isinstance(value, Field):  # A source that knows a value's type gives that.
        return value
    if isinstance(value, PIL.Image.Image | os.PathLike):
        return Image()
    if isinstance(value, str):
        return Text()
    if isinstance(value, bytes | bytearray | memoryview):
        return Bytes()
    if isinstance(value, Mapping):
        return Json()
    if isinstance(value, list | tuple):
        try:
            value = as_numpy(value)
        except SchemaError:
            return Json()
        if value.shape == (0,):
            return _EMPTY_LIST
    with naming(f"field {key!r}"):
        array = value if isinstance(value, torch.Tensor | np.ndarray) else as_numpy(value)
        return Array(array.dtype, array.shape)


def _commonest(values: Iterable[Any]) -> Any:
    return Counter(values).most_common(1)[0][0]


def merged_field(guesses: Sequence[Field | None]) -> Field:
    telling = [guess for guess in guesses if guess is not None and guess is not _EMPTY_LIST]
    if not telling or Json() in telling:
        return Json()
    if (kind := _commonest(map(type, telling))) is not Array:
        return kind()
    arrays = [guess for guess in telling if isinstance(guess, Array)]
    dimensions = _commonest(len(array.shape) for array in arrays)
    arrays = [array for array in arrays if len(array.shape) == dimensions]
    shape = [lengths[0] if len(set(lengths)) == 1 else None for lengths in zip(*(a.shape for a in arrays))]
    if shape and any(guess is _EMPTY_LIST for guess in guesses):
        shape[0] = None
    dtypes = [array.dtype for array in arrays]
    try:
        return Array(reduce(torch.promote_types, dict.fromkeys(dtypes)), shape)
    except RuntimeError:  # torch promotes neither wide unsigned types nor float8.
        return Array(_commonest(dtypes), shape)
