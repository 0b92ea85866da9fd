# OLD: this whole file goes when the FFCV adapter has switched.
# ruff: noqa: F401
from tensoryard.transforms import Cutout, ImageTransform, Normalize, RandomHorizontalFlip, RandomResizedCrop
from tensoryard.transforms._random import anywhere as _anywhere
from tensoryard.transforms._random import between as _between
