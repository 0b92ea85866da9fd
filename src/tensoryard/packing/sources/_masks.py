"""Refusing to infer Image for a column that may be a mask, whose numbers would be blended as colours."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import PIL.Image
import torch

from tensoryard.errors import Error, SchemaError
from tensoryard.fields import Image, Schema, required
from tensoryard.image import identify
from tensoryard.packing.sources._infer import with_names
from tensoryard.packing.sources._sink import Reading, peek
from tensoryard.packing.sources._source import Source

_MASK_NAME = re.compile(
    r"mask|segmentation|annotation|label|target|(?<![a-z])(gt|seg)(?![a-z])", re.IGNORECASE
)
_RECORDS_TO_SEE = 16
_MOST_DROPPED = 1000


def check_no_masks(source: Source, schema: Schema, declared: Collection[str]) -> None:
    """An image of one band may be a mask if it is named like one, or is not the record's main image."""
    images = [name for name, field in schema.items() if isinstance(required(field), Image)]
    suspects = [n for n in images if n not in declared and (len(images) > 1 or _MASK_NAME.search(n))]
    if not suspects or source.about.is_typed:
        return
    reading = Reading(schema, seed=torch.initial_seed())
    inputs = peek(source.read, source.first_pieces(schema), reading, _RECORDS_TO_SEE, _MOST_DROPPED)
    records = [with_names(one.record) for one in inputs if one.error is None]
    grey = [name for name in images if {_has_one_band(r.get(name)) for r in records} - {None} == {True}]
    main = min(images, key=lambda name: (bool(_MASK_NAME.search(name)), name in grey))
    for name in suspects:
        if name in grey and (name != main or _MASK_NAME.search(name)):
            raise SchemaError(
                f"the images of field {name!r} are grey or have a palette, so they may be masks; say what "
                f"they are: ty.Mask() in schema= (--mask {name}) keeps their numbers, and ty.Image() there "
                f"(--picture {name}) makes them pictures. Beside fields={list(schema)}, the schema needs "
                "only that field"
            )


def _has_one_band(value: Any) -> bool | None:
    """None for what is no image. Packing reports that."""
    with suppress(OSError, Error):
        if isinstance(value, str | os.PathLike):
            with open(value, "rb") as file:
                return _has_one_band(identify(file))
        if isinstance(value, bytes | bytearray | memoryview):
            return _has_one_band(identify(io.BytesIO(value)))
        if isinstance(value, PIL.Image.Image):
            return len(value.getbands()) == 1
    return None
