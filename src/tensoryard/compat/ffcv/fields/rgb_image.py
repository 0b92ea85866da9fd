"""The names that FFCV has in `fields.rgb_image`."""

from tensoryard.compat.ffcv.fields._decoders import (
    CenterCropRGBImageDecoder,
    RandomResizedCropRGBImageDecoder,
    SimpleRGBImageDecoder,
)
from tensoryard.compat.ffcv.fields._types import RGBImageField

__all__ = [
    "CenterCropRGBImageDecoder",
    "RGBImageField",
    "RandomResizedCropRGBImageDecoder",
    "SimpleRGBImageDecoder",
]
