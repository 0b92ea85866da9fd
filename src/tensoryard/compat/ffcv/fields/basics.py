"""The names that FFCV has in `fields.basics`."""

from tensoryard.compat.ffcv.fields._decoders import FloatDecoder, IntDecoder
from tensoryard.compat.ffcv.fields._types import FloatField, IntField

__all__ = ["FloatDecoder", "FloatField", "IntDecoder", "IntField"]
