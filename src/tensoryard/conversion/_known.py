"""The steps of torchvision and timm that have a native equal, by the names of their classes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensoryard import transforms as T
from tensoryard.conversion import _timm
from tensoryard.conversion._by_type import by_type
from tensoryard.conversion._names import known_name
from tensoryard.image import Canvas, Edit


class Inputs(NamedTuple):
    """What a step would get in the original pipeline."""

    is_pil: bool
    unit: int  # 255 where its images are floats from 0 to 1 while ours are still uint8, and else 1.


def native_step(step: Any, inputs: Inputs) -> T.Transform | None:
    make = _MAKERS.get(known_name(step) or "")
    try:
        return None if make is None else make(step, inputs)
    except ValueError:  # An argument that our step does not take, such as antialias=False.
        return None


@dataclass(frozen=True)
class RandomEdit(T.ImageTransform):
    edit: Edit
    p: float
    amount: float = 0

    def draw(self, canvas: Canvas, draws: T.Draws) -> None:
        T.edit_sometimes(canvas, draws, self.p, self.edit, self.amount)


@dataclass(frozen=True)
class Border(T.ImageTransform):
    """torchvision's Pad."""

    padding: Any
    fill: Any
    padding_mode: str
    moves = T.Moves.PREDICTABLY

    def draw(self, canvas: Canvas, draws: T.Draws) -> None:
        before, after = T.checked_padding(self.padding)
        sizes = (
            canvas.sizes + before + after
            if canvas.size is None
            else (canvas.size[::-1] + before + after).tolist()
        )
        canvas.crop(-before, sizes, fill=T.checked_fill(self.fill), padding=T.checked_mode(self.padding_mode))


@dataclass(frozen=True)
class FixedSizeCrop(T.ImageTransform):
    """The crop of large-scale jitter: one number places it on both axes, and it pads at the far ends."""

    size: tuple[int, int]
    fill: Any
    padding_mode: str
    moves = T.Moves.AT_RANDOM

    def draw(self, canvas: Canvas, draws: T.Draws) -> None:
        size, mode = self.size[::-1], T.checked_mode(self.padding_mode)
        corners = ((canvas.sizes - size).clip(0) * draws.uniform(1).T).astype(np.int64)
        canvas.crop(corners, size, fill=T.checked_fill(self.fill), padding=mode)


