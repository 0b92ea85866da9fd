"""Steps on tensors that the native kernels do not take: any dtype, device and number of channels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from tensoryard.image._batch import Column, ImageBatch
from tensoryard.image._steps import Step, StepKind


def checked_tensors(column: Column, ids: np.ndarray) -> ImageBatch | list[torch.Tensor]:
    """A column as images for the native kernels if it is uint8 RGB, and else as a list."""
    tensors = list(column)
    for record, value in zip(ids, tensors):
        if not isinstance(value, torch.Tensor) or value.ndim < 2 or value.numel() == 0:
            got = f"shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__
            raise ValueError(f"record {record}: an image transform needs a (..., H, W) tensor; got {got}")
    if all(t.dtype == torch.uint8 and t.shape[:-2] == (3,) and t.is_cpu for t in tensors):
        return ImageBatch.of_pixels([tensor.numpy().transpose(1, 2, 0) for tensor in tensors])
    return tensors


def run_with_torch(image: torch.Tensor, steps: Sequence[Step], row: int) -> torch.Tensor:
    """A new tensor, with the steps of one row done to `image`."""
    given = image
    for step in (step.rows[row] for step in steps):
        (left, top), (width, height) = step["corner"].tolist(), step["size"].tolist()
        match step["kind"]:
            case StepKind.CROP | StepKind.PAD:
                inside = image[..., max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
                image = image.new_empty((*image.shape[:-2], height, width)).copy_(_fill_of(step, image))
                image[..., max(-top, 0) :, max(-left, 0) :][..., : inside.shape[-2], : inside.shape[-1]] = (
                    inside
                )
            case StepKind.RESIZE if image.shape[-2:] != (height, width):
                image = _resized(image, height, width)
            case StepKind.MIRROR:
                image = image.flip(-1)
            case StepKind.ERASE:
                image = image.clone()
                image[..., top : top + height, left : left + width] = _fill_of(step, image)
    return image.clone() if image is given else image


def _fill_of(step: np.void, image: torch.Tensor) -> torch.Tensor:
    """Three equal values fit any number of channels."""
    fill = torch.tensor(step["fill"], device=image.device).to(image.dtype)
    return fill[0] if len(np.unique(step["fill"])) == 1 else fill.view(3, 1, 1)


def _resized(image: torch.Tensor, height: int, width: int) -> torch.Tensor:
    planes = image.reshape(1, -1, *image.shape[-2:]).to(torch.promote_types(image.dtype, torch.float32))
    planes = torch.nn.functional.interpolate(planes, (height, width), mode="bilinear", antialias=True)
    planes = planes if image.is_floating_point() else planes.round()
    return planes.reshape(*image.shape[:-2], height, width).to(image.dtype)
