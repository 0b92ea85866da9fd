"""Columns with a row for each object, such as boxes and their labels, as one array for many samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tensoryard.fields import Field, VaryingColumn
from tensoryard.format import Output


@dataclass(frozen=True)
class Rows:
    """The arrays of all samples, joined along their first dimension."""

    values: torch.Tensor
    counts: np.ndarray  # How many rows each sample has.

    @staticmethod
    def of(column: Any) -> Rows | None:
        """None if the samples have to be looked at one by one."""
        if isinstance(column, Rows):
            return column
        if isinstance(column, torch.Tensor):
            rows = column if column.ndim > 1 else column[:, None]
            return Rows(rows.flatten(0, 1), np.full(len(rows), rows.shape[1]))
        if not isinstance(column, VaryingColumn):
            return None
        shapes, spans = column.shapes(), column.spans[0]
        row_shapes = shapes[shapes[:, 0] > 0, 1:] if shapes[:, 0].any() else shapes[:, 1:]
        if not len(shapes) or (row_shapes != row_shapes[0]).any():
            return None
        numbers = np.frombuffer(bytearray().join(spans.views()), column.dtype.carrier)
        return Rows(column.dtype.tensor(numbers.reshape(shapes[:, 0].sum(), *row_shapes[0])), shapes[:, 0])

    @staticmethod
    def joined(samples: Sequence[torch.Tensor]) -> Rows:
        return Rows(torch.cat(list(samples)), np.array([len(sample) for sample in samples]))

    @property
    def owners(self) -> np.ndarray:
        """The sample that each row belongs to."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def __getitem__(self, samples: slice | np.ndarray) -> Rows:
        counts, starts = self.counts[samples], (self.counts.cumsum() - self.counts)[samples]
        rows = np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)
        return Rows(self.values[torch.from_numpy(rows)], counts)

    def where(self, kept: np.ndarray) -> Rows:
        counts = np.bincount(self.owners[kept], minlength=len(self.counts))
        return Rows(self.values[torch.from_numpy(kept)], counts)

    def merged(self, tiles: int) -> Rows:
        """Each `tiles` neighbouring samples as one."""
        return Rows(self.values, self.counts.reshape(-1, tiles).sum(1))

    def decode(self, output: Output) -> list[torch.Tensor]:
        return list(self.values.split(self.counts.tolist()))


def has_rows(field: Field) -> bool:
    """Whether `Rows.of` takes the field's column, whatever the batch."""
    return field.decoded_shape is not None and None not in field.decoded_shape[1:]
