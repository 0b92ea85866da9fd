"""The base of decoders and transforms."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from tensoryard.image import Canvas
from tensoryard.transforms import Draws

__all__ = ["Operation"]


class _Context(NamedTuple):
    """What an operation may know of its batch, and of its place in the pipeline."""

    ids: np.ndarray
    draws: Draws  # The same for all operations; `draws.of(*stream)` are this one's own.
    stream: tuple[str | int, ...]
    channels_first: bool


class Operation:
    """A step of a pipeline. Its attributes may change between epochs. Only the built-in ones can run."""

    _gives_tensor = False  # As in FFCV, a pipeline without such a step gives NumPy arrays.

    def _run(self, batch: Any, context: _Context) -> Any:
        """The operation on a whole batch, which it may change."""
        return batch


@dataclass(eq=False)
class _ImageOperation(Operation):
    """An operation that the native kernels can do, also along with the decode."""

    def __post_init__(self) -> None:
        nobody = np.zeros(0, np.int64)
        self._draw(Canvas([], None, nobody), Draws((), nobody))  # A bad argument raises where it was given.

    def _draw(self, canvas: Canvas, draws: Draws) -> None:
        raise NotImplementedError

    def _run(self, batch: torch.Tensor, context: _Context) -> torch.Tensor:
        if batch.ndim != 4:
            raise ValueError(f"{self} needs images with channels; got a batch of shape {tuple(batch.shape)}")
        canvas = Canvas(batch if context.channels_first else batch.movedim(-1, 1), None, context.ids)
        self._draw(canvas, context.draws.of(*context.stream))
        images: Any = canvas.finish()
        return images if context.channels_first else images.movedim(1, -1).contiguous()
