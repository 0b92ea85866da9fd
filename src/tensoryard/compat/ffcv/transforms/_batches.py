"""Operations on whole batches: conversions, mixing, and changes by sample id."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tensoryard.compat.ffcv.pipeline.operation import Operation, _Context
from tensoryard.format import dtype_of

_MIXED_AT_A_TIME = 1 << 16  # Values. Their float copies stay in the cache.


class _TensorOperation(Operation):
    _gives_tensor = True


class ToTensor(_TensorOperation):
    pass


@dataclass(eq=False)
class ToDevice(_TensorOperation):
    device: torch.device | str | int
    non_blocking: bool = True

    def _run(self, batch: torch.Tensor, context: _Context) -> torch.Tensor:
        return batch.to(self.device)


@dataclass(eq=False)
class ToTorchImage(_TensorOperation):
    """From (B, H, W, C) to (B, C, H, W)."""

    channels_last: bool = True
    convert_back_int16: bool = True

    def _run(self, batch: torch.Tensor, context: _Context) -> torch.Tensor:
        if self.convert_back_int16 and batch.dtype == torch.int16:
            batch = batch.view(torch.float16)
        images = batch.permute(0, 3, 1, 2)
        return images if self.channels_last else images.contiguous()


@dataclass(eq=False)
class Convert(_TensorOperation):
    target_dtype: Any

    def _run(self, batch: torch.Tensor, context: _Context) -> torch.Tensor:
        return batch.type(self.target_dtype)


@dataclass(eq=False)
class View(_TensorOperation):
    target_dtype: Any

    def _run(self, batch: torch.Tensor, context: _Context) -> torch.Tensor:
        return batch.view(dtype_of(self.target_dtype).in_torch)


class Squeeze(_TensorOperation):
    """torch's `squeeze`: with no `dims`, a batch of one sample loses its first dimension too."""

    def __init__(self, *dims: int) -> None:
        self.dims = dims

    def _run(self, batch: torch.Tensor, context: _Context) -> torch.Tensor:
        return batch.squeeze(*self.dims)


@dataclass(eq=False)
class ModuleWrapper(_TensorOperation):
    """Calls a module with each batch, on the thread that iterates, but outside its autocast and autograd."""

    module: torch.nn.Module

    def _run(self, batch: torch.Tensor, context: _Context) -> Any:
        kind = batch.device.type if isinstance(batch, torch.Tensor) else "cpu"
        has_autocast = torch.amp.is_autocast_available(kind)
        with torch.no_grad(), torch.autocast(kind, enabled=False) if has_autocast else nullcontext():
            return self.module(batch)


@dataclass(eq=False)
class _Mixup(Operation):
    alpha: float
    same_lambda: bool

    def __post_init__(self) -> None:
        if not self.alpha > 0:
            raise ValueError(f"alpha must be above 0; got {self.alpha!r}")

    def _weights(self, context: _Context) -> np.ndarray:
        """Each sample's own share. Images and labels get the same, since the batch alone decides."""
        (rng,) = context.draws[-1:].of("mixup").generators()
        weights = rng.beta(self.alpha, self.alpha, 1 if self.same_lambda else len(context.ids))
        return np.broadcast_to(weights.astype(np.float32), len(context.ids))


class ImageMixup(_Mixup):
    """Blend each sample with the one before it in the batch."""

    def _run(self, batch: torch.Tensor, context: _Context) -> torch.Tensor:
        images = batch.numpy()
        weights, mixed = self._weights(context).reshape(-1, *[1] * (images.ndim - 1)), np.empty_like(images)
        step, exact = max(1, _MIXED_AT_A_TIME // images[0].size), np.promote_types(images.dtype, np.float32)
        for start in range(0, len(images), step):
            rows = slice(start, min(start + step, len(images)))
            partners = images[np.arange(rows.start, rows.stop) - 1].astype(exact)
            mixed[rows] = partners + weights[rows] * (images[rows] - partners)
        return torch.from_numpy(mixed)


class LabelMixup(_Mixup):
    """Rows of (own label, partner's label, own weight), to go with an ImageMixup of the same arguments."""

    def _run(self, batch: torch.Tensor, context: _Context) -> torch.Tensor:
        labels = batch.numpy().reshape(len(context.ids), -1)[:, 0].astype(np.float32)
        return torch.from_numpy(np.stack([labels, np.roll(labels, 1), self._weights(context)], 1))


@dataclass(eq=False)
class MixupToOneHot(_TensorOperation):
    """From LabelMixup's rows to a weight for each class."""

    num_classes: int

    def _run(self, batch: torch.Tensor, context: _Context) -> torch.Tensor:
        weights = torch.stack([batch[:, 2], 1 - batch[:, 2]], 1)
        return batch.new_zeros(len(batch), self.num_classes).scatter_add_(1, batch[:, :2].long(), weights)


def _among(ids: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    return np.flatnonzero(ordered.searchsorted(ids, "right") > ordered.searchsorted(ids, "left"))


class Poison(Operation):
    """Blend `mask`, of opacity `alpha` at each pixel, into the images with the record ids `indices`."""

    def __init__(
        self, mask: np.ndarray, alpha: np.ndarray, indices: Any, clamp: tuple[float, float] = (0, 255)
    ) -> None:
        self.mask, self.alpha, self.clamp = mask, alpha, clamp
        self.indices = np.sort(np.asarray(indices, np.int64))

    def _run(self, batch: torch.Tensor, context: _Context) -> torch.Tensor:
        images, rows, opacity = batch.numpy(), _among(context.ids, self.indices), self.alpha[..., None]
        blended = images[rows] * (1.0 - opacity) + self.mask.astype(np.float64) * opacity
        images[rows] = blended.astype(np.float32).clip(*self.clamp)
        return batch


class ReplaceLabel(Operation):
    """Give the records `indices` another label."""

    def __init__(self, indices: Any, new_label: int) -> None:
        self.indices, self.new_label = np.sort(np.asarray(indices, np.int64)), new_label

    def _run(self, batch: torch.Tensor, context: _Context) -> torch.Tensor:
        batch.numpy()[_among(context.ids, self.indices)] = self.new_label
        return batch
