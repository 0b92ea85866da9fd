"""From levels to a model's input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import PIL.Image
import torch

from tensoryard.fields import Array, Field, Image
from tensoryard.format import dtype_of
from tensoryard.image import Canvas, Lookup
from tensoryard.transforms._draft import Draft
from tensoryard.transforms._fields import is_mask, is_rgb
from tensoryard.transforms._transform import ColumnTransform, Context, Recording

_FULL_RANGE = {torch.uint8: 255, torch.uint16: 65535, torch.int16: 32767}
_LEAST_STD_IN_LEVELS = 16  # Numbers from 0 to 1 deviate by 0.5 at most.


@dataclass(frozen=True, init=False)
class Normalize(Recording):
    """(pixel / 255 - `mean`) / `std`, as `dtype`.

    So it stands for torchvision's ToTensor and Normalize together, and `Normalize(0, 1)` for ToTensor alone.
    The 16-bit pixels of a native image are divided by 65,535, or 32,767 if signed. Floats, and `Array`s of
    other integers than uint8, are not divided. `mean` and `std` are one number, or one for each channel.
    `inplace` has no effect.

    Example:
        T.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225), dtype=torch.bfloat16)
    """

    mean: float | Sequence[float]
    std: float | Sequence[float]
    dtype: Any = torch.float32
    makes_floats = True

    def __init__(
        self,
        mean: float | Sequence[float],
        std: float | Sequence[float],
        dtype: Any = torch.float32,
        inplace: bool = False,
    ) -> None:
        is_inplace = isinstance(dtype, bool)  # torchvision has that argument third.
        vars(self).update(mean=mean, std=std, dtype=torch.float32 if is_inplace else dtype)
        if not dtype_of(self.dtype).in_torch.is_floating_point:
            raise ValueError(f"Normalize needs a floating-point dtype; got {self.dtype}")
        means, deviations = self._statistics
        if not (means.isfinite().all() and deviations.isfinite().all() and deviations.all()):
            raise ValueError(f"mean and std must be finite, and std not zero; got {mean} and {std}")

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
        return Lookup(self._normalized(levels, 3, None).reshape(3, 256), mean, std)

    def _divisor(self, dtype: torch.dtype, field: Field | None) -> int:
        """What stands for 1 in values of `dtype`. Raises if the statistics are in the other unit."""
        divisor = _FULL_RANGE.get(dtype, 1) if dtype == torch.uint8 or isinstance(field, Image) else 1
        mean, std = self._statistics
        if divisor > 1 and (mean.max() > 1 or std.max() >= _LEAST_STD_IN_LEVELS):
            raise ValueError(
                f"{self} is in levels, but it divides {dtype} by {divisor} first; divide mean and std by "
                f"{divisor}"
            )
        if divisor == 1 and dtype in _FULL_RANGE and 0 < mean.max() < 1 and std.max() < 1:
            raise ValueError(
                f"{self} is in fractions, but it takes {dtype} as it is, unless that is a ty.Image; multiply "
                f"mean and std by {_FULL_RANGE[dtype]}"
            )
        return divisor

    def _normalized(self, values: torch.Tensor, sample_dimensions: int, field: Field | None) -> torch.Tensor:
        mean, std = (each.to(values.device) for each in self._statistics)
        channels = values.shape[-3] if sample_dimensions >= 3 else 1
        if not {len(mean), len(std)} <= {1, channels}:
            raise ValueError(f"{self} does not fit an image of {channels} channels")
        if sample_dimensions < 3:
            mean, std = mean.squeeze(), std.squeeze()
        scaled, divisor = values.to(mean.dtype), self._divisor(values.dtype, field)
        return (((scaled if divisor == 1 else scaled / divisor) - mean) / std).to(
            dtype_of(self.dtype).in_torch
        )

    def check(self, field: Field, earlier: Sequence[ColumnTransform]) -> None:
        if any(step.runs_python or step.makes_floats for step in earlier):
            return
        if isinstance(field, Array):
            self._divisor(field.dtype, field)
        elif is_rgb(field):
            self._divisor(torch.uint8, field)
        elif is_mask(field):
            raise ValueError(f"Normalize would turn the class numbers of {field} into fractions")

    def is_native(self, field: Field, earlier: Sequence[ColumnTransform]) -> bool:
        if isinstance(field, Image) or (is_rgb(field) and earlier):
            return super().is_native(field, earlier)
        return not earlier and None not in (field.decoded_shape or ())  # One call for the stacked column.

    def apply(self, draft: Draft, context: Context) -> None:
        values, is_image = draft.values, draft.field is None or isinstance(draft.field, Image)
        is_left_rgb = (
            is_image and isinstance(values, list) and all(map(_is_rgb_value, values))
        )  # By a Python step.
        if is_left_rgb or (isinstance(values, Canvas) and (values.is_rgb or values.can_normalize)):
            self.record(draft, context)
            return
        column = draft.decoded(context.output)
        if isinstance(column, torch.Tensor):
            draft.values = self._normalized(column, column.ndim - 1, draft.field)
            return
        for record, image in zip(context.ids, column):
            if not isinstance(image, torch.Tensor):
                raise ValueError(f"record {record}: Normalize needs a tensor; got {type(image).__name__}")
        draft.values = [self._normalized(image, image.ndim, draft.field) for image in column]

    def record(self, draft: Draft, context: Context) -> None:
        canvas = draft.canvas(context.ids)
        if canvas.is_rgb:
            canvas.look_up(self.lookup)
            return
        for dtype in canvas.dtypes:
            self._divisor(dtype, draft.field)
        mean, std = (each.numpy() for each in self._statistics)
        canvas.normalize(mean, std, self.dtype, full_range=isinstance(draft.field, Image))


def _is_rgb_value(image: Any) -> bool:
    if isinstance(image, torch.Tensor):
        return image.dtype == torch.uint8 and image.shape[:-2] == (3,) and image.numel() > 0
    return isinstance(image, PIL.Image.Image)
