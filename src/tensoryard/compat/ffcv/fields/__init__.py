"""The names that FFCV has in `fields` and in its modules."""

from tensoryard.compat.ffcv.fields._types import (
    BytesField,
    Field,
    FloatField,
    IntField,
    JSONField,
    NDArrayField,
    RGBImageField,
    TorchTensorField,
    check_built_in,
)
from tensoryard.compat.ffcv.fields.decoders import *  # noqa: F403

__all__ = [name for name in dir() if name[0].isupper()]
