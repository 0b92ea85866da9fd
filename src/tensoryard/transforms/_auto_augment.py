"""Policies that pick operations at random. Each layer is one edit and one warp, whatever was picked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from tensoryard.image import Canvas, Edit
from tensoryard.transforms._affine import matrices, turning
from tensoryard.transforms._arguments import (
    Fill,
    Interpolations,
    checked_fill,
    checked_integer,
    drawn_interpolation,
)
from tensoryard.transforms._random import Draws, integers
from tensoryard.transforms._transform import ImageTransform, Moves


class Warp(IntEnum):
    """Operations beside the `Edit`s, which are not negative. Amounts are slopes, pixels and degrees."""

    SHEAR_X = -1
    SHEAR_Y = -2
    TRANSLATE_X = -3
    TRANSLATE_Y = -4
    ROTATE = -5


class Operation(NamedTuple):
    kind: Edit | Warp
    amount: Any = 0  # One number, or one for each image.


def record_layer(
    canvas: Canvas,
    operations: Sequence[Operation],
    choices: np.ndarray,
    interpolation: Interpolations,
    fill: Fill,
    draws: Draws,
) -> None:
    """Give image i the operation `choices[i]`."""
    kinds, amounts = np.array([each.kind for each in operations])[choices], np.zeros(len(choices))
    for number, operation in enumerate(operations):
        np.copyto(amounts, operation.amount, where=choices == number)
    is_warp = kinds < 0
    canvas.edit(np.where(is_warp, Edit.NONE, kinds), np.where(is_warp, 0, amounts))

    warps = matrices(turning(np.where(kinds == Warp.ROTATE, -amounts, 0)), canvas.sizes / 2)
    for kind, entry in {Warp.SHEAR_X: 1, Warp.TRANSLATE_X: 2, Warp.SHEAR_Y: 3, Warp.TRANSLATE_Y: 5}.items():
        np.copyto(warps[:, entry], amounts, where=kinds == kind)
    with canvas.only(is_warp):
        canvas.warp(
            warps, None, drawn_interpolation(interpolation, draws, resizing=False), checked_fill(fill)
        )


class _Strongest(NamedTuple):
    """How far the operations go at the highest magnitude."""

    shear: float
    shifts: np.ndarray  # Rows of (across, down), in pixels.
    degrees: float
    factor: float
    dropped_bits: int


def _operations(strongest: _Strongest, level: Any, for_sign: np.ndarray) -> list[Operation]:
    """torchvision's fourteen operations, at a `level` from 0 to 1."""
    signed = np.where(for_sign < 0.5, -level, level)
    across, down = np.trunc(strongest.shifts * signed[:, None]).T
    factor = 1 + strongest.factor * signed
    return [
        Operation(Edit.NONE),
        Operation(Warp.SHEAR_X, strongest.shear * signed),
        Operation(Warp.SHEAR_Y, strongest.shear * signed),
        Operation(Warp.TRANSLATE_X, across),
        Operation(Warp.TRANSLATE_Y, down),
        Operation(Warp.ROTATE, strongest.degrees * signed),
        Operation(Edit.BRIGHTNESS, factor),
        Operation(Edit.SATURATION, factor),
        Operation(Edit.CONTRAST, factor),
        Operation(Edit.SHARPNESS, factor),
        Operation(Edit.POSTERIZE, np.rint(8 - strongest.dropped_bits * level)),
        Operation(Edit.SOLARIZE, np.ceil(np.round(255 * (1 - level), 6))),
        Operation(Edit.AUTOCONTRAST),
        Operation(Edit.EQUALIZE),
    ]


@dataclass(frozen=True)
class RandAugment(ImageTransform):
    """Apply `num_ops` of torchvision's fourteen operations, each picked at random, at one `magnitude`.

    `magnitude` is from 0 to `num_magnitude_bins` - 1. Shears, shifts and turns use `interpolation`, and fill
    with the colour `fill`. timm's RandAugment differs: `compat.torchvision.convert` gives that one.

    Example:
        [T.RandomResizedCrop(224), T.RandAugment(num_ops=2, magnitude=9)]
    """

    num_ops: int = 2
    magnitude: int = 9
    num_magnitude_bins: int = 31
    interpolation: Interpolations = "nearest"
    fill: Fill = None
    moves = Moves.AT_RANDOM

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        highest = checked_integer("num_magnitude_bins", self.num_magnitude_bins, 2) - 1
        level = checked_integer("magnitude", self.magnitude, 0, highest) / highest
        strongest = _Strongest(0.3, canvas.sizes * (150 / 331), 30, 0.9, 4)
        for layer in range(checked_integer("num_ops", self.num_ops, 0, 100)):
            for_choice, for_sign = draws.of(layer).uniform(2)
            operations = _operations(strongest, level, for_sign)
            choices = integers(len(operations), for_choice)
            record_layer(canvas, operations, choices, self.interpolation, self.fill, draws.of(layer))


@dataclass(frozen=True)
class TrivialAugmentWide(ImageTransform):
    """Apply one of torchvision's fourteen operations, at one of `num_magnitude_bins` magnitudes, at random.

    Shears, shifts and turns use `interpolation`, and fill with the colour `fill`.

    Example:
        [T.RandomResizedCrop(176), T.RandomHorizontalFlip(), T.TrivialAugmentWide(interpolation="bilinear")]
    """

    num_magnitude_bins: int = 31
    interpolation: Interpolations = "nearest"
    fill: Fill = None
    moves = Moves.AT_RANDOM

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        bins = checked_integer("num_magnitude_bins", self.num_magnitude_bins, 2)
        for_choice, for_sign, for_level = draws.uniform(3)
        strongest = _Strongest(0.99, np.array([32, 32]), 135, 0.99, 6)
        operations = _operations(strongest, integers(bins, for_level) / (bins - 1), for_sign)
        choices = integers(len(operations), for_choice)
        record_layer(canvas, operations, choices, self.interpolation, self.fill, draws)
