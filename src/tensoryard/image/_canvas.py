"""Records what is to be done to a batch of images. No pixel is touched before `finish`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from tensoryard.format import dtype_of
from tensoryard.image._batch import Allocate, Column, ImageBatch, Lookup, Program, UnreadableSample
from tensoryard.image._files import MAX_PIXELS
from tensoryard.image._geometry import Geometry
from tensoryard.image._steps import STEP, Interpolation, Padding, Step, StepKind
from tensoryard.image._tensors import checked_tensors, run_with_torch


class Canvas:
    """A batch of images with pending steps. It has `views` rows for each image, one after the other.

    Sizes and corners are rows of (x, y). Every argument is one value for all rows, or one for each. A fill is
    a number, or one for each of three channels. The native kernels run the steps on uint8 RGB and on masks,
    and torch runs them on any other (..., H, W) tensors.
    """

    def __init__(
        self, source: ImageBatch | Column, size: tuple[int, int] | None, ids: np.ndarray, views: int = 1
    ) -> None:
        self.size = size  # (height, width), if that is the same whatever the batch.
        if isinstance(source, torch.Tensor):
            self.size = source.shape[-2], source.shape[-1]
        self._source = source if isinstance(source, ImageBatch) else checked_tensors(source, ids)
        if isinstance(self._source, ImageBatch):
            sizes = self._source.sizes
        else:
            sizes = np.array([(tensor.shape[-1], tensor.shape[-2]) for tensor in self._source])
        self.contiguous = False  # Set it to get RGB images plane by plane, and not channels last.
        self._views = views
        self.ids, self.sizes = (ids, sizes) if views == 1 else (ids.repeat(views), sizes.repeat(views, 0))
        self._first_sizes = self.sizes
        self._active: np.ndarray | None = None
        self._native_steps: list[Step] = []
        self._first_row: int | None = None  # Set while a slice still shares its parent's native steps.
        self._lookup: Lookup | None = None
        self._torch_steps: list[Step] = []

    def __getitem__(self, images: slice) -> Canvas:
        """An independent canvas of these neighbouring images, with all their views."""
        start, stop, _ = images.indices(len(self._source))
        rows = slice(start * self._views, stop * self._views)
        part = object.__new__(Canvas)
        vars(part).update(vars(self))
        part._source, part.ids = self._source[start:stop], self.ids[rows]
        part.sizes, part._first_sizes = self.sizes[rows], self._first_sizes[rows]
        part._first_row = (self._first_row or 0) + rows.start
        part._torch_steps = [Step(kind, steps[rows]) for kind, steps in self._torch_steps]
        return part

    def _own_native_steps(self) -> list[Step]:
        """Cutting the steps waits until it is needed, since every batch is a slice and most only finish."""
        if self._first_row is None:
            return self._native_steps
        rows = slice(self._first_row, self._first_row + len(self.ids))
        return [Step(kind, steps[rows]) for kind, steps in self._native_steps]

    @property
    def is_rgb(self) -> bool:
        """Whether the images are uint8 with three channels, as colour edits need."""
        return isinstance(self._source, ImageBatch) and not self._source.mask_dtype and not self._lookup

    @property
    def geometry(self) -> Geometry:
        steps = [step for step in self._own_native_steps() + self._torch_steps if step.moves_pixels]
        return Geometry(self._first_sizes, self.sizes, self.size, tuple(steps))

    @property
    def mirrored(self) -> np.ndarray:
        """Which rows have had left and right swapped."""
        mirrored = np.zeros(len(self.ids), np.bool_)
        for step in self.geometry.steps:
            mirrored ^= step.rows["kind"] == StepKind.MIRROR
        return mirrored

    @property
    def active(self) -> np.ndarray:
        """Which rows the next step applies to."""
        return np.ones(len(self.ids), np.bool_) if self._active is None else self._active

    @contextmanager
    def only(self, which: np.ndarray) -> Iterator[None]:
        """Apply the steps inside to these rows alone."""
        size = self.size
        with self._narrowed(which):
            yield
        if self.size != size:
            self.size = None

    def branch(self, choices: np.ndarray, branches: Sequence[Callable[[], Any]]) -> None:
        """Give row i the steps that `branches[choices[i]]` records."""
        size, endings = self.size, set()
        for number, record in enumerate(branches):
            self.size = size
            with self._narrowed(choices == number):
                record()
            endings.add(self.size)
        self.size = endings.pop() if len(endings) == 1 else None

    @contextmanager
    def _narrowed(self, which: np.ndarray) -> Iterator[None]:
        outer = self._active
        self._active = which if outer is None else outer & which
        try:
            yield
        finally:
            self._active = outer

    def crop(self, corners: Any, sizes: Any, fill: Any = None, padding: Padding = Padding.CONSTANT) -> None:
        """Cut out rectangles. With a `fill` or another `padding` they may reach outside."""
        if fill is None and padding == Padding.CONSTANT:
            self._move(StepKind.CROP, sizes, corner=corners)
        else:
            self._move(StepKind.PAD, sizes, corner=corners, mode=padding, fill=0 if fill is None else fill)

    def resize(self, sizes: Any, interpolation: Any = Interpolation.BILINEAR) -> None:
        self._move(StepKind.RESIZE, sizes, mode=interpolation)

    def flip(self, which: np.ndarray, vertical: bool = False) -> None:
        self._record(StepKind.UPSIDE_DOWN if vertical else StepKind.MIRROR, size=self.sizes)["kind"] *= which

    def warp(
        self, matrices: Any, sizes: Any = None, interpolation: Any = Interpolation.NEAREST, fill: Any = 0
    ) -> None:
        """Pillow's affine transform: (x, y) shows what was at (ax + by + c, dx + ey + f)."""
        if sizes is None:
            self._record(StepKind.WARP, size=self.sizes, values=matrices, mode=interpolation, fill=fill)
        else:
            self._move(StepKind.WARP, sizes, values=matrices, mode=interpolation, fill=fill)

    def follow(self, geometry: Geometry, fill: Any = 0, nearest: bool | None = None) -> None:
        """Take the steps of a canvas that began with these sizes.

        By default only masks and integer tensors take the nearest pixel.
        """
        tensors = self._source if isinstance(self._source, list) else []
        if nearest is None:
            nearest = bool(tensors) and not any(t.is_floating_point() or t.is_complex() for t in tensors)
        if nearest and not self._torch_steps and {(t.ndim, t.is_cpu) for t in tensors} == {(2, True)}:
            self._read_as_masks(tensors)
        for kind, rows in geometry.steps:
            rows = rows.copy()
            rows["fill"] = fill
            if nearest and kind in (StepKind.RESIZE, StepKind.WARP):
                rows["mode"] = Interpolation.NEAREST
            self._append(Step(kind, rows))
        if geometry.steps:
            self.sizes, self.size = geometry.after, geometry.size

    def _read_as_masks(self, tensors: list[torch.Tensor]) -> None:
        if len({tensor.dtype for tensor in tensors}) == 1 and not tensors[0].is_floating_point():
            self._source = ImageBatch.of_pixels([t.numpy() for t in tensors], dtype_of(tensors[0].dtype))

    def erase(self, rects: np.ndarray, fill: Any = 0, seeds: np.ndarray | None = None) -> None:
        """Fill rectangles of (left, top, width, height), which lie inside the images.

        With `seeds`, which are any numbers, floating-point images get standard normal noise there.
        """
        kind = (
            StepKind.NOISE if seeds is not None else StepKind.ERASE_OUTPUT if self._lookup else StepKind.ERASE
        )
        rows = self._record(kind, corner=rects[..., :2], size=rects[..., 2:], fill=fill)
        if seeds is not None:
            rows["values"][:, 0] = seeds

    def edit(self, kind: Any, amount: Any = 0) -> None:
        """Change the colours by an `Edit`."""
        self._require_rgb()
        self._record(StepKind.EDIT, mode=kind)["values"][:, 0] = amount

    def blur(self, sigmas: np.ndarray, kernel_size: Any) -> None:
        """torchvision's Gaussian blur, with one sigma for each row, or two."""
        self._require_rgb()
        self._record(StepKind.BLUR, size=kernel_size)["values"][:, :2] = (
            sigmas if sigmas.ndim == 2 else sigmas[:, None]
        )

    def look_up(self, lookup: Lookup) -> None:
        """Replace each level as the images are written out. Of later steps, only erasing is native."""
        self._require_rgb()
        if self._active is not None:
            raise ValueError("Normalize changes the dtype, so it cannot apply to some samples only")
        self._lookup = lookup

    def _require_rgb(self) -> None:
        if not self.is_rgb:
            raise ValueError(
                "colour transforms need uint8 images of shape (3, H, W); put them before Normalize"
            )

    def _move(self, kind: StepKind, sizes: Any, **fields: Any) -> None:
        after = self._record(kind, size=sizes, **fields)["size"]
        if self._active is not None:
            np.copyto(after, self.sizes, where=~self._active[:, None])
        self.sizes = after
        self.size = None if isinstance(sizes, np.ndarray) else (int(sizes[1]), int(sizes[0]))

    def _record(self, kind: StepKind, **fields: Any) -> np.ndarray:
        rows = np.zeros(len(self.ids), STEP)
        rows["kind"] = int(kind) if self._active is None else self._active * int(kind)
        for name, value in fields.items():
            rows[name] = value
        self._append(Step(kind, rows))
        return rows

    def _append(self, step: Step) -> None:
        fused = not self._lookup or (self._lookup.is_float and step.kind >= StepKind.ERASE_OUTPUT)
        if not isinstance(self._source, ImageBatch) or self._torch_steps or not fused:
            self._torch_steps.append(step)
            return
        if self._source.mask_dtype and step.kind in (StepKind.PAD, StepKind.WARP, StepKind.ERASE):
            _check_fits(step.rows["fill"], self._source.mask_dtype.carrier)
        self._native_steps, self._first_row = [*self._own_native_steps(), step], None

    def finish(self, allocate: Allocate | None = None) -> Column:
        """Compute the images: stacked, in memory from `allocate`, if their size is fixed, and else a list."""
        if isinstance(self._source, ImageBatch):
            return _render(self._source, [self], allocate)[0]
        _check_pixel_counts(self.sizes, self.ids)
        return self._run_torch_steps([tensor for tensor in self._source for _ in range(self._views)])

    def _program(self) -> Program:
        """The native part of the work."""
        if self.size is None or self.size[0] * self.size[1] > MAX_PIXELS:
            _check_pixel_counts(self.sizes, self.ids)
        if not self._torch_steps:
            return Program(self._native_steps, self.sizes, self.size, self._lookup, self._first_row or 0)
        steps = self._own_native_steps()
        sizes = [self._first_sizes] + [step.rows["size"] for step in steps if step.moves_pixels]
        return Program(steps, sizes[-1], None, self._lookup)

    def _after_kernels(self, column: Column) -> Column:
        if self._torch_steps:
            return self._run_torch_steps(list(column))
        if not self.contiguous:
            return column
        return (
            column.contiguous()
            if isinstance(column, torch.Tensor)
            else list(map(torch.Tensor.contiguous, column))
        )

    def _run_torch_steps(self, images: Sequence[torch.Tensor]) -> Column:
        tensors = [run_with_torch(image, self._torch_steps, row) for row, image in enumerate(images)]
        return torch.stack(tensors) if self.size else tensors


