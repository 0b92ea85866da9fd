"""The steps of a pipeline that stay in Python."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
import torch

from tensoryard.conversion._names import is_albumentations, name_of


@dataclass(frozen=True)
class AsWritten:
    """Neighbouring steps, which may pass each other anything. The first gets a PIL image if `is_pil`."""

    steps: tuple[Any, ...]
    is_pil: bool

    def __post_init__(self) -> None:
        for step in self.steps:
            if is_albumentations(step) and getattr(step, "processors", None):
                raise ValueError(
                    "an Albumentations pipeline with bbox_params or keypoint_params needs several columns, "
                    "and a step gets one; call it in the loader's map"
                )

    @property
    def __name__(self) -> str:
        return ", ".join(map(name_of, self.steps))

    def __call__(self, image: Any) -> Any:
        """What the last step gives."""
        if isinstance(image, torch.Tensor) and not (self.steps and is_albumentations(self.steps[0])):
            image = _as_pil(image) if self.is_pil else image.contiguous()
        for step in self.steps:
            image = _by_albumentations(step, image) if is_albumentations(step) else step(image)
        return image

    def as_tensor(self, result: Any) -> Any:
        if isinstance(result, PIL.Image.Image) or (self.is_pil and isinstance(result, np.ndarray)):
            return torch.from_numpy(np.atleast_3d(np.array(result))).movedim(-1, -3)
        return result.as_subclass(torch.Tensor) if isinstance(result, torch.Tensor) else result


class GivingTensors(AsWritten):
    """As a step of the loader, which passes tensors on."""

    def __call__(self, image: Any) -> Any:
        return self.as_tensor(super().__call__(image))


def _as_pil(image: torch.Tensor) -> PIL.Image.Image | torch.Tensor:
    """Only where Pillow has a mode that loses nothing."""
    if image.dtype != torch.uint8 or image.ndim != 3 or len(image) > 4:
        return image.contiguous()
    return PIL.Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())


def _by_albumentations(step: Any, image: Any) -> torch.Tensor:
    """It takes (H, W, C) arrays, and gives those or, after its own ToTensorV2, (C, H, W) tensors."""
    is_flat = isinstance(image, torch.Tensor) and image.ndim == 2
    if isinstance(image, torch.Tensor):
        image = (image if is_flat else image.movedim(-3, -1)).contiguous().numpy()
    result = step(image=np.require(image, requirements="W"))["image"]
    if isinstance(result, torch.Tensor):
        return result
    result = np.ascontiguousarray(result)
    return torch.from_numpy(result) if is_flat else torch.from_numpy(np.atleast_3d(result)).movedim(-1, -3)
