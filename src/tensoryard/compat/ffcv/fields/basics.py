"""The names that FFCV has in `fields.basics`."""

from tensoryard.compat.ffcv.fields._types import FloatField, IntField
from tensoryard.compat.ffcv.fields.decoders import FloatDecoder, IntDecoder

__all__ = ["FloatDecoder", "FloatField", "IntDecoder", "IntField"]
