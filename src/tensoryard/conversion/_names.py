"""Telling other libraries' steps apart by their classes' names, so that none of them has to be imported."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from tensoryard import transforms as T

TO_TENSOR = frozenset({"PILToTensor", "ToImage", "timm.MaybePILToTensor", "timm.ToNumpy"})
TO_FLOAT_TENSOR = frozenset({"ToTensor", "timm.MaybeToTensor", "timm.ToTensor"})
TO_DTYPE = frozenset({"ToDtype", "ConvertImageDtype"})
WITHOUT_EFFECT = frozenset(
    {"Identity", "ToPureTensor", "ClampBoundingBoxes"}
)  # Our boxes are always clipped.

_CONTAINERS = {"Compose", "RandomApply", "RandomChoice", "RandomOrder"}
# Both of these give an image of the type that they got.
_EDITS = WITHOUT_EFFECT | {
    *("ColorJitter", "GaussianBlur", "GaussianNoise", "JPEG", "LinearTransformation", "Normalize"),
    *("RandomAdjustSharpness", "RandomAutocontrast", "RandomChannelPermutation", "RandomEqualize"),
    *("RandomErasing", "RandomGrayscale", "RandomInvert", "RandomPhotometricDistort", "RandomPosterize"),
    *("RandomSolarize", "timm.RandomErasing"),
}
_MOVES = {
    *("AugMix", "AutoAugment", "CenterCrop", "ElasticTransform", "Pad", "RandAugment", "RandomAffine"),
    *("RandomCrop", "RandomHorizontalFlip", "RandomPerspective", "RandomResize", "RandomResizedCrop"),
    *("RandomRotation", "RandomShortestSize", "RandomVerticalFlip", "RandomZoomOut", "Resize", "ScaleJitter"),
    *("TrivialAugmentWide", "timm.AugMixAugment", "timm.AutoAugment", "timm.RandAugment"),
    "timm.ResizeKeepRatio",
}
_CONVERSIONS = TO_TENSOR | TO_FLOAT_TENSOR | TO_DTYPE | {"Grayscale", "RGB", "ToPILImage"}


def known_name(step: Any) -> str | None:
    """The name of a class of torchvision's, or "timm." and that of one of timm's. A subclass is not known.

    The detection presets live in torchvision's reference scripts, which users copy, so theirs is no package.
    """
    package, name = type(step).__module__.partition(".")[0], type(step).__name__
    if package == "timm":
        return f"timm.{name}"
    if package == "torchvision" or (package, name) == ("torch", "Identity"):
        return name
    if name == "FixedSizeCrop" and type(step).__module__.rpartition(".")[2] == "transforms":
        return name if hasattr(step, "crop_height") else None
    if name in ("DetectionPresetTrain", "DetectionPresetEval") and list(vars(step)) == ["transforms"]:
        return "Compose"
    return None


def name_of(step: Any) -> str:
    return getattr(step, "__name__", type(step).__name__)


def _derives_from(step: Any, packages: tuple[str, ...], name: str | None = None) -> bool:
    kinds = type(step).__mro__
    return any(
        kind.__module__.partition(".")[0] in packages and name in (None, kind.__name__) for kind in kinds
    )


def is_albumentations(step: Any) -> bool:
    return _derives_from(step, ("albumentations",))


def is_foreign(step: Any) -> bool:
    """Whether a step's class is or derives from the three libraries', or is a `Sequential` of such."""
    if type(step) is torch.nn.Sequential:
        return any(map(is_foreign, step))
    return known_name(step) is not None or _derives_from(step, ("torchvision", "timm", "albumentations"))


def flat(pipeline: Any) -> Iterator[Any]:
    """The steps of a pipeline that run in sequence."""
    if known_name(pipeline) == "Compose":
        yield from flat(pipeline.transforms)
    elif isinstance(pipeline, T.Compose):
        yield from flat(getattr(pipeline, "original", pipeline.transforms))
    elif isinstance(pipeline, list | tuple) or type(pipeline) in (torch.nn.Sequential, torch.nn.ModuleList):
        for step in pipeline:
            yield from flat(step)
    elif isinstance(pipeline, type) or not (callable(pipeline) or isinstance(pipeline, T.Transform)):
        raise TypeError(f"convert takes a transform, or a Compose or list of them; got {pipeline!r}")
    else:
        yield from _steps_of_preset(pipeline) or [pipeline]


def _steps_of_preset(preset: Any) -> list[Any] | None:
    """What a model's `weights.transforms()` does."""
    name = known_name(preset)
    if name not in ("ImageClassification", "SemanticSegmentation", "ObjectDetection"):
        return None
    from torchvision.transforms import v2  # It is installed, since the preset is one of its objects.

    steps = []
    if getattr(preset, "resize_size", None) is not None:
        steps.append(v2.Resize(preset.resize_size, preset.interpolation, antialias=preset.antialias))
    if name == "ImageClassification":
        steps.append(v2.CenterCrop(preset.crop_size))
    steps += [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    return steps if name == "ObjectDetection" else [*steps, v2.Normalize(preset.mean, preset.std)]


def keeps_type(step: Any) -> bool:
    """Whether a step is known to give the form, dtype and channels that it got."""
    if known_name(step) in _CONTAINERS:
        return all(map(keeps_type, flat(step.transforms)))
    return known_name(step) in _EDITS | _MOVES or isinstance(step, T.ImageTransform)


def keeps_places(step: Any) -> bool:
    """Whether a step is known to move no pixel, so that masks and boxes stay right beside it."""
    if known_name(step) in _CONTAINERS or _derives_from(step, ("albumentations",), "BaseCompose"):
        return all(map(keeps_places, flat(step.transforms)))
    if is_albumentations(step):
        return any(
            _derives_from(step, ("albumentations",), name) for name in ("ImageOnlyTransform", "ToTensorV2")
        )
    return known_name(step) in _EDITS | _CONVERSIONS
