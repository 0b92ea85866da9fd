"""Sources whose labels are numbered as `classes=` says, or turned into their names."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from tensoryard.errors import SchemaError
from tensoryard.fields import Array, Optional, Schema, Text, required
from tensoryard.packing.sources._classes import INTEGER, class_name
from tensoryard.packing.sources._infer import with_names
from tensoryard.packing.sources._sink import Reading, RewritingSink, Sink, peek
from tensoryard.packing.sources._source import Choices, Source, Wrapped
from tensoryard.table import Record

_LABEL_FIELDS = ("label", "cls", "labels")
_MOST_NUMERALS_LISTED = 100_000


class Relabelled(Wrapped):
    def __init__(self, inner: Source, choices: Choices) -> None:
        assert choices.classes is not None
        self.inner = inner
        self._their_names = inner.about.metadata.get("classes")
        self._given = {} if inner.about.user_code else inner.infer_schema()
        self._is_numeric = choices.classes == "numeric"
        if self._is_numeric:
            self._classes = _numerals(self._their_names or ())
        elif choices.classes == "sorted":
            self._classes = sorted(self._their_names or self._all_names(choices.most_inputs))
        else:
            self._classes = list(choices.classes)
        self._numbers = {class_name(name): number for number, name in enumerate(self._classes)}
        self._has_numerals = any(map(INTEGER.fullmatch, self._numbers))
        metadata = {name: value for name, value in inner.about.metadata.items() if name != "classes"}
        if self._classes:
            metadata["classes"] = self._classes
        if "label" in metadata.get("classes_by_field", {}):
            metadata["classes_by_field"] = {**metadata["classes_by_field"], "label": self._classes}
        super().__init__(inner, metadata=metadata)

    def _all_names(self, most: int | None) -> set[str]:
        """Read the source once for its labels alone."""
        if self.inner.about.is_one_shot:
            raise ValueError("an iterable is read only once, so list the names of its classes with classes=")
        label = _label_field(self._given or self.inner.infer_schema())
        schema, names = {label: self._given[label]} if self._given else {}, set[str]()

        def note(record: Record) -> None:
            value = _plain(with_names(record).get(label))
            values = value if isinstance(value, list | tuple) else [value]
            names.update(class_name(one) for one in values if one is not None)

        def read(piece: Any, sink: Sink) -> None:
            self.inner.read(piece, RewritingSink(sink, sink.reading, note))

        reading = Reading(schema, seed=torch.initial_seed())
        peek(read, self.inner.pieces(schema), reading, None, most)  # Packing reports the bad inputs.
        return names

    def infer_schema(self) -> Schema:
        schema = self._given or self.inner.infer_schema()
        label = _label_field(schema)
        if isinstance(field := required(schema[label]), Array):
            return schema
        numbers = Array("int64", () if field == Text() else (None,))
        return {**schema, label: Optional(numbers) if isinstance(schema[label], Optional) else numbers}

    def _inner_schema(self, schema: Schema) -> Schema:
        if not schema:  # As `map` asks of the user's own items.
            return schema
        label = _label_field(schema)
        return {**schema, label: self._given.get(label, schema[label])}

    def pieces(self, schema: Schema) -> Iterable[Any]:
        return self.inner.pieces(self._inner_schema(schema))

    def first_pieces(self, schema: Schema) -> Iterable[Any]:
        return self.inner.first_pieces(self._inner_schema(schema))

    def read(self, piece: Any, sink: Sink) -> None:
        label = _label_field(sink.schema) if sink.schema else "label"
        keeps_names = label in sink.schema and required(sink.schema[label]) == Text()

        def value(old: Any) -> Any:
            number = self._number(old)
            return self._classes[number] if keeps_names and number not in (None, -1) else number

        reading = dataclasses.replace(sink.reading, schema=self._inner_schema(sink.schema))
        self.inner.read(piece, RewritingSink(sink, reading, partial(_changed, sink.schema, label, value)))

    def _number(self, label: Any) -> Any:
        if (label := _plain(label)) is None:
            return None
        if isinstance(label, list | tuple):
            return [self._number(one) for one in label]
        if isinstance(label, numbers.Integral):
            if self._their_names is not None and label == -1:  # Hugging Face's mark for "no label".
                return -1
            if self._their_names is not None and 0 <= int(label) < len(self._their_names):
                label = self._their_names[label]
            elif not self._has_numerals and 0 <= int(label) < len(self._classes):
                return label  # The labels are numbered already, and the list names them.
        name = class_name(label)
        if self._is_numeric and INTEGER.fullmatch(name):
            return int(name)
        if self._is_numeric or name not in self._numbers:
            expected = "a number" if self._is_numeric else f"among the {len(self._classes)} names"
            raise SchemaError(
                f"the label {label!r:.60} is not {expected}, as classes= has it; correct either, or leave "
                "such inputs out with on_error='skip'"
            )
        return self._numbers[name]


class LabelNames(Wrapped):
    """Gives the classes' names in place of their numbers, for a schema whose label is Text."""

    def read(self, piece: Any, sink: Sink) -> None:
        names = dict(enumerate(self.about.metadata["classes"]))

        def name_of(label: Any) -> Any:
            return names.get(label, label) if isinstance(label := _plain(label), int) else label

        self.inner.read(
            piece, RewritingSink(sink, sink.reading, partial(_changed, sink.schema, "label", name_of))
        )


def _plain(label: Any) -> Any:
    return label.tolist() if hasattr(label, "tolist") else label


def _numerals(names: Sequence[str]) -> list[str]:
    """A name for each number up to the largest of `names`, if they can be listed so."""
    by_number = {int(name): name for name in names if INTEGER.fullmatch(name)}
    if not by_number or min(by_number) < 0 or max(by_number) >= _MOST_NUMERALS_LISTED:
        return []
    return [by_number.get(number, str(number)) for number in range(max(by_number) + 1)]


def _changed(schema: Schema, name: str, change: Callable[[Any], Any], record: Record) -> Record:
    if isinstance(record, Mapping):
        return {**record, name: change(record[name])} if name in record else record
    position = list(schema or with_names(record)).index(name)
    return (*record[:position], change(record[position]), *record[position + 1 :])


def _label_field(schema: Schema) -> str:
    for name in _LABEL_FIELDS:
        if name in schema:
            return name
    raise SchemaError(
        f"classes= numbers the field 'label', and the fields are {list(schema)}; make one with map=, or for "
        "a list choose its column with ty.sources.List(label=)"
    )
