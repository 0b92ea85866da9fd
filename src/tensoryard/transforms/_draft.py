"""A column on its way through its chain."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from functools import reduce
from typing import Any, Protocol

import numpy as np
import PIL.Image
import torch

from tensoryard.fields import Array, Boxes, Field, LazyColumn, Rendered
from tensoryard.format import Output
from tensoryard.image import Canvas, Column, Geometry, rgb_of
from tensoryard.transforms._fields import refuse_channels_last
from tensoryard.transforms._rows import Rows
from tensoryard.transforms._track import BoxFilter, KeptRows, Lead, StoredBoxes, Track


class Pending(Protocol):
    """Values that a step has left in a form of its own, for a later step that knows it."""

    def decode(self, output: Output) -> Column: ...


# Values stay stored bytes, or notes on a canvas, until a step needs them as tensors.
Values = LazyColumn | Canvas | Pending | Column


class Batches(list[Any]):
    """A column that its last step has already cut into batches."""


@dataclasses.dataclass
class Draft:
    """Each step changes the `values`, and may leave something for the batch or for other columns."""

    name: str
    field: Field | None  # None where a step is called on one image.
    values: Values
    stacked: bool = False  # The samples must end up in one tensor, whatever Python steps make of them.

    # What the steps may read of other columns.
    leaders: Mapping[str, Lead] = dataclasses.field(default_factory=dict)
    boxes: tuple[StoredBoxes, ...] = ()
    grid: np.ndarray | None = None  # Crops keep to it, so that a smaller follower loses no sharpness.

    # What they leave.
    added: dict[str, Column] = dataclasses.field(default_factory=dict)
    filters: tuple[BoxFilter, ...] = ()
    box_format: Boxes | None = None
    padded: tuple[int, int] | None = None
    kept: KeptRows | None = None  # If the values are boxes.
    canvases: list[Canvas] = dataclasses.field(default_factory=list)  # One more after each decoding.

    def part(self, samples: slice, views: int) -> Draft:
        """An independent draft of some samples, with `views` rows each. Only a canvas can be cut."""
        assert isinstance(self.values, Canvas)
        canvas, rows = self.values[samples], slice(samples.start * views, samples.stop * views)
        part = Draft(
            self.name, self.field, canvas, self.stacked, box_format=self.box_format, canvases=[canvas]
        )
        part.filters = tuple(each[rows] for each in self.filters)
        part.boxes = tuple(each[rows] for each in self.boxes)
        part.grid = None if self.grid is None else self.grid[rows]
        part.added = {name: column[rows].clone() for name, column in self.added.items()}  # type: ignore[union-attr]
        return part

    @property
    def track(self) -> Track:
        """All that has happened so far to values that have been a canvas."""
        geometry = reduce(Geometry.then, [canvas.geometry for canvas in self.canvases])
        return Track(geometry, self.filters, self.box_format, self.padded)

    def decoded(self, output: Output) -> Column:
        """Make the values a tensor or a list."""
        values = self.values
        if isinstance(values, LazyColumn):
            values.check_alike()
        if not isinstance(values, torch.Tensor | list):
            values = values.finish(output.allocate) if isinstance(values, Canvas) else values.decode(output)
        self.values = values
        self.note_stacking()
        return values

    def note_stacking(self) -> None:
        """Values that come out stacked as they are now must stay so."""
        if isinstance(self.values, Canvas):
            self.stacked |= self.values.size is not None and not self.values.ragged
        else:
            self.stacked |= isinstance(self.values, torch.Tensor)

    def rows(self, output: Output) -> Rows | None:
        """The values as one array, if they can be joined without looking at each."""
        return Rows.of(self.values) or Rows.of(self.decoded(output))

    def canvas(self, ids: np.ndarray) -> Canvas:
        """Make the values a canvas."""
        if isinstance(self.values, Canvas):
            return self.values
        if isinstance(self.values, LazyColumn) and isinstance(self.field, Rendered):
            return self.begin(self.values.canvas())
        column = self.decoded(Output())
        if isinstance(self.field, Array) and isinstance(column, list) and isinstance(column[0], torch.Tensor):
            refuse_channels_last(column[0].shape, f"an image step on {self.name!r}")
        return self.begin(
            Canvas(list(map(as_tensor, column)) if isinstance(column, list) else column, None, ids)
        )

    def begin(self, canvas: Canvas) -> Canvas:
        if self.stacked:
            stack_if_alike(canvas)
        if self.grid is not None:
            canvas.grid = self.grid
        self.values = canvas
        self.canvases.append(canvas)
        return canvas


def as_tensor(sample: Any) -> Any:
    """A PIL image as an RGB tensor, and anything else as it is."""
    if isinstance(sample, PIL.Image.Image):
        return torch.from_numpy(np.array(rgb_of(sample))).permute(2, 0, 1)
    return sample


def stack_if_alike(canvas: Canvas) -> None:
    """Have images that happen to be of one size written straight into one tensor."""
    if len(canvas.sizes) and (canvas.sizes == canvas.sizes[0]).all():
        width, height = canvas.sizes[0].tolist()
        canvas.size = height, width
