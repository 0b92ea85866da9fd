"""Values and names that several formats spell in the same way."""

from __future__ import annotations

import json
import re
from typing import Any

from tensoryard.errors import SchemaError

SCHEMA_ARGUMENT = "ty.pack(..., schema=)"  # In full, since the command line has no such option.
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test", "dev": "validation"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation"), "validation")


def split_of(name: str) -> str | None:
    """The split that a name like train-00001, val_images or trainLabels speaks of."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    return next((_SPLITS[word.lower()] for word in words if word.lower() in _SPLITS), None)


def parsed_json(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SchemaError(f"{text[:40]!r} is not JSON ({error})") from None


def null_error(name: str) -> SchemaError:
    return SchemaError(
        f"field {name!r} is null; fill it in, or with {SCHEMA_ARGUMENT} leave it out or make it ty.Json()"
    )
