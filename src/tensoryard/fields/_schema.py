"""A schema: named fields, as users write them and as a manifest stores them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from tensoryard.errors import Error, SchemaError
from tensoryard.fields._array import Array
from tensoryard.fields._field import Field, Strip
from tensoryard.fields._image import Image
from tensoryard.fields._mask import Mask
from tensoryard.fields._plain import Bytes, Json, Text
from tensoryard.format import INT64, RESERVED_PREFIX

Schema = dict[str, Field]

# The hidden field of a gathered table that says which sample each record belongs to.
SAMPLE_IDS = Strip(RESERVED_PREFIX + "ids", INT64, ())

_TYPES: dict[str, Any] = {kind.__name__.lower(): kind for kind in (Array, Image, Mask, Text, Bytes, Json)}


def checked_schema(schema: Mapping[str, Field]) -> Schema:
    if not isinstance(schema, Mapping) or not schema:
        raise SchemaError(f"a schema is a dict like {{'x': ty.Array('int64')}}; got {schema!r}")
    for name, field in schema.items():
        if not isinstance(name, str) or not name or name != name.encode(errors="replace").decode():
            raise SchemaError(f"a field's name must be Unicode text and not empty; got {name!r}")
        if name.startswith(RESERVED_PREFIX) or name == "__metadata__":
            raise SchemaError(f"the field name {name!r} is reserved; choose another")
        if type(field) not in _TYPES.values():
            kinds = ", ".join(f"ty.{kind.__name__}(...)" for kind in _TYPES.values())
            raise SchemaError(f"field {name!r} is {field!r}; use one of {kinds}")
    return dict(schema)


def chosen_fields(schema: Schema, names: Iterable[str] | None) -> Schema:
    names = schema if names is None else [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in names if name not in schema]:
        raise ValueError(f"the table has no field {unknown[0]!r}; its fields are {list(schema)}")
    return {name: schema[name] for name in names}


def strips_of(schema: Schema) -> list[Strip]:
    return [strip for name, field in schema.items() for strip in field.strips(name)]


def schema_to_json(schema: Schema) -> list[dict[str, Any]]:
    return [
        {"name": name, "type": type(field).__name__.lower(), **field.options()}
        for name, field in schema.items()
    ]


def schema_from_json(described: list[dict[str, Any]]) -> Schema:
    schema = {}
    for field in described:
        kind = _TYPES.get(field["type"])
        if kind is None:
            raise Error(f"field {field['name']!r} has the unknown type {field['type']!r}; upgrade tensoryard")
        known = [option.name for option in dataclasses.fields(kind) if option.name in field]
        schema[field["name"]] = kind(**{name: field[name] for name in known})
    return schema


def common_schema(ours: Schema, theirs: Schema) -> Schema | None:
    """A schema that can read the records of both, or None."""
    if schema_difference(ours, theirs, loosely=True):
        return None
    return {name: field.common_with(theirs[name]) or field for name, field in ours.items()}


def schema_difference(ours: Schema, theirs: Schema, *, loosely: bool = False) -> str | None:
    """The first difference in words, or None. The order of fields makes none.

    With `loosely`, neither do options that a common field could do without.
    """
    for name in {**ours, **theirs}:
        one, other = ours.get(name), theirs.get(name)
        if one != other and not (loosely and one and other and one.common_with(other)):
            return f"field {name!r} is {one or 'absent'} in one and {other or 'absent'} in the other"
    return None
