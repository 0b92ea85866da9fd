"""The names that FFCV has in `fields.ndarray`."""

from tensoryard.compat.ffcv.fields._types import NDArrayField, TorchTensorField
from tensoryard.compat.ffcv.fields.decoders import NDArrayDecoder

__all__ = ["NDArrayDecoder", "NDArrayField", "TorchTensorField"]
