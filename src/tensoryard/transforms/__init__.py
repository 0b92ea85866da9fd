"""What happens to a column or a batch between the table and the training loop.

    from tensoryard import transforms as T

Names, arguments, defaults and distributions are those of torchvision.transforms.v2. In a loader, a chain of
these runs as one native pass with the decode, and its draws depend only on the seed, epoch and sample.
"""

from tensoryard.transforms._affine import (
    RandomAffine,
    RandomHorizontalFlip,
    RandomRotation,
    RandomVerticalFlip,
)
from tensoryard.transforms._arguments import checked_fill, drawn_interpolation
from tensoryard.transforms._auto_augment import Operation, RandAugment, TrivialAugmentWide, Warp, record_layer
from tensoryard.transforms._boxes import BoxesOf
from tensoryard.transforms._chain import Views
from tensoryard.transforms._colour import (
    ColorJitter,
    GaussianBlur,
    RandomGrayscale,
    RandomSolarize,
    edit_sometimes,
)
from tensoryard.transforms._columns import ColumnTransforms
from tensoryard.transforms._crop import (
    CenterCrop,
    RandomCrop,
    RandomResizedCrop,
    centred,
    checked_mode,
    checked_padding,
)
from tensoryard.transforms._erase import Cutout, RandomErasing
from tensoryard.transforms._flatten import Flatten
from tensoryard.transforms._follow import GeometryOf
from tensoryard.transforms._mix import CutMix, MixUp
from tensoryard.transforms._normalize import Normalize
from tensoryard.transforms._pad import Pad
from tensoryard.transforms._pipeline import Pipeline, Plan, StepInfo
from tensoryard.transforms._policies import Compose, RandomApply, RandomChoice, flattened
from tensoryard.transforms._python import RecordMap, Stack, Step
from tensoryard.transforms._random import Draws, anywhere, between, integers, key_of, normal, permuted
from tensoryard.transforms._resize import RandomResize, RandomShortestSize, Resize, ScaleJitter
from tensoryard.transforms._transform import (
    BatchTransform,
    Context,
    ImageTransform,
    Moves,
    Transform,
    decoded,
)

# The public names. The other imports are for the loader and the adapters.
__all__ = [
    "BoxesOf",
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "CutMix",
    "Cutout",
    "Flatten",
    "GaussianBlur",
    "GeometryOf",
    "MixUp",
    "Normalize",
    "Pad",
    "RandAugment",
    "RandomAffine",
    "RandomApply",
    "RandomChoice",
    "RandomCrop",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomResize",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomShortestSize",
    "RandomSolarize",
    "RandomVerticalFlip",
    "Resize",
    "ScaleJitter",
    "Stack",
    "TrivialAugmentWide",
    "Views",
]
