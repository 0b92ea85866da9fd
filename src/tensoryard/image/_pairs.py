"""The pixel work of MixUp and CutMix."""

from __future__ import annotations

import numpy as np
import torch

from tensoryard._native import images as kernels
from tensoryard.format import host_array
from tensoryard.image._steps import NUMBER_TYPES


def mix_pairs(images: torch.Tensor, weights: np.ndarray, boxes: np.ndarray | None = None) -> None:
    """Mix the rows 2i and 2i + 1 of a CPU tensor of (B, ..., H, W), in place. An odd last row stays.

    Each keeps `weights[i]` of itself and takes the rest from the other. Then they swap the pixels in
    `boxes[i]`, which is (left, top, width, height).
    """
    if images.ndim < 3 or not images.is_cpu:
        raise ValueError(
            f"only CPU images of (B, ..., H, W) can be mixed; got {tuple(images.shape)} on {images.device}"
        )
    array = host_array(images)
    pixels = array[..., None]
    if not array.flags.c_contiguous and array.ndim > 3:
        pixels = np.moveaxis(array, -3, -1)
    dense = np.ascontiguousarray(pixels)
    boxes = np.zeros((len(weights), 4), np.int64) if boxes is None else np.ascontiguousarray(boxes, np.int64)
    kernels.mix_pairs(
        dense.reshape(len(dense), -1, *dense.shape[-3:]).view(np.uint8),
        NUMBER_TYPES.get(images.dtype, 0),
        np.ascontiguousarray(weights, np.float64),
        boxes,
    )
    if dense is not pixels:
        pixels[...] = dense
