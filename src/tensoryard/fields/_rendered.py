"""What the fields share whose values the native image kernels decode."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch

from tensoryard.fields._field import Field, LazyColumn, spans_of
from tensoryard.format import Output, Spans
from tensoryard.image import Canvas, Column, ImageBatch


class Rendered(Field):
    """Values of (..., H, W), whose steps record on a canvas."""

    size: tuple[int, int] | None  # The (height, width) of all values, if they are stacked.

    @abstractmethod
    def batch_of(self, spans: Sequence[Spans]) -> ImageBatch: ...

    def from_cells(self, cells: Sequence[memoryview]) -> torch.Tensor:
        return self.batch_of(spans_of(cells)).render(None)[0]

    def describe(self, value: torch.Tensor) -> str:
        return f"{value.shape[-1]} x {value.shape[-2]} pixels"

    def lazy_column(self, spans: Sequence[Spans], ids: np.ndarray) -> ImageColumn:
        return ImageColumn(self, spans, ids)


class ImageColumn(LazyColumn):
    _batch: ImageBatch | None = None

    @property
    def size(self) -> tuple[int, int] | None:
        return self.field.size

    @property
    def batch(self) -> ImageBatch:
        """Always the same object, since canvases of one batch share their decoding."""
        if self._batch is None:
            self._batch = self.field.batch_of(self.spans)
        return self._batch

    def decode(self, output: Output) -> Column:
        return self.batch.render(self.size, output.allocate)

    def stored(self, output: Output) -> Column:
        return [bytes(view) for view in self.spans[0].views()]

    def canvas(self, views: int = 1) -> Canvas:
        return Canvas(self.batch, self.size, self.ids, views)
