"""The names that FFCV has in `transforms.ops`."""

from tensoryard.compat.ffcv.transforms._batches import Convert, ToDevice, ToTensor, ToTorchImage, View

__all__ = ["Convert", "ToDevice", "ToTensor", "ToTorchImage", "View"]
