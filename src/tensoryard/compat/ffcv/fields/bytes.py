"""The names that FFCV has in `fields.bytes`."""

from tensoryard.compat.ffcv.fields._types import BytesField
from tensoryard.compat.ffcv.fields.decoders import BytesDecoder

__all__ = ["BytesDecoder", "BytesField"]
