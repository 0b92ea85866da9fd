"""The loader: order, transforms and prefetch."""

from tensoryard.loader._batches import Batch
from tensoryard.loader._loader import Loader
from tensoryard.loader._pad import Pad
from tensoryard.loader._transforms import (
    CenterCrop,
    ColorJitter,
    Cutout,
    Normalize,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
)

__all__ = [
    "Batch",
    "CenterCrop",
    "ColorJitter",
    "Cutout",
    "Loader",
    "Normalize",
    "Pad",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "Resize",
]
