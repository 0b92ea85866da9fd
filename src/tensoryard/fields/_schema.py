"""A schema: named fields, as users write them and as a manifest stores them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from tensoryard.errors import Error, SchemaError
from tensoryard.fields._array import Array
from tensoryard.fields._audio import Audio
from tensoryard.fields._boxes import Boxes, Keypoints
from tensoryard.fields._field import Field, FileField, Strip
from tensoryard.fields._frames import Frame, Frames
from tensoryard.fields._image import Image
from tensoryard.fields._instances import InstanceMasks
from tensoryard.fields._mask import Mask
from tensoryard.fields._nested import ListOf, Nested, Optional
from tensoryard.fields._plain import Bytes, Json, Text
from tensoryard.fields._video import Video
from tensoryard.format import INT64, RESERVED_PREFIX

Schema = dict[str, Field]

# The hidden field of a gathered table that says which sample each record belongs to.
SAMPLE_IDS = Strip(RESERVED_PREFIX + "ids", INT64, ())

# A class's name, in lower case, is its stored type for ever.
_KINDS: tuple[Any, ...] = (
    Array,
    Audio,
    Image,
    Video,
    Frame,
    Frames,
    Mask,
    Boxes,
    Keypoints,
    InstanceMasks,
    Text,
    Bytes,
    Json,
    Optional,
    ListOf,
)
_TYPES = {kind.__name__.lower(): kind for kind in _KINDS}
_FILE_KINDS = [kind for kind in _KINDS if issubclass(kind, FileField)]
_BY_ENDING = {ending: kind for kind in _FILE_KINDS for ending in kind.endings}
FILE_ENDINGS = tuple(sorted(_BY_ENDING))


def field_for_file(name: str) -> Field | None:
    """The field that takes files with this name's ending, if one does."""
    _, dot, ending = name.rpartition(".")
    kind = _BY_ENDING.get(dot + ending.lower())
    return kind and kind()


def field_for_content(data: bytes) -> Field | None:
    """The field that knows this file by its content, if one does."""
    return next((kind() for kind in _FILE_KINDS if kind.recognises(data)), None)


def field_for_feature(feature: str | None, described: Mapping[str, Any] | None = None) -> Field | None:
    """The field for the files of a Hugging Face feature, by its `_type` and the rest of its description."""
    return next(
        (kind.of_feature(described or {}) for kind in _FILE_KINDS if feature and kind.feature == feature),
        None,
    )


def checked_schema(schema: Mapping[str, Field]) -> Schema:
    if not isinstance(schema, Mapping) or not schema:
        raise SchemaError(f"a schema is a dict like {{'x': ty.Array('int64')}}; got {schema!r}")
    for name, field in schema.items():
        if not isinstance(name, str) or not name or name != name.encode(errors="replace").decode():
            raise SchemaError(f"a field's name must be Unicode text and not empty; got {name!r}")
        if name.startswith(RESERVED_PREFIX) or name == "__metadata__":
            raise SchemaError(f"the field name {name!r} is reserved; choose another")
        if type(field) not in _KINDS or type(field.leaf) not in _KINDS:
            kinds = ", ".join(f"ty.{kind.__name__}(...)" for kind in _KINDS if not issubclass(kind, Frame))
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
    return [{"name": name, **_to_json(field)} for name, field in schema.items()]


def _to_json(field: Field) -> dict[str, Any]:
    options = {"field": _to_json(field.field)} if isinstance(field, Nested) else field.options()
    return {"type": type(field).__name__.lower(), **options}


def schema_from_json(described: list[dict[str, Any]]) -> Schema:
    return {field["name"]: _from_json(field, field["name"]) for field in described}


def _from_json(field: dict[str, Any], name: str) -> Field:
    kind = _TYPES.get(field["type"])
    if kind is None:
        raise Error(f"field {name!r} has the unknown type {field['type']!r}; upgrade tensoryard")
    if issubclass(kind, Nested):
        return kind(_from_json(field["field"], name))
    return kind(**{each.name: field[each.name] for each in dataclasses.fields(kind) if each.name in field})


def _common_field(one: Field, other: Field) -> Field | None:
    knows_more = isinstance(other, Optional) or (isinstance(other, Frame) and type(one) is Image)
    return other.common_with(one) if knows_more else one.common_with(other)


def common_schema(ours: Schema, theirs: Schema) -> Schema | None:
    """A schema that can read the records of both, or None."""
    if schema_difference(ours, theirs, loosely=True):
        return None
    return {name: _common_field(field, theirs[name]) or field for name, field in ours.items()}


def schema_difference(ours: Schema, theirs: Schema, *, loosely: bool = False) -> str | None:
    """The first difference in words, or None. The order of fields makes none.

    With `loosely`, neither do options that a common field could do without.
    """
    for name in {**ours, **theirs}:
        one, other = ours.get(name), theirs.get(name)
        if one != other and not (loosely and one and other and _common_field(one, other)):
            return f"field {name!r} is {one or 'absent'} in one and {other or 'absent'} in the other"
    return None
