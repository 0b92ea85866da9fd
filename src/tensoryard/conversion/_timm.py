"""timm's own steps, which differ from torchvision's of the same names."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensoryard import transforms as T
from tensoryard.image import Canvas, Edit

_FULL_MAGNITUDE = 10
_ENHANCERS = {
    "Brightness": Edit.BRIGHTNESS,
    "Color": Edit.SATURATION,
    "Contrast": Edit.CONTRAST,
    "Sharpness": Edit.SHARPNESS,
}


@dataclass(frozen=True)
class Op:
    """What timm's AugmentOp holds."""

    name: str
    p: float
    magnitude: float
    magnitude_std: float  # Infinity means uniform from 0 to the magnitude.
    magnitude_max: float
    translate_pixels: float
    translate_share: float

    @classmethod
    def of(cls, op: Any) -> Op:
        shifts = op.hparams.get("translate_const", 0), op.hparams.get("translate_pct", 0.45)
        return cls(
            op.name, op.prob, op.magnitude, op.magnitude_std, op.magnitude_max or _FULL_MAGNITUDE, *shifts
        )

    def drawn(
        self, uniform: np.ndarray, noise: np.ndarray, extra: np.ndarray, sizes: np.ndarray
    ) -> T.Operation:
        """The operation for each image. `noise` is standard normal, and `extra` is another uniform row."""
        if math.isinf(self.magnitude_std):
            magnitude = self.magnitude * uniform
        else:
            magnitude = self.magnitude + max(self.magnitude_std, 0) * noise
        level = magnitude.clip(0, self.magnitude_max) / _FULL_MAGNITUDE
        signed = np.where(extra < 0.5, -level, level)
        match self.name:
            case "AutoContrast" | "Equalize" | "Invert":
                return T.Operation(Edit[self.name.upper()])
            case name if name in _ENHANCERS:
                return T.Operation(_ENHANCERS[name], 0.1 + 1.8 * level)
            case name if name.removesuffix("Increasing") in _ENHANCERS:
                return T.Operation(
                    _ENHANCERS[name.removesuffix("Increasing")], np.maximum(1 + 0.9 * signed, 0.1)
                )
            case "Posterize":
                return T.Operation(Edit.POSTERIZE, np.floor(4 * level).clip(0, 8))
            case "PosterizeIncreasing":
                return T.Operation(Edit.POSTERIZE, (4 - np.floor(4 * level)).clip(0, 8))
            case "PosterizeOriginal":
                return T.Operation(Edit.POSTERIZE, (4 + np.floor(4 * level)).clip(0, 8))
            case "Solarize" | "SolarizeIncreasing" as name:
                threshold = np.minimum(np.floor(256 * level), 256)
                return T.Operation(Edit.SOLARIZE, threshold if name == "Solarize" else 256 - threshold)
            case "SolarizeAdd":
                return T.Operation(Edit.SOLARIZE_ADD, np.minimum(np.floor(110 * level), 128))
            case "Desaturate":
                return T.Operation(Edit.SATURATION, 0.5 - 0.5 * np.minimum(level, 1))
            case "GaussianBlur":
                return T.Operation(Edit.BOX_BLUR, 0.1 + 1.9 * np.minimum(level, 1))
            case "GaussianBlurRand":
                return T.Operation(Edit.BOX_BLUR, 0.1 + (2 * np.minimum(level, 1) - 0.1) * extra)
            case "Rotate":
                return T.Operation(T.Warp.ROTATE, 30 * signed)
            case "ShearX" | "ShearY" as name:
                return T.Operation(T.Warp[f"SHEAR_{name[-1]}"], 0.3 * signed)
            case "TranslateX" | "TranslateY" as name:
                return T.Operation(T.Warp[f"TRANSLATE_{name[-1]}"], self.translate_pixels * signed)
            case "TranslateXRel":
                return T.Operation(T.Warp.TRANSLATE_X, self.translate_share * signed * sizes[:, 0])
            case "TranslateYRel":
                return T.Operation(T.Warp.TRANSLATE_Y, self.translate_share * signed * sizes[:, 1])
        raise ValueError(f"timm's operation {self.name!r} is not known")


