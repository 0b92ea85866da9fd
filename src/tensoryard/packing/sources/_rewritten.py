"""Sources that change the records of another: for `map=`, `classes=` and labels as text."""

from __future__ import annotations

import io
import numbers
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from tensoryard.errors import DecodeError, SchemaError
from tensoryard.fields import SAMPLE_IDS, Array, Field, Image, Schema, Text
from tensoryard.image import identify
from tensoryard.packing.sources._classes import class_name
from tensoryard.packing.sources._datasets import seeded
from tensoryard.packing.sources._infer import SAMPLE_RECORDS, as_record, infer_schema, readable, with_names
from tensoryard.packing.sources._sink import Sink, peek
from tensoryard.packing.sources._source import Source
from tensoryard.packing.sources._values import SCHEMA_ARGUMENT
from tensoryard.table import Record

_MOST_DROPPED_TO_INFER = 10_000
_LABEL_FIELDS = ("label", "cls", "labels")


class _RewritingSink(Sink):
    def __init__(self, sink: Sink, schema: Schema, rewrite: Callable[[Any], Record | None]) -> None:
        self._sink, self.schema, self._rewrite, self.left_out = sink, schema, rewrite, sink.left_out

    def put(self, place: str, make_record: Callable[[], Any], path: str = "") -> None:
        def rewritten() -> Record | None:
            record = make_record()
            return None if record is None else self._rewrite(record)

        self._sink.put(place, rewritten, path)

    def reject(self, place: str, error: Exception) -> None:
        self._sink.reject(place, error)

    def doubt(self, field: str, text: str) -> None:
        self._sink.doubt(field, text)

    def discard(self) -> None:
        self._sink.discard()


class _Rewritten(Source):
    """Stands for `inner` in everything but its records."""

    def __init__(self, inner: Source) -> None:
        self._inner = inner
        self.files, self.inputs, self.left_out = inner.files, inner.inputs, inner.left_out
        self.format, self.is_partial, self.has_ids = inner.format, inner.is_partial, inner.has_ids
        self.seed, self.can_resume, self.is_one_shot = inner.seed, inner.can_resume, inner.is_one_shot
        self.has_exact_fingerprint, self.needs_schema = inner.has_exact_fingerprint, inner.needs_schema

    @abstractmethod
    def _inner_schema(self, schema: Schema) -> Schema: ...

    @property
    def is_fork_safe(self) -> bool:
        return self._inner.is_fork_safe

    def fingerprint(self) -> Any:
        return self._inner.fingerprint()

    def metadata(self) -> dict[str, Any]:
        return self._inner.metadata()

    def describe(self) -> dict[str, Any]:
        return self._inner.describe()

    def needs_this_process(self, schema: Schema | None) -> bool:
        return self._inner.needs_this_process(schema)

    def pieces(self, schema: Schema) -> Iterable[Any]:
        self._update_inner()
        return self._inner.pieces(self._inner_schema(schema))

    def first_pieces(self, schema: Schema) -> Iterable[Any]:
        return self._inner.first_pieces(self._inner_schema(schema))

    def _update_inner(self) -> None:
        """With `map`, the source's own schema is always an inferred one."""
        choices = self._inner.choices
        self._inner.all_fields = choices.fields is None if choices.has_map else self.all_fields
        self._inner.seed = self.seed

    def _read(self, piece: Any, sink: Sink, rewrite: Callable[[Any], Record | None]) -> None:
        self._update_inner()
        self._inner.read(piece, _RewritingSink(sink, self._inner_schema(sink.schema), rewrite))


class Mapped(_Rewritten):
    """Passes each record through the user's function. Its pieces are numbered, to seed random numbers."""

    seed: int

    def __init__(self, inner: Source, function: Callable[[Any], Any]) -> None:
        super().__init__(inner)
        self._function, self.seed = function, torch.initial_seed()
        self._given = inner.chosen_schema() if inner.needs_schema else {}
        self._file_fields = [name for name, field in self._given.items() if field.takes_files]
        self.has_exact_fingerprint = self.needs_schema = False  # Nothing tells whether a function changed.

    def _inner_schema(self, schema: Schema) -> Schema:
        return self._given | {name: field for name, field in schema.items() if name == SAMPLE_IDS.name}

    def needs_this_process(self, schema: Schema | None) -> bool:
        return schema is None and self.is_one_shot

    def pieces(self, schema: Schema) -> Iterable[tuple[int, Any]]:
        return enumerate(super().pieces(schema))

    def first_pieces(self, schema: Schema) -> Iterable[tuple[int, Any]]:
        return enumerate(super().first_pieces(schema))

    def read(self, piece: tuple[int, Any], sink: Sink) -> None:
        number, inner_piece = piece
        with seeded(self.seed, number):
            self._read(inner_piece, sink, self._mapped)

    def _mapped(self, record: Any) -> Record | None:
        for name in self._file_fields:  # The function gets the same from a disk as from S3 or a shard.
            if isinstance(record[name], str):
                with open(record[name], "rb") as file:
                    record[name] = file.read()
            elif isinstance(record[name], memoryview):
                record[name] = bytes(record[name])
        sample_id = record.pop(SAMPLE_IDS.name, None) if self.has_ids else None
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
        inputs = peek(self.read, self.first_pieces({}), {}, SAMPLE_RECORDS, _MOST_DROPPED_TO_INFER)
        records = list(readable(one.get for one in inputs))
        if not records:
            raise SchemaError(f"map dropped all the first records, so give the schema: {SCHEMA_ARGUMENT}")
        schema = infer_schema(map(_with_images_marked, records))
        for name in schema:
            if all(_is_empty_list(with_names(record).get(name)) for record in records):
                raise SchemaError(
                    f"field {name!r} is an empty list in the first {len(records)} records of map, so give "
                    f"the schema: {SCHEMA_ARGUMENT}"
                )
        return {name: _kept(field, self._given.get(name)) for name, field in schema.items()}


