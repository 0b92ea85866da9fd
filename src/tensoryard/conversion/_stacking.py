"""Whether a column that Python steps have had is stacked, as a DataLoader would stack it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensoryard import transforms as T
from tensoryard.conversion._names import is_albumentations, keeps_places, keeps_type, known_name

_FIX_THE_SIZE = {
    *("CenterCrop", "FixedSizeCrop", "Letterbox", "RandomCrop", "RandomResizedCrop"),
    *("timm.CenterCropOrPad", "timm.RandomResizedCropAndInterpolation"),
}
_LEAVE_IT_OPEN = {
    *("RandomIoUCrop", "RandomResize", "RandomShortestSize", "RandomSizeCrop", "RandomZoomOut", "Resize"),
    *("ScaleJitter", "timm.ResizeKeepRatio"),
}


def has_one_size(given: Sequence[Any], own_code_sets_it: bool) -> bool:
    """Going by the last step that sets the size. Albumentations is taken to set one; own code may be."""
    for step in reversed(given):
        name = type(step).__name__ if isinstance(step, T.Transform) else known_name(step)
        if isinstance(step, T.Pad | T.Stack):
            return False  # It makes the one tensor itself.
        if name in _FIX_THE_SIZE or (name == "Resize" and np.size(step.size) == 2):
            return True
        if name in _LEAVE_IT_OPEN:
            return False
        is_own_code = not (isinstance(step, T.Transform) or keeps_places(step) or keeps_type(step))
        if is_own_code and (own_code_sets_it or is_albumentations(step)):
            return True
    return False
