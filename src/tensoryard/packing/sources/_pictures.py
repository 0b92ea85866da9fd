"""The signs that a file's content is lost when it is stored as an RGB picture."""

from __future__ import annotations

import io
import os
import re
from contextlib import suppress
from typing import Any

import numpy as np
import PIL.Image

from tensoryard.errors import Error
from tensoryard.image import identify

_MASK_NAME = re.compile(r"mask|seg|annotation|label|target|(^|_)gt($|_)", re.IGNORECASE)
_DARK = 1 << 12  # 16-bit values below it become less than 16 of 255.


def picture_doubt(name: str, value: Any, is_only_picture: bool) -> str | None:
    """What to tell the user about a value that an Image field has just accepted."""
    with suppress(OSError, Error):
        if isinstance(value, str | os.PathLike):
            with open(value, "rb") as file:
                return _doubt(name, identify(file), is_only_picture)
        if isinstance(value, bytes | bytearray | memoryview):
            return _doubt(name, identify(io.BytesIO(value)), is_only_picture)
        if isinstance(value, PIL.Image.Image):
            return _doubt(name, value, is_only_picture)
    return None


def _doubt(name: str, image: PIL.Image.Image, is_only_picture: bool) -> str | None:
    may_be_mask = not is_only_picture or _MASK_NAME.search(name)
    remedy = f"if they are class numbers, make {name!r} a ty.Mask() in schema=, or pass --mask {name}"
    if image.mode == "P" and may_be_mask:
        return f"has a palette, so its numbers become colours; {remedy}"
    if image.mode.startswith("I") and (may_be_mask or 0 < np.asarray(image).max() < _DARK):
        return f"has 16 bits, of which a picture keeps the upper 8, so small numbers become black; {remedy}"
    if image.mode in ("RGBA", "LA"):
        *colours, alpha = (low < high for low, high in image.getextrema())  # type: ignore[misc]
        if alpha and not any(colours):
            return "shows only in its transparency, which is dropped, so it is blank; flatten it with map="
    return None
