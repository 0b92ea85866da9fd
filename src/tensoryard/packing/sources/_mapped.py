"""A source whose records pass through the user's `map`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from tensoryard.errors import SchemaError
from tensoryard.fields import (
    SAMPLE_IDS,
    Annotation,
    Array,
    Field,
    Json,
    ListOf,
    Optional,
    Rendered,
    Schema,
    as_numpy,
    exactly_as,
    field_for_content,
    renamed,
    required,
)
from tensoryard.format import dtype_of
from tensoryard.packing.sources._datasets import seeded
from tensoryard.packing.sources._infer import SAMPLE_RECORDS, as_record, infer_schema, readable, with_names
from tensoryard.packing.sources._sink import Reading, RewritingSink, Sink, peek
from tensoryard.packing.sources._source import Choices, Source, Workers, Wrapped, chosen
from tensoryard.packing.sources._values import SCHEMA_ARGUMENT, each_value, takes_files
from tensoryard.table import Located, Record

_MOST_DROPPED_TO_INFER = 10_000
_ARRAYS = (np.ndarray, np.generic, torch.Tensor)


class Mapped(Wrapped):
    """Its pieces are numbered, to seed the random numbers that the function draws."""

    def __init__(self, inner: Source, function: Callable[[Any], Any], choices: Choices) -> None:
        super().__init__(inner, user_code=inner.about.user_code or "map")
        self._function, self._takes_all = function, choices.fields is None
        self._gets_rows = not inner.about.user_code  # Else it gets the user's own items, as they are.
        self._given = chosen(inner.infer_schema(), choices.wanted) if self._gets_rows else {}
        self._converters = {name: _converter(field, choices.in_place) for name, field in self._given.items()}

    def _inner_schema(self, schema: Schema) -> Schema:
        return self._given | {name: field for name, field in schema.items() if name == SAMPLE_IDS.name}

    def workers(self, schema: Schema) -> Workers:
        return "processes"

    def pieces(self, schema: Schema) -> Iterable[tuple[int, Any]]:
        return enumerate(self.inner.pieces(self._inner_schema(schema)))

    def first_pieces(self, schema: Schema) -> Iterable[tuple[int, Any]]:
        return enumerate(self.inner.first_pieces(self._inner_schema(schema)))

    def read(self, piece: tuple[int, Any], sink: Sink) -> None:
        number, inner_piece = piece
        reading = Reading(self._inner_schema(sink.schema), self._takes_all, True, sink.reading.seed)
        with seeded(reading.seed, number):
            self.inner.read(inner_piece, RewritingSink(sink, reading, self._mapped))

    def _mapped(self, record: Any) -> Record | None:
        sample_id = record.pop(SAMPLE_IDS.name, None) if self.about.has_ids else None
        if self._gets_rows:
            for name, convert in self._converters.items():
                if name in record:
                    record[name] = convert(record[name])
        if (result := self._function(record)) is None:
            return None
        if isinstance(result, list | Iterator):
            raise SchemaError(
                f"map returns one record, such as {{'tokens': ids}}, and not a {type(result).__name__}; to "
                "make several of one input, pass ty.pack a generator of them"
            )
        result = as_record(result)
        if sample_id is None:
            return result
        return {**result, SAMPLE_IDS.name: sample_id} if isinstance(result, Mapping) else [*result, sample_id]

    def infer_schema(self) -> Schema:
        reading = Reading({}, seed=torch.initial_seed())
        inputs = peek(self.read, self.first_pieces({}), reading, SAMPLE_RECORDS, _MOST_DROPPED_TO_INFER)
        records = list(readable(one.get for one in inputs))
        if not records:
            raise SchemaError(
                "map returned None for all the first records; if it lacks no `return`, give the schema: "
                + SCHEMA_ARGUMENT
            )
        schema = infer_schema(map(_with_files_marked, records))
        for name, field in schema.items():
            values = [with_names(record).get(name) for record in records]
            are_empty = all(isinstance(value, list) and not value for value in values)
            if are_empty and name not in self._given:
                raise SchemaError(
                    f"field {name!r} is an empty list in the first {len(records)} records of map, so give "
                    f"the schema: {SCHEMA_ARGUMENT}"
                )
            if name in self._given:
                schema[name] = self._given[name] if are_empty else _kept(field, self._given[name], values)
        return renamed(schema, {name: name for name in schema})


def _converter(field: Field, in_place: bool) -> Callable[[Any], Any]:
    """From a source's value to the plain one that `map` gets from every format."""
    if isinstance(field.leaf, Rendered) or takes_files(field):  # Pixels that are no file stay arrays.
        return lambda value: each_value(partial(_content, in_place), value, field)
    if isinstance(required(field), ListOf):
        return lambda value: each_value(_as_python, value, field)
    return _as_python


def _as_python(value: Any) -> Any:
    if type(value) is memoryview:
        return bytes(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _content(in_place: bool, file: Any) -> Any:
    """With `in_place`, bytes that `map` hands on still know where they lie."""
    if isinstance(file, str):
        with open(file, "rb") as opened:
            return Located.at(opened.read(), file) if in_place else opened.read()
    return (
        bytes(file) if isinstance(file, memoryview) or (isinstance(file, Located) and not in_place) else file
    )


def _with_files_marked(record: Record) -> Record:
    """Bytes that a field can decode are replaced by that field."""

    def marked(value: Any) -> Any:
        if isinstance(value, list) and any(isinstance(item, bytes) for item in value[:8]):
            return list(map(marked, value))
        return (isinstance(value, bytes) and field_for_content(value)) or value

    if isinstance(record, Mapping):
        return {name: marked(value) for name, value in record.items()}
    return list(map(marked, record))


def _kept(guess: Field, given: Field, values: Sequence[Any]) -> Field:
    """The source knows a field better than a few records show, if the function did not change its kind."""
    ours, theirs = required(guess), required(given)
    if all(value is None for value in values):
        return Optional(theirs)
    if takes_files(theirs) and type(ours) is type(theirs) and type(ours.leaf) is type(theirs.leaf):
        ours = theirs
    elif isinstance(theirs, Annotation) and isinstance(ours, Array | Json):
        ours = theirs  # As a plain Array, it would stop following its image.
    elif isinstance(ours, Array) and isinstance(theirs, Array) and len(ours.shape) == len(theirs.shape):
        shape = [a if b is not None else None for a, b in zip(ours.shape, theirs.shape)]
        is_same_kind = _kind(ours) == _kind(theirs) and all(map(partial(_fits, theirs), values))
        ours = Array(theirs.dtype if is_same_kind else ours.dtype, shape)
    return Optional(ours) if isinstance(guess, Optional) else ours


def _kind(field: Array) -> tuple[bool, bool, bool]:
    return field.dtype is torch.bool, field.dtype.is_floating_point, field.dtype.is_complex


def _fits(field: Array, value: Any) -> bool:
    """Whether Python numbers, which have no dtype of their own, keep their values in the field's."""
    if value is None or isinstance(value, _ARRAYS):
        return value is None
    dtype = dtype_of(field.dtype)
    with suppress(SchemaError):
        stored = as_numpy(dtype.tensor(np.array(exactly_as(value, dtype))))
        return np.array_equal(stored, value, equal_nan=field.dtype.is_floating_point)
    return False
