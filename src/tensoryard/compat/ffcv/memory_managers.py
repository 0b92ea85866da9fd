"""FFCV's way to read an allocation by its address, outside a Loader."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from tensoryard.compat.ffcv.reader import Reader, _read_memory

__all__ = ["OSCacheManager", "ProcessCacheManager"]


class _Context(nullcontext[None]):
    def __init__(self, reader: Reader) -> None:
        super().__init__()
        self.state, self._reader = self, reader

    def __getitem__(self, address: int) -> np.ndarray:
        sample, number = divmod(address, self._reader.page_size)
        return self._reader._memory(self._reader.field_names[number], np.array([sample]))[address]


class OSCacheManager:
    """Reads what `reader.alloc_table` lists for the built-in fields.

    >>> read, context = manager.compile_reader(), manager.schedule_epoch(batches)
    >>> data = read(reader.alloc_table["ptr"][0], context.state)
    """

    def __init__(self, reader: Reader) -> None:
        self.reader = reader

    def schedule_epoch(self, schedule: Any) -> _Context:
        return _Context(self.reader)

    def compile_reader(self) -> Callable[[Any, Any], np.ndarray]:
        return _read_memory


ProcessCacheManager = OSCacheManager  # Tables are read in one way, whatever `os_cache` is.
