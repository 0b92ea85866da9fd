"""The names that FFCV has in `fields.rgb_image`."""

from tensoryard.compat.ffcv.fields._types import RGBImageField
from tensoryard.compat.ffcv.fields.decoders import (
    CenterCropRGBImageDecoder,
    RandomResizedCropRGBImageDecoder,
    SimpleRGBImageDecoder,
)

__all__ = [
    "CenterCropRGBImageDecoder",
    "RGBImageField",
    "RandomResizedCropRGBImageDecoder",
    "SimpleRGBImageDecoder",
]
