"""The base of decoders and transforms."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tensoryard.transforms import Draws, ImageTransform, Normalize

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

    def _kernel(self) -> ImageTransform | Normalize | None:
        """This operation as a transform of ty.Loader, if the native image kernels can do it."""
        return None

    def _run(self, batch: Any, context: _Context) -> Any:
        """The operation on a whole batch, where it is not fused with the decode. It may change `batch`."""
        return batch
