"""Instance masks, which are stored as run lengths. native/image/instances.h has their bytes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tensoryard._native import images
from tensoryard.errors import SchemaError
from tensoryard.image._files import check_pixel_count


def encode_instances(masks: Any) -> bytes:
    """From an array or a tensor of (objects, H, W) that holds bools, or 0 and 1, or 0 and 255."""
    masks = masks.numpy(force=True) if isinstance(masks, torch.Tensor) else np.asarray(masks)
    if masks.ndim != 3 or masks.dtype.kind not in "biuf":
        raise SchemaError(f"instance masks must be bools of (objects, H, W); got {masks.dtype} {masks.shape}")
    check_pixel_count(masks.shape[2], masks.shape[1])
    # Pillow's bools are bytes of 255.
    inside = np.not_equal(masks.view(np.uint8) if masks.dtype == np.bool_ else masks, 0, order="C")
    if masks.dtype != np.bool_ and (values := np.unique(masks[inside]).tolist()) not in ([], [1], [255]):
        raise SchemaError(
            f"instance masks hold only 0 and 1, or 0 and 255; got {values!r:.80}. Give each object its own "
            "plane of bools"
        )
    stored: bytes = images.encode_instances(inside.view(np.uint8))
    return stored
