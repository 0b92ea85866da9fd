"""A processor's options as native steps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np

from tensoryard import transforms as T
from tensoryard.compat.transformers._arguments import Clips, Features, Images, JoinedPatches, PaddedPatches
from tensoryard.compat.transformers._resizing import (
    CenterCropRoundedDown,
    ResizeToMultiples,
    ResizeToPatches,
    ResizeWithinEdges,
)
from tensoryard.compat.transformers._whisper import is_whisper, whisper_step
from tensoryard.image import Canvas

_FILTERS = range(4)  # Pillow's nearest, Lanczos, bilinear and bicubic.
_REPRODUCED = {
    *("do_convert_rgb", "do_resize", "size", "resample", "do_center_crop", "crop_size", "do_pad", "pad_size"),
    *("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std", "data_format"),
    *("patch_size", "max_num_patches", "merge_size", "temporal_patch_size", "min_pixels", "max_pixels"),
}
# These concern how the work is done, what goes in, or text and annotations.
_WITHOUT_EFFECT = {
    *("device", "return_tensors", "disable_grouping", "input_data_format", "default_to_square"),
    *("image_seq_length", "format", "do_convert_annotations"),
}


def convert(processor: Any) -> T.Compose:
    """Native steps that give a batch what `processor` would: the same keys, shapes and dtypes.

    It takes the image processors of CLIP, ViT, SigLIP, SigLIP 2, Qwen2-VL to Qwen3-VL, DETR and VideoMAE,
    Whisper's feature extractor, or a whole processor that holds one of them. It does not tokenize. The
    keys take the column's place in the batch. Any other class, or an option that is not reproduced, raises
    ValueError.

    Example:
        processor = AutoImageProcessor.from_pretrained("google/vit-base-patch16-224")
        loader = ty.Loader("photos", 64, transforms={"image": convert(processor)})
        features = model(pixel_values=next(iter(loader))["pixel_values"])
    """
    if is_whisper(processor) and hasattr(processor, "image_processor"):
        raise ValueError(
            "the processor takes images and sounds; pass its .image_processor or its .feature_extractor"
        )
    if is_whisper(processor):
        return T.Compose([whisper_step(processor), Features("input_features")])
    whole, processor = processor, getattr(processor, "image_processor", processor)
    kind = type(processor)
    # Of the class itself, since a subclass may compute anything.
    family = kind.__name__.removesuffix("Fast").removesuffix("Pil").removesuffix("ImageProcessor")
    if family not in _FAMILIES or not kind.__module__.startswith("transformers."):
        raise ValueError(
            f"convert knows the image processors of {', '.join(_FAMILIES)} and Whisper's feature extractor, "
            f"not {kind.__name__}; call that in a Python step instead"
        )
    options = _Options(processor)
    options.refuse_unknown()
    for name, value in _imposed_by(whole).items():
        if name not in _WITHOUT_EFFECT and options[name] != value:
            raise ValueError(
                f"{type(whole).__name__} calls its image processor with {name}={value!r}, where that has "
                f"{options[name]!r}; pass its .image_processor, set as you mean it"
            )
    options.allow("data_format", None, "channels_first")
    options.allow("pad_size", None)
    steps = _FAMILIES[family](options)
    return T.Compose([OnWhite(), *steps] if options["do_convert_rgb"] else steps)


def _imposed_by(whole: Any) -> dict[str, Any]:
    """The options that a whole processor passes to its image processor at each call."""
    defaults = getattr(getattr(whole, "valid_processor_kwargs", None), "_defaults", {})
    return {**defaults.get("images_kwargs", {}), **(getattr(whole, "images_kwargs", None) or {})}


@dataclass(frozen=True)
class OnWhite(T.ImageTransform):
    """Blends transparent pixels on white as they are decoded."""

    def draw(self, canvas: Canvas, draws: T.Draws) -> None:
        canvas.blend_alpha_on(255)


class _Options:
    def __init__(self, processor: Any) -> None:
        self._processor = processor

    def __getitem__(self, name: str) -> Any:
        return getattr(self._processor, name, None)

    def refuse(self, name: str) -> NoReturn:
        raise ValueError(
            f"convert does not reproduce {type(self._processor).__name__} with {name}={self[name]!r}; call "
            "it in a Python step instead"
        )

    def allow(self, name: str, *values: Any) -> None:
        if self[name] not in values:
            self.refuse(name)

    def refuse_unknown(self) -> None:
        """An option that we know nothing of, as a later transformers may add, must be at its default."""
        kind = type(self._processor)
        for name in self._processor.valid_kwargs.__annotations__:
            if name not in _REPRODUCED | _WITHOUT_EFFECT:
                self.allow(name, getattr(kind, name, None))

    def sides(self, name: str) -> dict[str, int]:
        return {key: value for key, value in dict(self[name] or {}).items() if value}

    @property
    def interpolation(self) -> int:
        # torchvision's nearest neighbour takes other pixels than Pillow's.
        is_pillows = type(self._processor).__name__.endswith("Pil")
        self.allow("resample", *(_FILTERS if is_pillows else _FILTERS[1:]))
        return int(self["resample"])

    @property
    def normalize(self) -> T.Normalize | None:
        """(level * rescale_factor - mean) / std. Normalize divides the level by 255 instead."""
        if not self["do_rescale"] and not self["do_normalize"]:
            return None
        scale = 255 * (self["rescale_factor"] if self["do_rescale"] else 1)
        statistics = (self["image_mean"], self["image_std"]) if self["do_normalize"] else (0, 1)
        mean, std = (tuple((np.ravel(each) / scale).tolist()) for each in statistics)
        return T.Normalize(mean, std)


def _resize(options: _Options) -> list[T.Step]:
    if not options["do_resize"]:
        return []
    match options.sides("size"):
        case {"shortest_edge": shortest, "longest_edge": longest, **others} if not others:
            return [ResizeWithinEdges(shortest, longest, interpolation=options.interpolation)]
        case {"shortest_edge": shortest, **others} if not others:
            return [T.Resize(shortest, options.interpolation)]
        case {"height": height, "width": width, **others} if not others:
            return [T.Resize((height, width), options.interpolation)]
    options.refuse("size")


def _crop(options: _Options) -> list[T.Step]:
    """Only within the image, since the processors' two backends pad differently."""
    if not options["do_center_crop"]:
        return []
    crop, size = options.sides("crop_size"), options.sides("size") if options["do_resize"] else {}
    least = 0 if "longest_edge" in size else size.get("shortest_edge", 0)
    if set(crop) != {"height", "width"} or any(crop[side] > size.get(side, least) for side in crop):
        options.refuse("crop_size")
    return [CenterCropRoundedDown((crop["height"], crop["width"]))]


