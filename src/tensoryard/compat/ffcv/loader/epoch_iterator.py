"""What iterating over a Loader gives."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tensoryard.compat.ffcv._epoch import Epoch
from tensoryard.loader import Batch

__all__ = ["EpochIterator"]


class EpochIterator:
    """One epoch's tuples."""

    def __init__(self, batches: Iterator[Batch], epoch: Epoch) -> None:
        self._batches, self._epoch = batches, epoch

    def __iter__(self) -> EpochIterator:
        return self

    def __next__(self) -> tuple[Any, ...]:
        return self._epoch.finish(next(self._batches))

    def close(self) -> None:
        """End the epoch's threads now. Dropping the iterator does the same."""
        self._batches = iter(())
