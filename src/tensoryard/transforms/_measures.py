"""Columns that say what became of an image, so that predictions can be mapped back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch

from tensoryard.image import Geometry


@dataclass(frozen=True)
class Measure(ABC):
    """A whole entry of a loader's `transforms`, under the name of the column that it makes."""

    column: str

    def __post_init__(self) -> None:
        if not isinstance(self.column, str):
            raise ValueError(
                f"{type(self).__name__} takes the name of an image's column; got {self.column!r}"
            )

    @abstractmethod
    def of(self, geometry: Geometry) -> torch.Tensor: ...


class SizeOf(Measure):
    """A new int64 column, (B, 2): the (height, width) of each upright image of `column`, as it is stored.

    Example:
        transforms={"image": [T.Resize((640, 640))], "size": T.SizeOf("image")}
    """

    def of(self, geometry: Geometry) -> torch.Tensor:
        return torch.from_numpy(np.array(geometry.before[:: geometry.tiles, ::-1], np.int64, order="C"))


class MatrixOf(Measure):
    """A new float32 column, (B, 3, 3), that maps (x, y, 1) in the stored image to `column`'s pixels.

    Its inverse maps predictions back. Of a mosaic, it is the map of the sample's own image.

    Example:
        transforms={"image": [T.Letterbox(640)], "matrix": T.MatrixOf("image")}
    """

    def of(self, geometry: Geometry) -> torch.Tensor:
        return torch.from_numpy(np.array(geometry.matrices[:: geometry.tiles], np.float32, order="C"))
