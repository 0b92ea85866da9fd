"""Mixing neighbours in a batch: samples 0 and 1, 2 and 3, and so on."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from tensoryard.format import dtype_of, host_array
from tensoryard.image import mix_pairs
from tensoryard.transforms._arguments import checked_integer, finite_numbers
from tensoryard.transforms._random import Draws, anywhere, beta
from tensoryard.transforms._transform import BatchTransform, Context


class Columns(NamedTuple):
    """What is mixed, and how labels become weights. All steps of one policy must agree on it."""

    image: str
    label: str
    num_classes: int | None
    smoothing: float


class Pairs:
    """What is to be done to each pair of a batch. It is to MixUp what a canvas is to an image transform."""

    def __init__(self, count: int, size: np.ndarray) -> None:
        self.size = size  # (width, height)
        self.weights = np.ones(count)  # The share that each image keeps of itself.
        self.boxes = np.zeros((count, 4), np.int64)  # Rectangles that the two swap.
        self.active = np.ones(count, np.bool_)

    def branch(self, choices: np.ndarray, functions: Sequence[Callable[[], None]]) -> None:
        outer = self.active
        for number, function in enumerate(functions):
            self.active = outer & (choices == number)
            function()
        self.active = outer


@dataclass(frozen=True, kw_only=True)
class PairTransform(BatchTransform):
    alpha: float = 1.0
    num_classes: int | None = None
    image: str = "image"
    label: str = "label"
    smoothing: float = 0

    def __post_init__(self) -> None:
        if finite_numbers("alpha", self.alpha, 1)[0] <= 0:
            raise ValueError(f"alpha must be above 0; got {self.alpha!r}")
        if self.num_classes is not None:
            checked_integer("num_classes", self.num_classes, 1)
        if not 0 <= finite_numbers("smoothing", self.smoothing, 1)[0] <= 1:
            raise ValueError(f"smoothing must be from 0 to 1; got {self.smoothing!r}")

    @abstractmethod
    def draw(self, pairs: Pairs, draws: Draws) -> None: ...

    @property
    def columns(self) -> Columns:
        return Columns(self.image, self.label, self.num_classes, self.smoothing)

    def apply(self, batch: Any, context: Context) -> Any:
        return mixed(batch, self.columns, self.draw, context)


class MixUp(PairTransform):
    """Blend each pair of neighbours in the batch, by a weight that it draws from Beta(`alpha`, `alpha`).

    It goes in `batch_transforms`, and blends the column `image`. The column `label`, of class numbers below
    `num_classes` or of weights, becomes float32 weights of shape (B, num_classes), with label `smoothing`.
    With an even batch size, the result is the same on any number of ranks. The last sample of an odd batch
    stays as it is.

    Example:
        ty.Loader(table, 128, transforms=..., batch_transforms=[T.MixUp(alpha=0.8, num_classes=1000)])
    """

    def draw(self, pairs: Pairs, draws: Draws) -> None:
        np.copyto(pairs.weights, beta(self.alpha, draws), where=pairs.active)


class CutMix(PairTransform):
    """Swap a rectangle between each pair of neighbours, and mix their labels by its area.

    The share of the area is drawn from Beta(`alpha`, `alpha`), before clipping. `image`, `label`,
    `num_classes`, `smoothing` and the guarantees are as in `MixUp`.

    Example:
        T.RandomChoice([T.MixUp(alpha=0.8, num_classes=1000), T.CutMix(alpha=1.0, num_classes=1000)])
    """

    def draw(self, pairs: Pairs, draws: Draws) -> None:
        centres = anywhere(pairs.size - 1, draws.uniform(2))
        reach = (np.sqrt(1 - beta(self.alpha, draws))[:, None] / 2 * pairs.size).astype(np.int64)
        first, stop = np.maximum(centres - reach, 0), np.minimum(centres + reach, pairs.size)
        np.copyto(pairs.boxes, np.hstack([first, stop - first]), where=pairs.active[:, None])


def mixed(
    batch: MutableMapping[str, Any], columns: Columns, draw: Callable[[Pairs, Draws], None], context: Context
) -> MutableMapping[str, Any]:
    for argument, name in (("image", columns.image), ("label", columns.label)):
        if name not in batch:
            raise ValueError(f"there is no column {name!r} to mix, only {list(batch)}; pass {argument}=")
    images = batch[columns.image]
    if not isinstance(images, torch.Tensor) or images.ndim < 3:
        raise ValueError(
            f"mixing needs {columns.image!r} as one (B, C, H, W) tensor; crop or resize to one size"
        )
    weights = _class_weights(batch[columns.label], columns, context)

    count, (height, width) = len(images) // 2, images.shape[-2:]
    firsts, seconds = slice(0, 2 * count, 2), slice(1, 2 * count, 2)
    pairs = Pairs(count, np.array([width, height]))
    draw(pairs, context.draws[firsts])
    mix_pairs(images, pairs.weights, pairs.boxes)

    swapped = pairs.boxes[:, 2:].prod(1) / (width * height)
    given_away = (1 - pairs.weights) * (1 - swapped) + pairs.weights * swapped
    moved = (weights[seconds] - weights[firsts]) * given_away[:, None].astype(np.float32)
    weights[firsts] += moved
    weights[seconds] -= moved
    batch[columns.label] = torch.from_numpy(weights)
    return batch


def _class_weights(labels: Any, columns: Columns, context: Context) -> np.ndarray:
    """A new float32 matrix, smoothed."""
    name, classes, float32 = columns.label, columns.num_classes, dtype_of("float32")
    is_tensor = isinstance(labels, torch.Tensor)
    if is_tensor and labels.ndim == 2 and labels.shape[1] == (classes or labels.shape[1]) > 1:
        weights = context.output.empty(tuple(labels.shape), float32)
        weights[...] = (
            host_array(labels.float()) * (1 - columns.smoothing) + columns.smoothing / labels.shape[1]
        )
        return weights
    if not is_tensor or labels.ndim != 1 or labels.is_floating_point():
        got = f"{labels.dtype} of shape {tuple(labels.shape)}" if is_tensor else "a list"
        raise ValueError(f"{name!r} must hold class numbers, or (B, num_classes) weights; got {got}")
    if classes is None:
        raise ValueError(f"{name!r} holds class numbers, so mixing needs num_classes=")
    numbers = labels.numpy().astype(np.int64)
    for row in np.flatnonzero((numbers < 0) | (numbers >= classes)):
        raise ValueError(f"record {context.ids[row]} has {name} {numbers[row]}, but num_classes is {classes}")
    weights = context.output.empty((len(numbers), classes), float32)
    weights[...] = columns.smoothing / classes
    weights[np.arange(len(numbers)), numbers] += 1 - columns.smoothing
    return weights