def finish_together(canvases: Sequence[Canvas], allocate: Allocate | None = None) -> list[Column]:
    """Finish each canvas. Those of the same stored images share one decode of each."""
    columns: dict[Canvas, Column] = {}
    groups: dict[bytes, tuple[ImageBatch, list[Canvas]]] = {}
    for canvas in canvases:
        if isinstance(source := canvas._source, ImageBatch):
            groups.setdefault(source.sources.tobytes(), (source, []))[1].append(canvas)
        else:
            columns[canvas] = canvas.finish(allocate)
    for source, group in groups.values():
        columns.update(zip(group, _render(source, group, allocate)))
    return [columns[canvas] for canvas in canvases]


def _render(source: ImageBatch, canvases: Sequence[Canvas], allocate: Allocate | None) -> list[Column]:
    try:
        columns = source.run([canvas._program() for canvas in canvases], allocate)
    except UnreadableSample as error:
        # The steps may be to blame. Only the kernels know which images between them are held whole.
        for canvas in canvases:
            failed = canvas[error.row : error.row + 1]
            for step in failed.geometry.steps:
                _check_pixel_counts(step.rows["size"], failed.ids)
        raise
    return list(map(Canvas._after_kernels, canvases, columns))


def _check_pixel_counts(sizes: np.ndarray, ids: np.ndarray) -> None:
    for row in np.flatnonzero(sizes.prod(1, np.float64) > MAX_PIXELS):
        width, height = sizes[row]
        raise ValueError(
            f"record {ids[row]} would be {width} x {height}, over {MAX_PIXELS:,} pixels"
        ) from None


def _check_fits(fills: np.ndarray, dtype: np.dtype) -> None:
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for fill in fills[~((fills >= low) & (fills <= high) & (fills % 1 == 0))]:
        raise ValueError(f"fill={fill:g} is not a number that a mask of {dtype} can hold")
