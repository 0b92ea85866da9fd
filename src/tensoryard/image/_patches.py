"""Images as the rows of patches that vision transformers take."""

from __future__ import annotations

from collections.abc import Sequence
from operator import methodcaller

import numpy as np
import torch

from tensoryard._native import images as kernels


def write_patches(
    images: Sequence[torch.Tensor],
    table: np.ndarray | torch.Tensor,
    out: np.ndarray,
    firsts: np.ndarray,
    patch: int,
    merge: int = 1,
    frames: int = 1,
    channels_first: bool = False,
) -> None:
    """Fill the float32 rows of `out` from `firsts[i]` on with the patches of uint8 (3, H, W) image i.

    Patches go block by block, `merge` to a side. A row is (channel, frame, y, x) if `channels_first`, and
    else (y, x, channel). `table` is (3, 256), with the value of each channel and level.
    """
    pixels = map(
        np.ascontiguousarray, map(methodcaller("transpose", 1, 2, 0), map(torch.Tensor.numpy, images))
    )
    table, firsts = (
        np.ascontiguousarray(np.asarray(table), np.float32),
        np.ascontiguousarray(firsts, np.int64),
    )
    kernels.write_patches(list(pixels), table, out, firsts, patch, merge, frames, channels_first)
