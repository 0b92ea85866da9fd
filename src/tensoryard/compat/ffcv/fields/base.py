"""The base of the field types."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tensoryard.compat.ffcv.pipeline.operation import Operation

__all__ = ["ARG_TYPE", "Field"]

ARG_TYPE = np.dtype([("", "<u1", 1024)])
Malloc = Callable[[int], tuple[int, np.ndarray]]


class Field:
    """A custom field defines the five methods here, or derives from a built-in field and overrides some.

    >>> class Caption(BytesField):
    ...     def encode(self, destination, text, malloc):
    ...         super().encode(destination, np.frombuffer(text.encode(), np.uint8), malloc)
    >>> DatasetWriter("captions.beton", {"text": Caption()}).from_indexed_dataset([("a cat",)])
    >>> loader = Loader("captions.beton", 1, custom_fields={"text": Caption})
    """

    @property
    def metadata_type(self) -> np.dtype:
        """The type of each sample's entry."""
        raise NotImplementedError(f"{type(self).__name__} must define metadata_type")

    def encode(self, destination: np.ndarray, field: Any, malloc: Malloc) -> None:
        """Fill in the entry `destination[0]` for a value. `malloc(size)` gives an address and its bytes."""
        raise NotImplementedError(f"{type(self).__name__} must define encode")

    def get_decoder_class(self) -> type[Operation]:
        """The decoder of a pipeline that names none."""
        raise NotImplementedError(f"{type(self).__name__} must define get_decoder_class")

    def to_binary(self) -> Any:
        """The field's arguments, as an ARG_TYPE. They are stored with the dataset."""
        return np.zeros(1, ARG_TYPE)[0]

    @classmethod
    def from_binary(cls, binary: np.ndarray) -> Field:
        """The field for the 1,024 bytes that `to_binary` gave."""
        return cls.__new__(cls)  # It stored no arguments, and its constructor may want some.