@dataclass(frozen=True, repr=False)
class _Layers(T.ImageTransform):
    """Applies one of `ops` in each layer, with that op's own probability."""

    ops: tuple[Op, ...]
    interpolation: Any
    fill: Any
    moves = T.Moves.AT_RANDOM

    def __repr__(self) -> str:
        return f"timm's {self.name} of {len(self.ops)} operations"

    def record_layers(self, canvas: Canvas, layers: np.ndarray, draws: T.Draws) -> None:
        """`layers` has rows of each image's op, where one past the last means none."""
        chances = np.array([*(op.p for op in self.ops), 0])
        for number, choices in enumerate(layers):
            uniform = draws.of(number).uniform(5)
            noise = T.normal(uniform[3:])
            operations = [op.drawn(uniform[1], noise, uniform[2], canvas.sizes) for op in self.ops]
            operations.append(T.Operation(Edit.NONE))
            choices = np.where(uniform[0] < chances[choices], choices, len(self.ops))
            T.record_layer(canvas, operations, choices, self.interpolation, self.fill, draws.of(number))


@dataclass(frozen=True, repr=False)
class RandAugment(_Layers):
    num_layers: int
    weights: tuple[float, ...] | None  # With these, no op is picked twice for one image.

    def draw(self, canvas: Canvas, draws: T.Draws) -> None:
        if self.weights is None:
            layers = T.integers(len(self.ops), draws.uniform(self.num_layers))
        else:  # The order in which exponential clocks ring is a weighted draw without replacement.
            times = -np.log1p(-draws.uniform(len(self.ops))) / np.maximum(self.weights, 1e-300)[:, None]
            layers = times.argsort(0)[: self.num_layers]
        self.record_layers(canvas, layers, draws)


@dataclass(frozen=True, repr=False)
class AutoAugment(_Layers):
    policies: tuple[tuple[int, ...], ...]  # Each is as many ops, by their numbers.

    def draw(self, canvas: Canvas, draws: T.Draws) -> None:
        self.record_layers(
            canvas, np.array(self.policies)[T.integers(len(self.policies), draws.uniform(1)[0])].T, draws
        )


def _shared(ops: list[Any]) -> tuple[tuple[Op, ...], Any, Any]:
    """The ops, with the interpolation and the fill that they have in common."""
    if not ops or any(type(op).__name__ != "AugmentOp" or op.kwargs != ops[0].kwargs for op in ops):
        raise ValueError("the operations are not timm's own, or differ in their interpolation or fill")
    return tuple(map(Op.of, ops)), ops[0].kwargs["resample"], ops[0].kwargs["fillcolor"]


def rand_augment(step: Any) -> RandAugment:
    weights = None if step.choice_weights is None else tuple(step.choice_weights)
    return RandAugment(*_shared(list(step.ops)), step.num_layers, weights)


def auto_augment(step: Any) -> AutoAugment:
    ops, depth = [op for policy in step.policy for op in policy], max(map(len, step.policy))
    numbers = [
        [ops.index(op) for op in policy] + [len(ops)] * (depth - len(policy)) for policy in step.policy
    ]
    return AutoAugment(*_shared(ops), tuple(map(tuple, numbers)))


@dataclass(frozen=True)
class ResizeKeepRatio(T.ImageTransform):
    """Resize to cover `target` (height, width) or, with `longest=1`, to fit within it."""

    target: tuple[int, int]
    longest: float
    interpolation: Any
    moves = T.Moves.PREDICTABLY

    def draw(self, canvas: Canvas, draws: T.Draws) -> None:
        ratios = canvas.sizes / self.target[::-1]
        ratio = ratios.max(1) * self.longest + ratios.min(1) * (1 - self.longest)
        sizes = np.rint(canvas.sizes / ratio[:, None]).astype(np.int64).clip(1)
        canvas.resize(sizes, T.drawn_interpolation(self.interpolation, draws))


def resize_keeping_ratio(step: Any) -> ResizeKeepRatio | None:
    if step.random_scale_prob or step.random_aspect_prob:
        return None
    return ResizeKeepRatio(step.size, step.longest, step.interpolation)


@dataclass(frozen=True)
class CenterCropOrPad(T.CenterCrop):
    size: tuple[int, int]
    fill: Any
    padding_mode: str

    def draw(self, canvas: Canvas, draws: T.Draws) -> None:
        size, mode = self.size[::-1], T.checked_mode(self.padding_mode)
        canvas.crop(T.centred(canvas.sizes - size), size, fill=T.checked_fill(self.fill), padding=mode)
