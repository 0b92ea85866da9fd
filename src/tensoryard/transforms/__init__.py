"""What happens to a column or a batch between the table and the training loop.

    from tensoryard import transforms as T

Names, arguments, defaults and distributions are those of torchvision.transforms.v2. In a loader, a chain of
these runs as one native pass with the decode, and its draws depend only on the seed, epoch and sample.
"""

from tensoryard.transforms._affine import (
    RandomAffine,
    RandomHorizontalFlip,
    RandomPerspective,
    RandomRotation,
    RandomVerticalFlip,
)
from tensoryard.transforms._arguments import checked_fill, drawn_interpolation
from tensoryard.transforms._auto_augment import Operation, RandAugment, TrivialAugmentWide, Warp, record_layer
from tensoryard.transforms._boxes import BoxesOf, ConvertBoundingBoxFormat, SanitizeBoundingBoxes
from tensoryard.transforms._buckets import ResizeToBucket
from tensoryard.transforms._clip import Clip
from tensoryard.transforms._colour import (
    ColorJitter,
    GaussianBlur,
    RandomGrayscale,
    RandomHSV,
    RandomPhotometricDistort,
    RandomSolarize,
    edit_sometimes,
)
from tensoryard.transforms._columns import ColumnTransforms, Views
from tensoryard.transforms._crop import (
    CenterCrop,
    RandomCrop,
    RandomResizedCrop,
    RandomSizeCrop,
    RandomZoomOut,
    centred,
    checked_mode,
    checked_padding,
)
from tensoryard.transforms._draft import Draft
from tensoryard.transforms._erase import Cutout, RandomErasing
from tensoryard.transforms._fetching import cells_in_memory
from tensoryard.transforms._fields import refuse_channels_last
from tensoryard.transforms._flatten import Flatten
from tensoryard.transforms._follow import GeometryOf
from tensoryard.transforms._handover import Handover
from tensoryard.transforms._held_generators import HeldGenerators
from tensoryard.transforms._iou_crop import RandomIoUCrop
from tensoryard.transforms._log_mel import LogMel
from tensoryard.transforms._measures import MatrixOf, Measure, SizeOf
from tensoryard.transforms._mix import CutMix, MixUp
from tensoryard.transforms._mosaic import Mosaic
from tensoryard.transforms._normalize import Normalize
from tensoryard.transforms._pad import Pad
from tensoryard.transforms._pipeline import Pipeline, Plan, StepInfo
from tensoryard.transforms._policies import (
    Compose,
    RandomApply,
    RandomChoice,
    apply_to_rows,
    column_steps,
    flattened,
)
from tensoryard.transforms._python import PerSample, PixelsOnly, RecordMap, Stack, Step
from tensoryard.transforms._random import Draws, anywhere, between, integers, key_of, normal, permuted
from tensoryard.transforms._resize import Letterbox, RandomResize, RandomShortestSize, Resize, ScaleJitter
from tensoryard.transforms._spec_augment import SpecAugment
from tensoryard.transforms._transform import (
    BatchTransform,
    ColumnTransform,
    Context,
    ImageTransform,
    Moves,
    Recording,
    Transform,
)

# The public names. The other imports are for the loader and the adapters.
__all__ = [
    "BoxesOf",
    "CenterCrop",
    "Clip",
    "ColorJitter",
    "Compose",
    "ConvertBoundingBoxFormat",
    "CutMix",
    "Cutout",
    "Flatten",
    "GaussianBlur",
    "GeometryOf",
    "Letterbox",
    "LogMel",
    "MatrixOf",
    "MixUp",
    "Mosaic",
    "Normalize",
    "Pad",
    "PixelsOnly",
    "RandAugment",
    "RandomAffine",
    "RandomApply",
    "RandomChoice",
    "RandomCrop",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHSV",
    "RandomHorizontalFlip",
    "RandomIoUCrop",
    "RandomPerspective",
    "RandomPhotometricDistort",
    "RandomResize",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomShortestSize",
    "RandomSizeCrop",
    "RandomSolarize",
    "RandomVerticalFlip",
    "RandomZoomOut",
    "Resize",
    "ResizeToBucket",
    "SanitizeBoundingBoxes",
    "ScaleJitter",
    "SizeOf",
    "SpecAugment",
    "Stack",
    "TrivialAugmentWide",
    "Views",
]
