"""Records what is to be done to a batch of images. No pixel is touched before `finish`."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch

from tensoryard.image._batch import Allocate, Column, ImageBatch, Lookup
from tensoryard.image._files import MAX_PIXELS
from tensoryard.image._steps import STEP, Geometry, Step, StepKind
from tensoryard.image._tensors import checked_tensors, run_with_torch


class Canvas:
    """A batch of images with pending steps.

    Sizes and corners are rows of (x, y). Every argument is one value for all images, or one for each. The
    native kernels run the steps on uint8 RGB, and torch runs them on any other (..., H, W) tensors.
    """

    def __init__(self, source: ImageBatch | Column, size: tuple[int, int] | None, ids: np.ndarray) -> None:
        self.size = size  # (height, width), if that is the same whatever the batch.
        self.ids = ids
        if isinstance(source, torch.Tensor):
            self.size = source.shape[-2], source.shape[-1]
        self._source = source if isinstance(source, ImageBatch) else checked_tensors(source, ids)
        if isinstance(self._source, ImageBatch):
            self.sizes = self._source.sizes
        else:
            self.sizes = np.array([(tensor.shape[-1], tensor.shape[-2]) for tensor in self._source])
        self._first_sizes = self.sizes
        self._native_steps: list[Step] = []
        self._lookup: Lookup | None = None
        self._torch_steps: list[Step] = []

    def __getitem__(self, rows: slice) -> Canvas:
        part = copy.copy(self)
        part._source, part.ids = self._source[rows], self.ids[rows]
        part.sizes, part._first_sizes = self.sizes[rows], self._first_sizes[rows]
        part._native_steps = [Step(step.kind, step.rows[rows]) for step in self._native_steps]
        part._torch_steps = [Step(step.kind, step.rows[rows]) for step in self._torch_steps]
        return part

    @property
    def is_rgb(self) -> bool:
        """Whether the images are uint8 with three channels, as colour edits need."""
        return isinstance(self._source, ImageBatch) and self._lookup is None

    @property
    def geometry(self) -> Geometry:
        steps = [step for step in self._native_steps + self._torch_steps if step.kind < StepKind.ERASE]
        return Geometry(self._first_sizes, self.sizes, self.size, tuple(steps))

    @property
    def mirrored(self) -> np.ndarray:
        """Which images have had left and right swapped."""
        mirrored = np.zeros(len(self.ids), np.bool_)
        for step in self.geometry.steps:
            mirrored ^= step.rows["kind"] == StepKind.MIRROR
        return mirrored

    def crop(self, corners: Any, sizes: Any, fill: Any = None) -> None:
        """Cut out rectangles. With `fill`, a number or one for each channel, they may reach outside."""
        if fill is None:
            self._reshape(StepKind.CROP, sizes, corner=corners)
        else:
            self._reshape(StepKind.PAD, sizes, corner=corners, fill=fill)

    def resize(self, sizes: Any) -> None:
        self._reshape(StepKind.RESIZE, sizes)

    def flip(self, which: np.ndarray) -> None:
        self._record(StepKind.MIRROR, size=self.sizes)["kind"] *= which

    def erase(self, rects: np.ndarray, fill: Any = 0) -> None:
        """Fill rectangles of (left, top, width, height), which lie inside the images."""
        self._record(StepKind.ERASE, corner=rects[..., :2], size=rects[..., 2:], fill=fill)

    def edit(self, kind: Any, amount: Any = 0) -> None:
        """Change the colours by an `Edit`."""
        if not self.is_rgb:
            raise ValueError(
                "colour transforms need uint8 images of shape (3, H, W); put them before Normalize"
            )
        self._record(StepKind.EDIT, mode=kind)["values"][:, 0] = amount

    def look_up(self, lookup: Lookup) -> None:
        """Replace each level of these RGB images, as they are written out."""
        assert self.is_rgb
        self._lookup = lookup

    def _reshape(self, kind: StepKind, sizes: Any, **fields: Any) -> None:
        self.sizes = self._record(kind, size=sizes, **fields)["size"]
        self.size = None if isinstance(sizes, np.ndarray) else (sizes[1], sizes[0])

    def _record(self, kind: StepKind, **fields: Any) -> np.ndarray:
        rows = np.zeros(len(self.ids), STEP)
        rows["kind"] = kind
        for name, value in fields.items():
            rows[name] = value
        (self._native_steps if self.is_rgb else self._torch_steps).append(Step(kind, rows))
        return rows

    def finish(self, allocate: Allocate | None = None) -> Column:
        """Compute the images: stacked, in memory from `allocate`, if their size is fixed, and else a list."""
        if self.size is None or self.size[0] * self.size[1] > MAX_PIXELS:
            for row in np.flatnonzero(self.sizes.prod(1) > MAX_PIXELS):
                width, height = self.sizes[row]
                raise ValueError(
                    f"record {self.ids[row]} would be {width} x {height}, over {MAX_PIXELS:,} pixels"
                )
        column: Column | ImageBatch = self._source
        if isinstance(column, ImageBatch):
            moves = [step.rows["size"] for step in self._native_steps if step.kind < StepKind.ERASE]
            sizes, size = moves[-1] if moves else self._first_sizes, None if self._torch_steps else self.size
            column = column.run(self._native_steps, self._lookup, sizes, size, allocate)
            if not self._torch_steps:
                return column
        tensors = [run_with_torch(image, self._torch_steps, row) for row, image in enumerate(column)]
        return torch.stack(tensors) if self.size else tensors