def _plain(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _fill(step: Any, inputs: Inputs) -> Any:
    fill = (by_type(step.fill, inputs.is_pil) or 0) if isinstance(step.fill, dict) else step.fill
    return fill if fill is None or inputs.unit == 1 else np.rint(np.multiply(fill, inputs.unit)).tolist()


def _like(ours: type[T.Transform], *names: str) -> Callable[[Any, Inputs], T.Transform]:
    """Makes `ours` from the step's attributes of these names."""

    def make(step: Any, inputs: Inputs) -> T.Transform:
        arguments = {name: _plain(getattr(step, name)) for name in names}
        if "fill" in names:
            arguments["fill"] = _plain(_fill(step, inputs))
        if "antialias" in names:  # Pillow always antialiases, and nearest neighbour never does.
            is_nearest = "nearest" in str(step.interpolation).lower()
            arguments["antialias"] = inputs.is_pil or is_nearest or step.antialias
        return ours(**arguments)

    return make


def _random_crop(step: Any, inputs: Inputs) -> T.Transform:
    padding = _plain(step.padding)
    if padding is not None and ".v2." in type(step).__module__:
        left, right, top, bottom = padding
        padding = left, top, right, bottom
    options = {
        "pad_if_needed": step.pad_if_needed,
        "fill": _fill(step, inputs),
        "padding_mode": step.padding_mode,
    }
    return T.RandomCrop(_plain(step.size), padding, **options)


def _random_erasing(step: Any, inputs: Inputs) -> T.Transform:
    value = "random" if step.value is None else _plain(step.value)
    if inputs.unit != 1 and (value == "random" or np.any(value)):
        raise ValueError("only zero is the same in every unit")
    return T.RandomErasing(step.p, _plain(step.scale), _plain(step.ratio), value)


def _timm_erasing(step: Any, inputs: Inputs) -> T.Transform:
    if step.rand_color or (step.per_pixel and inputs.unit != 1):
        raise ValueError("a random colour, or noise before the images are floats")
    ratio = math.exp(step.log_aspect_ratio[0]), math.exp(step.log_aspect_ratio[1])
    value = "random" if step.per_pixel else 0.0
    if step.max_count == 1:
        return T.RandomErasing(step.probability, (step.min_area, step.max_area), ratio, value)
    choices = [
        T.Compose([T.RandomErasing(1, (step.min_area / count, step.max_area / count), ratio, value)] * count)
        for count in range(step.min_count, step.max_count + 1)
    ]
    return T.RandomApply([T.RandomChoice(choices)], step.probability)


def _fixed_size_crop(step: Any, inputs: Inputs) -> T.Transform:
    return FixedSizeCrop((step.crop_height, step.crop_width), _plain(_fill(step, inputs)), step.padding_mode)


def _iou_crop(step: Any, inputs: Inputs) -> T.Transform:
    shapes = step.min_scale, step.max_scale, step.min_aspect_ratio, step.max_aspect_ratio
    return T.RandomIoUCrop(*shapes, tuple(step.options), step.trials)


_RESIZING = "interpolation", "antialias"
_COLOUR_MAKERS: dict[str, Callable[[Any, Inputs], T.Transform | None]] = {
    "ColorJitter": _like(T.ColorJitter, "brightness", "contrast", "saturation", "hue"),
    "GaussianBlur": _like(T.GaussianBlur, "kernel_size", "sigma"),
    "RandomGrayscale": _like(T.RandomGrayscale, "p"),
    "RandomSolarize": lambda step, inputs: T.RandomSolarize(step.threshold * inputs.unit, step.p),
    "RandomAdjustSharpness": lambda step, _: RandomEdit(Edit.SHARPNESS, step.p, step.sharpness_factor),
    "RandomAutocontrast": lambda step, _: RandomEdit(Edit.AUTOCONTRAST, step.p),
    "RandomEqualize": lambda step, _: RandomEdit(Edit.EQUALIZE, step.p),
    "RandomInvert": lambda step, _: RandomEdit(Edit.INVERT, step.p),
    "RandomPhotometricDistort": _like(
        T.RandomPhotometricDistort, "brightness", "contrast", "saturation", "hue", "p"
    ),
    "RandomPosterize": lambda step, _: RandomEdit(Edit.POSTERIZE, step.p, step.bits),
    "RandAugment": _like(
        T.RandAugment, "num_ops", "magnitude", "num_magnitude_bins", "interpolation", "fill"
    ),
    "TrivialAugmentWide": _like(T.TrivialAugmentWide, "num_magnitude_bins", "interpolation", "fill"),
    "timm.AutoAugment": lambda step, _: _timm.auto_augment(step),
    "timm.RandAugment": lambda step, _: _timm.rand_augment(step),
}
COLOUR = frozenset(_COLOUR_MAKERS)  # These need uint8.

_MAKERS: dict[str, Callable[[Any, Inputs], T.Transform | None]] = {
    **_COLOUR_MAKERS,
    "CenterCrop": _like(T.CenterCrop, "size"),
    "ConvertBoundingBoxFormat": _like(T.ConvertBoundingBoxFormat, "format"),
    "FixedSizeCrop": _fixed_size_crop,
    "Pad": _like(Border, "padding", "fill", "padding_mode"),
    "RandomAffine": _like(
        T.RandomAffine, "degrees", "translate", "scale", "shear", "interpolation", "fill", "center"
    ),
    "RandomCrop": _random_crop,
    "RandomErasing": _random_erasing,
    "RandomHorizontalFlip": _like(T.RandomHorizontalFlip, "p"),
    "RandomIoUCrop": _iou_crop,
    "RandomPerspective": _like(T.RandomPerspective, "distortion_scale", "p", "interpolation", "fill"),
    "RandomResize": _like(T.RandomResize, "min_size", "max_size", *_RESIZING),
    "RandomResizedCrop": _like(T.RandomResizedCrop, "size", "scale", "ratio", *_RESIZING),
    "RandomRotation": _like(T.RandomRotation, "degrees", "interpolation", "expand", "center", "fill"),
    "RandomShortestSize": _like(T.RandomShortestSize, "min_size", "max_size", *_RESIZING),
    "RandomVerticalFlip": _like(T.RandomVerticalFlip, "p"),
    "RandomZoomOut": _like(T.RandomZoomOut, "fill", "side_range", "p"),
    "Resize": _like(T.Resize, "size", "max_size", *_RESIZING),
    "SanitizeBoundingBoxes": _like(T.SanitizeBoundingBoxes, "min_size", "min_area"),
    "ScaleJitter": _like(T.ScaleJitter, "target_size", "scale_range", *_RESIZING),
    "timm.CenterCropOrPad": _like(_timm.CenterCropOrPad, "size", "fill", "padding_mode"),
    "timm.RandomErasing": _timm_erasing,
    "timm.RandomResizedCropAndInterpolation": _like(
        T.RandomResizedCrop, "size", "scale", "ratio", "interpolation"
    ),
    "timm.ResizeKeepRatio": lambda step, _: _timm.resize_keeping_ratio(step),
}
