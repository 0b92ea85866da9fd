"""Values, nulls and names that several formats treat in the same way."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

from tensoryard.errors import SchemaError
from tensoryard.fields import Field, FileField, Json, ListOf, Optional, Schema, required

SCHEMA_ARGUMENT = "ty.pack(..., schema=)"  # In full, since the command line has no such option.
_AS_OPTIONAL = f"make it a ty.Optional(...) with {SCHEMA_ARGUMENT}"
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test", "dev": "validation"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation"), "validation")


def split_of(name: str) -> str | None:
    """The split that a name like train-00001, val_images or trainLabels speaks of."""
    return next((_SPLITS[word] for word in _words(name) if word in _SPLITS), None)


def is_other_split(name: str, other: str) -> bool:
    """As seg_train is to seg_test, or Training to PublicTest."""
    rests = without_split(name), without_split(other)
    return split_of(other) not in (None, split_of(name)) and (rests[0] == rests[1] or not rests[1])


def without_split(name: str) -> tuple[str, ...]:
    """The words that a name shares with those of the other splits."""
    return tuple(word for word in _words(name) if word not in _SPLITS)


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]


def parsed_json(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SchemaError(f"{text[:40]!r} is not JSON ({error})") from None


def without_nan(value: Any) -> Any:
    """JSON has no NaN or infinity. Python writes them all the same, and a Json field gets None for them."""
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def null_error(name: str) -> SchemaError:
    return SchemaError(f"field {name!r} is null; fill it in, leave it out with fields=, or {_AS_OPTIONAL}")


def check_fields(present: Iterable[str], schema: Schema, all_fields: bool = False) -> None:
    """Refuse an input that lacks a field of the schema or, with `all_fields`, has another."""
    present = list(present)
    for name, field in schema.items():
        if name not in present and not isinstance(field, Optional):
            raise SchemaError(f"field {name!r} is missing from {present}; if it may be, {_AS_OPTIONAL}")
    if all_fields and (extra := [name for name in present if name not in schema]):
        raise SchemaError(
            f"field {extra[0]!r} is here and not in the inputs that the schema was inferred from; leave it "
            f"out with fields=, or {_AS_OPTIONAL}"
        )


def nullable(field: Field) -> Field:
    return field if isinstance(field, Optional | Json) else Optional(field)


def takes_files(field: Field) -> bool:
    return isinstance(field.leaf, FileField)


def each_value(function: Callable[[Any], Any], value: Any, field: Field) -> Any:
    """`value` with `function` applied inside the field's Optional and ListOf."""
    field = required(field)
    if value is None:
        return None
    if isinstance(field, ListOf) and isinstance(value, list):
        return [each_value(function, item, field.field) for item in value]
    return function(value)