def _plain(options: _Options, handover: type[Images] = Images) -> list[T.Step]:
    options.allow("do_pad", None, False)
    steps, normalize = _resize(options) + _crop(options), options.normalize
    if normalize is not None:
        steps.append(normalize)
    return [*steps, T.Stack(), handover(normalize)]


def _detr(options: _Options) -> list[T.Step]:
    steps, normalize = _resize(options), options.normalize
    if normalize is not None:
        steps.append(normalize)
    if options["do_pad"]:
        return [*steps, T.Pad(mask="pixel_mask"), Images(normalize, ("pixel_mask",))]
    return [*steps, T.Stack(), Images(normalize)]


def _for_patches(options: _Options) -> T.Normalize:
    options.allow("do_resize", True)
    if (normalize := options.normalize) is None:
        options.refuse("do_rescale")
    return normalize


def _qwen(options: _Options) -> list[T.Step]:
    patch, merge, size = options["patch_size"], options["merge_size"], options.sides("size")
    # As in its call, these two win over `size` if they were set later.
    areas = (
        options["min_pixels"] or size.get("shortest_edge"),
        options["max_pixels"] or size.get("longest_edge"),
    )
    if not (areas[0] and areas[1]):
        options.refuse("size")
    return [
        ResizeToMultiples(patch * merge, areas[0], areas[1], interpolation=options.interpolation),
        JoinedPatches(_for_patches(options), patch, merge, options["temporal_patch_size"]),
    ]


def _siglip2(options: _Options) -> list[T.Step]:
    patch, patches = options["patch_size"], options["max_num_patches"]
    resize = ResizeToPatches(patch, patches, interpolation=options.interpolation)
    return [resize, PaddedPatches(_for_patches(options), patch, patches)]


_FAMILIES: dict[str, Callable[[_Options], list[T.Step]]] = {
    "CLIP": _plain,
    "ViT": _plain,
    "Siglip": _plain,
    "Siglip2": _siglip2,
    "Qwen2VL": _qwen,
    "Detr": _detr,
    "VideoMAE": partial(_plain, handover=Clips),
}
