"""A table as HTML, for notebooks."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
import PIL.Image

from tensoryard.fields import Field, Schema

RECORDS_SHOWN = 5
_THUMBNAIL_SIDE = 96
_LONGEST_TEXT = 120


def as_html(length: int, schema: Schema, records: Sequence[Mapping[str, Any]]) -> str:
    head = "".join(f"<th>{_text(name)}<br><small>{_text(repr(f))}</small></th>" for name, f in schema.items())
    rows = [
        f"<tr><th>{number}</th>{''.join(_cell(field, record[name]) for name, field in schema.items())}</tr>"
        for number, record in enumerate(records)
    ]
    # The two classes keep Jupyter from reading dollar signs as mathematics.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p>Table of {length:,} records</p>'
        f"<table><tr><th></th>{head}</tr>{''.join(rows)}</table></div>"
    )


def _cell(field: Field, value: Any) -> str:
    if (pixels := field.picture_of(value)) is not None:
        return f"<td>{_thumbnail(pixels)}</td>"
    return f"<td>{_text(str(field.describe(value)))}</td>"


def _text(text: str) -> str:
    short = text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."
    return escape(short.encode(errors="replace").decode())  # Text may hold lone surrogates.


def _thumbnail(pixels: np.ndarray) -> str:
    image, file = PIL.Image.fromarray(pixels), io.BytesIO()
    size = f"{image.height} x {image.width}"
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image.save(file, "PNG")
    return f'<img title="{size}" src="data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}">'
