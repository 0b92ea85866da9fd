"""Values and names that several formats spell in the same way."""

from __future__ import annotations

import json
import math
import re
from typing import Any

from tensoryard.errors import SchemaError

SCHEMA_ARGUMENT = "ty.pack(..., schema=)"  # In full, since the command line has no such option.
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
    return SchemaError(
        f"field {name!r} is null; fill it in, leave it out with fields=, or make it ty.Json() with "
        + SCHEMA_ARGUMENT
    )
