"""What a pack was asked to do."""

from __future__ import annotations

import codecs
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensoryard.errors import SchemaError
from tensoryard.fields import Field, Image, Mask, Schema, Text, checked_schema, required
from tensoryard.packing._no_copy import check_can_stay
from tensoryard.packing.engines import ENGINES, engine_named
from tensoryard.packing.sources import Choices, Source, check_no_masks, chosen, rewritten, source_of
from tensoryard.table import MODES, Table, checked_metadata

PACK_MODES = (*MODES, "resume")
CLASS_RULES = ("sorted", "numeric")
_CHOICES = {"mode": PACK_MODES, "on_error": ("raise", "skip"), "engine": ENGINES}


@dataclass
class PackOptions:
    """The arguments of `pack`, checked before any work, and those that only the command line has."""

    schema: Mapping[str, Field] | None = None
    workers: int | None = None
    mode: str = "create"
    on_error: str = "raise"
    engine: str = "local"
    progress: Callable[[int, int | None], Any] = lambda done, total: None
    fields: Any = None
    classes: Any = None
    map: Callable[[Any], Any] | None = None
    metadata: Mapping[str, Any] | None = None
    encoding: str | None = None
    version: str | int | None = None
    copy: bool = True
    field_options: Mapping[str, Any] = field(default_factory=dict)  # For every field that has such options.
    masks: Sequence[str] = ()  # The fields that are masks, whatever was inferred.
    pictures: Sequence[str] = ()  # The image fields that are no masks, however much they look like them.

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}; got {getattr(self, name)!r}")
        fewest = 0 if self.engine == "local" else 1
        if self.workers is not None and (not isinstance(self.workers, int) or self.workers < fewest):
            raise ValueError(
                f"workers must be an integer from {fewest} up on this engine; got {self.workers!r}"
            )
        engine_named(self.engine)
        if self.map is not None and not callable(self.map):
            raise TypeError(f"map is a function of one record; got {self.map!r:.60}")
        self.schema = None if self.schema is None else checked_schema(self.schema)
        self.metadata = checked_metadata(self.metadata)
        if self.fields is not None:
            self.fields = _distinct("fields", [self.fields] if isinstance(self.fields, str) else self.fields)
            if not self.map and (others := [name for name in self.schema or () if name not in self.fields]):
                raise SchemaError(f"the schema has {others}, and fields leaves them out")
        if self.classes is not None and not (isinstance(self.classes, str) and self.classes in CLASS_RULES):
            self.classes = _distinct("classes", _class_names(self.classes))
        if self.encoding is not None:
            self.encoding = _checked_encoding(self.encoding)
        if self.version is not None and type(self.version) not in (str, int):
            raise TypeError(f"version is a string or an integer; got {self.version!r:.60}")
        Image(pixels=self.field_options.get("pixels"))  # It checks that before a long listing.

    @property
    def has_whole_schema(self) -> bool:
        """Beside `fields`, a schema need only give some of their types."""
        return self.schema is not None and (bool(self.map) or set(self.fields or ()) <= set(self.schema))

    @property
    def wanted(self) -> list[str] | None:
        """The source's fields to read, if the user chose some."""
        return self.fields or (None if self.schema is None or self.map else list(self.schema))

    def open(self, given: Any, most_inputs: int | None = None) -> Source:
        label = None if self.map else (self.schema or {}).get("label")
        choices = Choices(
            fields=self.fields,
            wanted=self.wanted,
            classes=self.classes,
            keeps_names=label is not None and required(label) == Text(),
            encoding=self.encoding,
            has_map=self.map is not None,
            skips=self.on_error == "skip",
            most_inputs=most_inputs,
            in_place=not self.copy,
        )
        return rewritten(source_of(given, choices), choices, self.map)

    def inferred_schema(self, source: Source) -> Schema:
        """The source's types for the fields that the user wants."""
        return chosen(source.infer_schema(), None if self.map else self.wanted)

    def new_schema(self, source: Source) -> Schema:
        """That of a table of this source alone."""
        if self.has_whole_schema:
            return self.final_schema({})
        schema = self.final_schema(self.inferred_schema(source))
        check_no_masks(source, schema, declared=[*(self.schema or ()), *self.pictures])
        return schema

    def final_schema(self, inferred: Schema, appends: bool = False) -> Schema:
        """The inferred fields, with the user's types and image options."""
        schema = checked_schema({**inferred, **(self.schema or {})})
        for name in self.masks:
            if name not in schema:
                raise SchemaError(f"there is no field {name!r} for --mask; the fields are {list(schema)}")
            if not isinstance(schema[name].leaf, Mask):
                schema[name] = schema[name].with_leaf(Mask())
        if "max_side" in self.field_options and not appends:  # A table's images may no longer have its size.
            schema = {name: field.with_options(size=None) for name, field in schema.items()}
        schema = {name: field.with_options(**self.field_options) for name, field in schema.items()}
        if not self.copy:
            check_can_stay(schema)
        return schema

    def deciding(self) -> dict[str, Any]:
        """Those that decide the records. Listed classes are in the source's metadata."""
        options = {"on_error": self.on_error, **self.field_options}
        given = {"metadata": self.metadata or None, "encoding": self.encoding, "version": self.version}
        options |= {name: value for name, value in given.items() if value is not None}
        if not self.copy:
            options["copy"] = False
        if isinstance(self.classes, str):
            options["classes"] = self.classes
        if self.fields is not None:
            options["fields"] = self.fields
        if self.masks:
            options["masks"] = list(self.masks)
        if self.map is not None:
            options["map"] = getattr(self.map, "__name__", type(self.map).__name__)
        return options


def _checked_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, TypeError):
        raise ValueError(f"encoding is the name of one, such as 'cp1252' or 'utf-16'; got {name!r}") from None
    return codecs.lookup(name).name


def _class_names(classes: Any) -> Iterable[Any]:
    if isinstance(classes, str | os.PathLike | Mapping | set):
        raise TypeError(
            "classes is a list of names in the order of their numbers, a table, 'sorted' or 'numeric'; got "
            f"{classes!r:.60}"
        )
    if not isinstance(classes, Table):
        return classes
    if "classes" not in classes.metadata:
        raise ValueError("the table that was given as classes has none in its metadata; pass a list of names")
    return classes.metadata["classes"]


def _distinct(option: str, values: Iterable[Any]) -> list[str]:
    names = list(map(str, values))
    if not names:
        raise ValueError(f"{option} is empty; leave it out, or name some")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{option} has {name!r} {count} times")
    return names
