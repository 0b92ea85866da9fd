"""The names that FFCV has in `fields.ndarray`."""

from tensoryard.compat.ffcv.fields._decoders import NDArrayDecoder
from tensoryard.compat.ffcv.fields._types import NDArrayField, TorchTensorField

__all__ = ["NDArrayDecoder", "NDArrayField", "TorchTensorField"]
