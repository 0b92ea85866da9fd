"""What the fields share whose values are image files, which the native kernels decode."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch

from tensoryard.fields._field import Field, LazyColumn
from tensoryard.format import Output, Spans, address_of
from tensoryard.image import Canvas, Column, ImageBatch


class Rendered(Field):
    takes_files = True
    size: tuple[int, int] | None  # The (height, width) of all values, if they are stacked.

    @abstractmethod
    def batch_of(self, spans: Sequence[Spans]) -> ImageBatch: ...

    def from_cells(self, cells: Sequence[memoryview]) -> torch.Tensor:
        arrays = [np.frombuffer(cell, np.uint8) for cell in cells]
        spans = [Spans(np.array([address_of(array)]), array.size, arrays) for array in arrays]
        return self.batch_of(spans).render(None)[0]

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

    def canvas(self) -> Canvas:
        return Canvas(self.batch, self.size, self.ids)
