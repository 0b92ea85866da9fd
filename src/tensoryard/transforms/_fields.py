"""What steps need to know of the field that a column is read from."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np
import torch

from tensoryard.fields import Field, Image, LazyColumn, Rendered, VaryingColumn

_CHANNELS = (1, 3, 4)
_NAMES = dict.fromkeys(["box", "boxes", "bbox", "bboxes"], "Boxes") | dict.fromkeys(
    ["keypoints", "landmarks"], "Keypoints"
)


def is_rgb(field: Field | None) -> bool:
    """Whether the values are uint8 (3, H, W) images, or clips of them."""
    frame = field and field.per_frame
    return isinstance(frame, Image) and not frame.keeps_bands


def refuse_whole_video(field: Field, user: str) -> None:
    if field.needs_clip:
        raise ValueError(f"{user} takes a clip of a video; put T.Clip(frames, ...) before it")


def annotation_named(name: str) -> str | None:
    """The field's name, Boxes or Keypoints, if the last word of a column's or a key's name says so."""
    return _NAMES.get(re.split(r"[\W_]", name.lower())[-1])


def is_mask(field: Field) -> bool:
    """Whether the kernels decode the values as class numbers, or as objects."""
    return isinstance(field, Rendered) and not isinstance(field, Image)


def integer_dtype(field: Field | None) -> torch.dtype | None:
    """The dtype of a mask or an array, unless it holds fractions."""
    if field is None or isinstance(field, Image) or field.decoded_dtype is None:
        return None
    dtype = field.decoded_dtype.in_torch
    return None if dtype.is_floating_point or dtype.is_complex else dtype


def sizes_of(column: LazyColumn) -> np.ndarray:
    """Each value's (width, height), without decoding it."""
    if isinstance(column.field, Rendered):
        return column.canvas().sizes
    if isinstance(column, VaryingColumn):
        return column.shapes()[:, :-3:-1]
    return np.tile(column.field.decoded_shape[:-3:-1], (len(column), 1))


def refuse_channels_last(shape: Sequence[int | None], user: str) -> None:
    if len(shape) >= 3 and shape[-1] in _CHANNELS and shape[-3] not in (2, *_CHANNELS):
        raise ValueError(
            f"{user} takes (..., H, W), and the shape {tuple(shape)} looks like (H, W, channels); store the "
            "column as ty.Image(), or put a step first that moves the channels: lambda x: x.movedim(-1, -3)"
        )
