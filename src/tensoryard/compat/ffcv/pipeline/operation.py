"""The base of decoders and transforms."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from tensoryard.compat.ffcv.pipeline.allocation_query import AllocationQuery
from tensoryard.compat.ffcv.pipeline.state import State
from tensoryard.image import Canvas
from tensoryard.transforms import Draws

__all__ = ["AllocationQuery", "Operation", "State"]


class _Context(NamedTuple):
    """What an operation may know of its batch, and of its place in the pipeline."""

    ids: np.ndarray
    draws: Draws  # The same for all operations; `draws.of(*stream)` are this one's own.
    stream: tuple[str | int, ...]
    channels_first: bool
    shared: dict[Any, Any]  # What the operations on this batch leave for each other.


class Operation:
    """A step of a pipeline. The attributes of a built-in one may change between epochs.

    A custom one defines `generate_code` and `declare_state_and_memory`, as in FFCV. Its code is not compiled,
    and runs on several of the loader's threads at once.

    >>> class Invert(Operation):
    ...     def declare_state_and_memory(self, previous_state):
    ...         return previous_state, AllocationQuery(previous_state.shape, previous_state.dtype)
    ...     def generate_code(self):
    ...         return lambda images, scratch: np.subtract(255, images, out=scratch)
    """

    _gives_tensor = False  # As in FFCV, a pipeline without such a step gives NumPy arrays.

    def generate_code(self) -> Callable[..., Any]:
        """A function of (batch, scratch) that returns the batch. With `with_indices` it also gets the ids."""
        raise NotImplementedError(
            f"{type(self).__name__} has no code to generate; it runs only in a Loader, as a step of its own"
        )

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Any]:
        """The state after this operation, and its scratch memory: an AllocationQuery, several, or None."""
        return previous_state, AllocationQuery(
            previous_state.shape, previous_state.dtype, previous_state.device
        )

    def generate_code_for_shared_state(self) -> Callable[[Any], Any] | None:
        """A function that fills the shared memory, once for each batch. The code gets that memory last."""
        return None

    def declare_shared_memory(self, previous_state: State) -> Any:
        """The memory that all pipelines with this operation share, asked for as scratch memory is."""
        return None

    def accept_field(self, field: Any) -> None:
        self.field = field

    def accept_globals(self, metadata: np.ndarray, memory_read: Callable[[Any, Any], np.ndarray]) -> None:
        """The field's entry for each sample, and the function that reads what an entry points to."""
        self.metadata, self.memory_read = metadata, memory_read

    def _run(self, batch: Any, context: _Context) -> Any:
        """A built-in operation on a whole batch, which it may change."""
        return batch


def overrides(kind: type, method: str) -> bool:
    """Whether the class has this method from a user, not from the adapter."""
    owner = next(base for base in kind.__mro__ if method in vars(base))
    return not owner.__module__.startswith("tensoryard.")


def is_custom(kind: type[Operation]) -> bool:
    return overrides(kind, "generate_code")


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
