"""The names that FFCV has in `fields` and in its modules."""

from tensoryard.compat.ffcv.fields._types import (
    BuiltInField,
    BytesField,
    FloatField,
    IntField,
    JSONField,
    NDArrayField,
    RGBImageField,
    TorchTensorField,
    built_in_behind,
    field_like,
)
from tensoryard.compat.ffcv.fields.base import Field
from tensoryard.compat.ffcv.fields.decoders import *  # noqa: F403

__all__ = [name for name in dir() if name[0].isupper()]
