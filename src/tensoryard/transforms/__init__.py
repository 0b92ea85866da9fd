"""What happens to a column or a batch between the table and the training loop."""

from tensoryard.transforms._images import (
    CenterCrop,
    ColorJitter,
    Cutout,
    ImageTransform,
    Normalize,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
)
from tensoryard.transforms._pad import Pad
from tensoryard.transforms._pipeline import Pipeline, RecordMap, Transform
from tensoryard.transforms._random import Draws, key_of, permuted

# The public names. The other imports are for the loader and the adapters.
__all__ = [
    "CenterCrop",
    "ColorJitter",
    "Cutout",
    "Normalize",
    "Pad",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "Resize",
]
