"""From levels to a model's input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import PIL.Image
import torch

from tensoryard.fields import Field
from tensoryard.format import dtype_of
from tensoryard.image import Canvas, Lookup
from tensoryard.runtime import warn_caller
from tensoryard.transforms._transform import Context, SampleTransform, Transform, Value, as_canvas, decoded


@dataclass(frozen=True)
class Normalize(SampleTransform):
    """(pixel / 255 - `mean`) / `std`, as `dtype`. Floating-point input is not divided by 255.

    So it stands for torchvision's ToTensor and Normalize together, and `Normalize(0, 1)` for ToTensor alone.
    `mean` and `std` are one number, or one for each channel. `inplace` has no effect.

    Example:
        T.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225), dtype=torch.bfloat16)
    """

    mean: float | Sequence[float]
    std: float | Sequence[float]
    dtype: Any = torch.float32
    _: KW_ONLY
    inplace: bool = False
    makes_floats = True

    def __post_init__(self) -> None:
        if not dtype_of(self.dtype).in_torch.is_floating_point:
            raise ValueError(f"Normalize needs a floating-point dtype; got {self.dtype}")
        mean, std = self._statistics
        if not (mean.isfinite().all() and std.isfinite().all() and std.all()):
            raise ValueError(f"mean and std must be finite, and std not zero; got {self.mean} and {self.std}")

    @cached_property
    def _statistics(self) -> list[torch.Tensor]:
        exact = torch.float64 if dtype_of(self.dtype).itemsize == 8 else torch.float32
        return [
            torch.as_tensor(value, dtype=exact, device="cpu").reshape(-1, 1, 1)
            for value in (self.mean, self.std)
        ]

    @cached_property
    def lookup(self) -> Lookup:
        """The result for each channel and level of uint8 RGB."""
        levels = torch.arange(256, dtype=torch.uint8, device="cpu").expand(3, 1, 256)
        mean, std = (each.numpy() for each in self._statistics)
        return Lookup(self._normalized(levels, 3).reshape(3, 256), mean, std)

    def _normalized(self, values: torch.Tensor, sample_dimensions: int) -> torch.Tensor:
        mean, std = (each.to(values.device) for each in self._statistics)
        channels = values.shape[-3] if sample_dimensions >= 3 else 1
        if not {len(mean), len(std)} <= {1, channels}:
            raise ValueError(f"{self} does not fit an image of {channels} channels")
        if sample_dimensions < 3:
            mean, std = mean.squeeze(), std.squeeze()
        scaled = values.to(mean.dtype) / 255 if values.dtype == torch.uint8 else values.to(mean.dtype)
        return ((scaled - mean) / std).to(dtype_of(self.dtype).in_torch)

    def check(self, field: Field, earlier: Sequence[Transform]) -> None:
        if not field.takes_files or not all(step.native and not step.makes_floats for step in earlier):
            return
        if not field.is_picture:
            raise ValueError(f"Normalize would turn the class numbers of {field} into fractions")
        if all((each > 1).all() for each in self._statistics):
            warn_caller(
                f"{self} seems to be in levels of 0 to 255, but it divides the pixels by 255 first; divide "
                "mean and std by 255"
            )

    def is_native_after(self, field: Field, earlier: Sequence[Transform]) -> bool:
        if field.is_picture:
            return super().is_native_after(field, earlier)
        return not earlier and None not in (field.decoded_shape or ())  # One call for the stacked column.

    def can_plan(self, canvas: Canvas, context: Context) -> bool:
        return canvas.is_rgb

    def apply(self, value: Value, context: Context) -> Value:
        is_picture = context.field is None or context.field.is_picture
        if is_picture and isinstance(value, list) and all(map(_is_rgb, value)):  # As a Python step left them.
            # In a list, contiguous tensors stay so, as they would through torch.
            were_contiguous = all(isinstance(each, torch.Tensor) and each.is_contiguous() for each in value)
            value = as_canvas(value, context)
            value.contiguous = were_contiguous and not context.stacked
        if isinstance(value, Canvas) and value.is_rgb:
            value.look_up(self.lookup)
            return value
        column = decoded(value, context.output)
        if isinstance(column, torch.Tensor):
            return self._normalized(column, column.ndim - 1)
        for record, image in zip(context.ids, column):
            if not isinstance(image, torch.Tensor):
                raise ValueError(f"record {record}: Normalize needs a tensor; got {type(image).__name__}")
        return [self._normalized(image, image.ndim) for image in column]


def _is_rgb(image: Any) -> bool:
    if isinstance(image, torch.Tensor):
        return image.dtype == torch.uint8 and image.shape[:-2] == (3,) and image.numel() > 0
    return isinstance(image, PIL.Image.Image)
