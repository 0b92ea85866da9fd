"""Values that several formats spell in the same way."""

from __future__ import annotations

import json
from typing import Any

from tensoryard.errors import SchemaError

SCHEMA_ARGUMENT = "ty.pack(..., schema=)"  # In full, since the command line has no such option.


def parsed_json(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SchemaError(f"{text[:40]!r} is not JSON ({error})") from None


def null_error(name: str) -> SchemaError:
    return SchemaError(
        f"field {name!r} is null; fill it in, or with {SCHEMA_ARGUMENT} leave it out or make it ty.Json()"
    )
