"""What happens to a column or a batch between the table and the training loop."""

from tensoryard.transforms._affine import RandomHorizontalFlip
from tensoryard.transforms._chain import Views
from tensoryard.transforms._colour import ColorJitter
from tensoryard.transforms._crop import CenterCrop, RandomCrop, RandomResizedCrop
from tensoryard.transforms._erase import Cutout
from tensoryard.transforms._flatten import Flatten
from tensoryard.transforms._normalize import Normalize
from tensoryard.transforms._pad import Pad
from tensoryard.transforms._pipeline import ColumnTransforms, Pipeline, Plan, StepInfo
from tensoryard.transforms._python import RecordMap, Step
from tensoryard.transforms._random import Draws, anywhere, between, key_of, permuted
from tensoryard.transforms._resize import Resize
from tensoryard.transforms._transform import Context, ImageTransform, Transform, decoded

# The public names. The other imports are for the loader and the adapters.
__all__ = [
    "CenterCrop",
    "ColorJitter",
    "Cutout",
    "Flatten",
    "Normalize",
    "Pad",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "Resize",
]
