"""The names that FFCV has in `fields.bytes`."""

from tensoryard.compat.ffcv.fields._decoders import BytesDecoder
from tensoryard.compat.ffcv.fields._types import BytesField

__all__ = ["BytesDecoder", "BytesField"]
