"""What the fields share whose values lie on an image, and follow it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensoryard.errors import SchemaError
from tensoryard.fields._field import Field
from tensoryard.storage import Buffer

Size = tuple[int, int]  # (height, width)


class Annotation(Field):
    """A field that belongs to the image field `image`, or to the table's only one."""

    image: str | None

    @abstractmethod
    def cells_on(self, value: Any, given: Size, stored: Size) -> Sequence[Buffer]:
        """As `to_cells`, on an image of the size `given`, which is stored in the size `stored`."""

    def renamed(self, names: Mapping[str, str]) -> Field:
        """This field in a view whose fields have new names. Those that `names` lacks are dropped."""
        return replace(self, image=names.get(self.image, self.image)) if self.image else self  # type: ignore[type-var]


class ObjectAnnotation(Annotation):
    """An annotation with a row for each object of its image."""

    @abstractmethod
    def count(self, cells: Sequence[Buffer]) -> int:
        """How many objects these cells hold."""


def checked_name(image: Any) -> str | None:
    if not isinstance(image, str | None):
        raise SchemaError(f"image is the name of an image field, like 'left'; got {image!r:.60}")
    return image


def nearest(values: np.ndarray, size: Size) -> np.ndarray:
    """Resize the last two dimensions, taking for each pixel the one under its centre."""
    for axis, length in zip((-2, -1), size):
        values = values.take((2 * np.arange(length) + 1) * values.shape[axis] // (2 * length), axis)
    return values
