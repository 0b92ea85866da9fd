"""Records what is to be done to a batch of images. No pixel is touched before `finish`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from tensoryard.format import dtype_of
from tensoryard.image._batch import ImageBatch
from tensoryard.image._geometry import Geometry
from tensoryard.image._recording import Recording, Work, run_together
from tensoryard.image._render import Allocate, Column, Lookup, Stacker, Statistics
from tensoryard.image._steps import (
    DTYPES,
    NUMBER_TYPES,
    STEP,
    Content,
    Interpolation,
    Padding,
    Step,
    StepKind,
)
from tensoryard.image._tensors import batch_of_tensors

_SKIP = int(StepKind.SKIP)
_FILLING = (StepKind.PAD, StepKind.WARP, StepKind.ERASE)


class Canvas:
    """A batch of images with pending steps. It has `views` rows for each image, one after the other.

    Sizes and corners are rows of (x, y). Every argument is one value for all rows, or one for each. A fill is
    a number, or one for each of three channels. Only uint8 RGB has colours to change; every other step also
    takes masks, native pixels and any (..., H, W) tensors.
    """

    def __init__(
        self, source: ImageBatch | Column, size: tuple[int, int] | None, ids: np.ndarray, views: int = 1
    ) -> None:
        self.size = size  # (height, width), if that is the same whatever the batch.
        if isinstance(source, torch.Tensor):
            self.size = source.shape[-2], source.shape[-1]
        if not isinstance(source, ImageBatch):
            source = batch_of_tensors(source, ids)
        sizes = source.sizes
        self.ids, self.sizes = (ids, sizes) if views == 1 else (ids.repeat(views), sizes.repeat(views, 0))
        self.ragged = source.is_ragged  # Set it to get a list even of images of one size.
        self.planar = False  # Set it to get RGB contiguous, and not channels last.
        self.grid: int | np.ndarray | None = None  # Set it to round crops down to multiples of it.
        self._source, self._views, self._first_sizes = source.for_views(views), views, self.sizes
        self._recording = Recording(len(self.ids))
        self._active: np.ndarray | None = None
        self._output_padding: tuple[tuple[int, int], Any] | None = None

    def __getitem__(self, images: slice) -> Canvas:
        """An independent canvas of these neighbouring images, with all their views."""
        start, stop, _ = images.indices(len(self.ids) // self._views)
        rows, copies = slice(start * self._views, stop * self._views), self._source.copies
        part = object.__new__(Canvas)
        vars(part).update(vars(self), _active=None)
        part._source, part.ids = self._source[start * copies : stop * copies], self.ids[rows]
        part.sizes, part._first_sizes = self.sizes[rows], self._first_sizes[rows]
        part.grid = self.grid[rows] if isinstance(self.grid, np.ndarray) else self.grid
        part._recording = self._recording.of_rows(rows.start, rows.stop)
        return part

    @property
    def is_rgb(self) -> bool:
        """Whether the images are uint8 with three channels, as colour edits need."""
        return self._source.content == Content.RGB and not self._recording.numbers

    @property
    def channels(self) -> np.ndarray:
        """How many each stored image has, once for each view. For instance masks, how many objects."""
        return self._source.channels.repeat(self._views // self._source.copies)

    @property
    def dtypes(self) -> set[torch.dtype]:
        """Those of the images, before any step."""
        return self._source.dtypes

    @property
    def can_normalize(self) -> bool:
        """Whether `normalize` takes the images. RGB has `look_up` for that."""
        is_new = self._source.content == Content.SAMPLES and not self._recording.numbers
        return is_new and self.dtypes <= set(NUMBER_TYPES)

    @property
    def geometry(self) -> Geometry:
        if not self._source.tiles.steps:
            return Geometry(self._first_sizes, self.sizes, self.size, self._recording.moves())
        tile_steps = tuple(step for step in self._source.tiles.steps if step.moves_pixels)
        return Geometry(self._source.stored_sizes, self.sizes, self.size, self._recording.moves(), tile_steps)

    @property
    def mirrored(self) -> np.ndarray:
        """Which rows have had an odd number of horizontal flips. The geometry's counts vertical ones too."""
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
        if self.grid is not None:
            corners = corners - corners % np.reshape(self.grid, (-1, 1))
        if fill is None and padding == Padding.CONSTANT:
            self._move(StepKind.CROP, self._on_grid(sizes), corner=corners)
        else:
            fill = 0 if fill is None else fill
            self._move(StepKind.PAD, self._on_grid(sizes), corner=corners, mode=padding, fill=fill)

    def resize(self, sizes: Any, interpolation: Any = Interpolation.BILINEAR) -> None:
        self._move(StepKind.RESIZE, self._on_grid(sizes), mode=interpolation)

    def _on_grid(self, sizes: Any) -> Any:
        """A size that is the same whatever the batch stays as it is."""
        if self.grid is None or not isinstance(sizes, np.ndarray):
            return sizes
        grid = np.reshape(self.grid, (-1, 1))
        return np.maximum(sizes - sizes % grid, grid)

    def flip(self, which: np.ndarray, vertical: bool = False) -> None:
        with self._narrowed(which):
            self._record(StepKind.UPSIDE_DOWN if vertical else StepKind.MIRROR, size=self.sizes)

    def warp(
        self, matrices: Any, sizes: Any = None, interpolation: Any = Interpolation.NEAREST, fill: Any = 0
    ) -> None:
        """Pillow's transform: (x, y) shows what was at (ax + by + c, dx + ey + f) / (gx + hy + 1).

        Rows of six numbers are affine, and rows of eight are perspectives.
        """
        values = np.zeros((len(self.ids), 8))
        values[:, : np.shape(matrices)[-1]] = matrices
        if sizes is None:
            self._record(StepKind.WARP, size=self.sizes, values=values, mode=interpolation, fill=fill)
        else:
            self._move(StepKind.WARP, sizes, values=values, mode=interpolation, fill=fill)

    def join(self, tiles: int, corners: Any, sizes: Any, fill: Any = 0) -> None:
        """Make a mosaic of `sizes` from every `tiles` rows, whose top left corners go to `corners`.

        Tiles are clipped to their mosaic, and must not overlap. Each mosaic is then one row.
        """
        if self._active is not None:
            raise ValueError("a mosaic cannot apply to some samples only")
        rows = np.zeros(len(self.ids), STEP)
        rows["kind"], rows["corner"], rows["fill"] = StepKind.PAD, np.negative(corners), fill
        rows["size"] = np.repeat(sizes, tiles, 0) if np.ndim(sizes) == 2 else sizes
        self._join(tiles, Step(StepKind.PAD, rows))
        self.size = None if isinstance(sizes, np.ndarray) else (int(sizes[1]), int(sizes[0]))

    def _join(self, tiles: int, places: Step) -> None:
        if self._recording.numbers or self._source.tiles.steps or self._views != 1 or len(self.ids) % tiles:
            raise ValueError(f"a mosaic takes {tiles} images for each sample, once, before Normalize")
        self._append(places)
        self._source = self._source.joined(tiles, self._recording.steps, self.ids)
        self.ids, self._recording = self.ids[::tiles], Recording(len(self._source))
        self.sizes = self._first_sizes = self._source.sizes
        self.grid = self.grid[::tiles] if isinstance(self.grid, np.ndarray) else self.grid

    def follow(self, geometry: Geometry, fill: Any = 0, interpolation: Interpolation | None = None) -> None:
        """Take the steps of a canvas that began with sizes that `geometry.fits`.

        By default they keep their filters, but masks and integer tensors take the nearest pixel.
        """
        if interpolation is None and self._source.holds_whole_numbers:
            interpolation = Interpolation.NEAREST
        geometry = geometry.scaled_to(self.sizes).drawn_with(fill, interpolation)
        for step in geometry.tile_steps[:-1]:
            self._append(step)
        if geometry.tile_steps:
            self._join(geometry.tiles, geometry.tile_steps[-1])
        for step in geometry.steps:
            self._append(step)
        if geometry.steps or geometry.tile_steps:
            self.sizes, self.size = geometry.after, geometry.size

    def blend_alpha_on(self, level: int) -> None:
        """Decode transparent files onto this grey, whenever it is called. Else their alpha is dropped."""
        self._source = self._source.blended_on(level)

    def keep(self, kept: np.ndarray) -> None:
        """Leave out instances. `kept` has a bool for each stored object of each row, or of each tile."""
        self._source = self._source.keeping(kept)

    def erase(self, rects: np.ndarray, fill: Any = 0, seeds: np.ndarray | None = None) -> None:
        """Fill rectangles of (left, top, width, height), which lie inside the images.

        With `seeds`, which are any numbers, floating-point images get standard normal noise there.
        """
        looked_up = isinstance(self._recording.numbers, Lookup)
        kind = StepKind.NOISE if seeds is not None else StepKind.ERASE_OUTPUT if looked_up else StepKind.ERASE
        rows = self._record(kind, corner=rects[..., :2], size=rects[..., 2:], fill=fill)
        if seeds is not None:
            rows["values"][:, 0] = seeds

    def edit(self, kind: Any, amount: Any = 0) -> None:
        """Change the colours by an `Edit`. One with several amounts takes a row of them for each image."""
        self._require_rgb()
        amounts = amount if np.ndim(amount) == 2 else np.reshape(amount, (-1, 1))
        self._record(StepKind.EDIT, mode=kind)["values"][:, : amounts.shape[1]] = amounts

    def blur(self, sigmas: np.ndarray, kernel_size: Any) -> None:
        """torchvision's Gaussian blur, with one sigma for each row, or two."""
        self._require_rgb()
        self._record(StepKind.BLUR, size=kernel_size)["values"][:, :2] = (
            sigmas if sigmas.ndim == 2 else sigmas[:, None]
        )

    def look_up(self, lookup: Lookup) -> None:
        """Replace each level as the images are written out. Later steps but erasing take a second pass."""
        self._require_rgb()
        self._set_numbers(lookup)

    def normalize(self, mean: Any, std: Any, dtype: Any, full_range: bool = False) -> None:
        """(sample / d - mean) / std. d is 255 for uint8 and, with `full_range`, any integer type's most."""
        rows = np.column_stack(np.broadcast_arrays(np.ravel(mean), np.ravel(std))).astype(np.float64)
        for count in set(self.channels.tolist()) - {len(rows)} if len(rows) > 1 else ():
            raise ValueError(f"Normalize with {len(rows)} means does not fit an image of {count} channels")
        divisors = np.ones(len(DTYPES) + 1)
        for number, each in DTYPES.items():
            if each.name == "uint8" or (full_range and each.in_numpy and each.carrier.kind in "iu"):
                divisors[number] = np.iinfo(each.carrier).max
        self._set_numbers(Statistics(rows, dtype_of(dtype)))
        self._record(StepKind.NORMALIZE)["values"][:, 0] = divisors[self._source.types].repeat(self._views)

    def _set_numbers(self, numbers: Lookup | Statistics) -> None:
        if self._active is not None:
            raise ValueError("Normalize changes the dtype, so it cannot apply to some samples only")
        self._recording = self._recording._replace(numbers=numbers)

    def pad_output(self, size: tuple[int, int], fill: Any = 0) -> None:
        """Write each result into the top left of a (width, height) of `fill`, which is in the output's units.

        It is done last, and is no part of `sizes` or of the geometry.
        """
        for row in np.flatnonzero((self.sizes > size).any(1)):
            width, height = self.sizes[row]
            raise ValueError(f"record {self.ids[row]} is {width} x {height}, over {size[0]} x {size[1]}")
        self._output_padding = (int(size[0]), int(size[1])), fill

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
        rows["kind"] = int(kind) if self._active is None else np.where(self._active, int(kind), _SKIP)
        for name, value in fields.items():
            rows[name] = value
        self._append(Step(kind, rows))
        return rows

    def _append(self, step: Step) -> None:
        if step.kind in _FILLING:
            self._source.check_fills(step.rows["fill"], as_floats=bool(self._recording.numbers))
        self._recording = self._recording.then(step)

    def finish(self, allocate: Allocate | None = None) -> Column:
        """Compute the images: stacked, in memory from `allocate`, if their size is fixed, and else a list."""
        return run_together(self._source, [self._work()], allocate)[0]

    def stacker(self) -> Stacker | None:
        """A quicker `finish` for any neighbouring images, if one pass stacks them as RGB."""
        source, work = self._source, self._work()
        is_plain = source.content == Content.RGB and not source.tiles.steps and self._views == 1
        if not is_plain or work.size is None or work.recording.later_steps:
            return None
        return source.stacker(work.first_pass())

    def _work(self) -> Work:
        last = self
        if self._output_padding:
            last, (size, fill) = self[:], self._output_padding
            fused = isinstance(self._recording.numbers, Lookup) and self._recording.fuses(StepKind.PAD_OUTPUT)
            last._move(StepKind.PAD_OUTPUT if fused else StepKind.PAD, size, fill=fill)
        stacked = None if self.ragged else last.size
        return Work(last._recording, self.ids, self._first_sizes, last.sizes, stacked, self.planar)


def finish_together(canvases: Sequence[Canvas], allocate: Allocate | None = None) -> list[Column]:
    """Finish each canvas. Those of the same stored images share one decode of each."""
    columns: dict[Canvas, Column] = {}
    groups: dict[bytes | Canvas, list[Canvas]] = {}
    for canvas in canvases:
        source = canvas._source
        groups.setdefault(canvas if source.tiles.steps else source.sources.tobytes(), []).append(canvas)
    for group in groups.values():
        works = [canvas._work() for canvas in group]
        columns.update(zip(group, run_together(group[0]._source, works, allocate)))
    return [columns[canvas] for canvas in canvases]
