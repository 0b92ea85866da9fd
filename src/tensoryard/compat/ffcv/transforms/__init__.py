"""The names that FFCV has in `transforms`."""

from tensoryard.compat.ffcv.transforms._batches import (
    Convert,
    ImageMixup,
    LabelMixup,
    MixupToOneHot,
    ModuleWrapper,
    Poison,
    ReplaceLabel,
    Squeeze,
    ToDevice,
    ToTensor,
    ToTorchImage,
    View,
)
from tensoryard.compat.ffcv.transforms._images import (
    Cutout,
    NormalizeImage,
    RandomBrightness,
    RandomContrast,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomSaturation,
    RandomTranslate,
)

__all__ = [name for name in dir() if name[0].isupper()]