def _is_empty_list(value: Any) -> bool:
    return isinstance(value, list) and not value


def _with_images_marked(record: Record) -> Record:
    def marked(value: Any) -> Any:
        with suppress(DecodeError, SchemaError):
            if isinstance(value, bytes) and identify(io.BytesIO(value)):
                return Image()
        return value

    if isinstance(record, Mapping):
        return {name: marked(value) for name, value in record.items()}
    return list(map(marked, record))


def _kept(guess: Field, given: Field | None) -> Field:
    """The source knows a field better than a few records show, if the function did not change its kind."""
    if given is not None and given.takes_files and guess.takes_files:
        return given
    if isinstance(given, Array) and isinstance(guess, Array) and len(given.shape) == len(guess.shape):
        return Array(guess.dtype, [a if b is not None else None for a, b in zip(guess.shape, given.shape)])
    return guess


class Relabelled(_Rewritten):
    """Numbers the labels by the user's list of classes."""

    def __init__(self, inner: Source, classes: Sequence[str]) -> None:
        super().__init__(inner)
        self._classes = list(classes)
        self._numbers = {class_name(name): number for number, name in enumerate(classes)}
        self._has_numerals = any(name.isdigit() for name in self._numbers)
        self._their_names = inner.metadata().get("classes")
        self._given = inner.chosen_schema() if inner.needs_schema else {}

    def metadata(self) -> dict[str, Any]:
        metadata = {**self._inner.metadata(), "classes": self._classes}
        if "label" in metadata.get("classes_by_field", {}):
            metadata["classes_by_field"] = {**metadata["classes_by_field"], "label": self._classes}
        return metadata

    def infer_schema(self) -> Schema:
        schema = self._given or self._inner.chosen_schema()
        label = _label_field(schema)
        if not isinstance(schema[label], Array):
            return {**schema, label: Array("int64", () if schema[label] == Text() else (None,))}
        return schema

    def _inner_schema(self, schema: Schema) -> Schema:
        label = _label_field(schema)
        return {**schema, label: self._given.get(label, schema[label])}

    def read(self, piece: Any, sink: Sink) -> None:
        label = _label_field(sink.schema)

        def value(old: Any) -> Any:
            number = self._number(old)
            return self._classes[number] if sink.schema[label] == Text() and number != -1 else number

        self._read(piece, sink, partial(_with_changed, sink.schema, label, value))

    def _number(self, label: Any) -> Any:
        label = label.tolist() if hasattr(label, "tolist") else label
        if isinstance(label, list | tuple):
            return [self._number(one) for one in label]
        if isinstance(label, numbers.Integral):
            if self._their_names is not None and label == -1:  # Hugging Face's mark for "no label".
                return -1
            if self._their_names is not None and 0 <= int(label) < len(self._their_names):
                label = self._their_names[label]
            elif not self._has_numerals and 0 <= int(label) < len(self._classes):
                return label  # The labels are numbered already, and the list names them.
        if class_name(label) not in self._numbers:
            raise SchemaError(
                f"the label {label!r:.60} is not among the {len(self._classes)} names of classes=; add it, "
                "or leave such inputs out with on_error='skip'"
            )
        return self._numbers[class_name(label)]


class LabelNames(_Rewritten):
    """Gives the classes' names in place of their numbers, for a schema whose label is Text."""

    def _inner_schema(self, schema: Schema) -> Schema:
        return schema

    def infer_schema(self) -> Schema:
        return self._inner.chosen_schema()

    def read(self, piece: Any, sink: Sink) -> None:
        names = dict(enumerate(self.metadata()["classes"]))

        def name_of(label: Any) -> Any:
            label = label.tolist() if hasattr(label, "tolist") else label
            return names.get(label, label) if isinstance(label, int) else label

        self._read(piece, sink, partial(_with_changed, sink.schema, "label", name_of))


def _with_changed(schema: Schema, name: str, change: Callable[[Any], Any], record: Record) -> Record:
    if isinstance(record, Mapping):
        return {**record, name: change(record[name])} if name in record else record
    position = list(schema).index(name)
    return [change(value) if number == position else value for number, value in enumerate(record)]


def _label_field(schema: Schema) -> str:
    for name in _LABEL_FIELDS:
        if name in schema:
            return name
    raise SchemaError(
        f"classes= numbers the field 'label', and the fields are {list(schema)}; make one with map=, or for "
        "a list choose its column with ty.sources.List(label=)"
    )
