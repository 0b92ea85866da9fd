"""A batch of images that are not decoded yet, and the one way from there to pixels."""

from __future__ import annotations

import io
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

import numpy as np
import torch

from tensoryard._native import images, memory
from tensoryard.errors import CorruptError, DecodeError
from tensoryard.format import UINT8, DType, address_of, bytes_of, dtype_of, host_array
from tensoryard.image._files import MAX_PIXELS, identify, rgb_of
from tensoryard.image._steps import NUMBER_TYPES, SOURCE, Encoding, Step

Column = torch.Tensor | list[Any]
Allocate = Callable[[int], np.ndarray]  # From a number of bytes to a uint8 array.

_pillow_counts: Counter[str] = Counter()


def kernel_counts() -> Counter[str]:
    """How many images each kernel has handled in this process."""
    return Counter(images.kernel_counts()) + _pillow_counts


class UnreadableSample(DecodeError):
    """Carries the place in the batch to the caller, who knows which record that is."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row

    def of_record(self, field: str, ids: Sequence[int] | np.ndarray) -> DecodeError:
        return DecodeError(f"record {ids[self.row]}, field {field!r}: {self}")


class Lookup:
    """What to write for each channel and level, from a (3, 256) tensor of the output's dtype.

    If the table is (level / 255 - mean) / std, give those too: in float32, computing is faster.
    """

    def __init__(self, table: torch.Tensor, mean: Any = 0, std: Any = 1) -> None:
        self.dtype = dtype_of(table.dtype)
        number_type = NUMBER_TYPES.get(table.dtype, 0)
        self.is_float = number_type != 0 and table.is_floating_point()  # Of a kind that the kernels write.
        statistics = np.empty((2, 3, 1), np.float32)
        statistics[0], statistics[1] = np.reshape(mean, (-1, 1)), np.reshape(std, (-1, 1))
        computed = torch.from_numpy((np.arange(256, dtype=np.float32) / 255 - statistics[0]) / statistics[1])
        exact = table.dtype == torch.float32 and torch.equal(computed, table)
        items = np.frombuffer(bytes_of(host_array(table)), np.uint8).reshape(3, 256, -1)
        self.arguments = items, number_type, statistics if exact else statistics[:0]


class Program(NamedTuple):
    """How to make one column from a batch. It has as many rows for each image, one after the other."""

    steps: Sequence[Step]
    sizes: np.ndarray  # Each result's (width, height).
    size: tuple[int, int] | None  # (height, width), if the results are to be stacked.
    lookup: Lookup | None = None
    first_row: int = 0  # Of the steps, which may have been recorded for a larger batch.


class ImageBatch:
    """Stored RGB images, or masks. `info` has rows of height, width, EXIF orientation and `Encoding`.

    `index` is the addresses and sizes of their seek indexes, and `owners` keeps all addresses valid.
    """

    def __init__(
        self, addresses: np.ndarray, sizes: Any, info: Any, owners: Any, index: tuple[Any, Any] = (0, 0)
    ) -> None:
        self.mask_dtype: DType | None = None
        self.owners, self.sources = owners, np.empty(len(addresses), SOURCE)
        self.sources["data"], self.sources["data_size"], self.sources["info"] = addresses, sizes, info
        self.sources["index"], self.sources["index_size"] = index
        height, width, orientation, _ = self.sources["info"].T
        for row in np.flatnonzero((height <= 0) | (width <= 0) | (height * width > MAX_PIXELS)):
            raise CorruptError(f"a stored image claims to be {width[row]} x {height[row]}")
        stored = self.sources["info"][:, :2]
        self.sizes = np.where(orientation[:, None] >= 5, stored, stored[:, ::-1])  # Upright (width, height).

    @classmethod
    def of_masks(
        cls, addresses: np.ndarray, sizes: Any, shapes: Any, owners: Any, dtype: DType
    ) -> ImageBatch:
        """From what `encode_mask` gave. `shapes` has rows of (height, width)."""
        info = np.empty((len(addresses), 4), np.int64)
        info[:, :2], info[:, 2:] = shapes, (1, Encoding.OTHER)
        batch = cls(addresses, sizes, info, owners)
        batch.mask_dtype = dtype
        return batch

    @classmethod
    def of_pixels(cls, arrays: Sequence[np.ndarray], mask_dtype: DType | None = None) -> ImageBatch:
        """From arrays of uint8 (H, W, 3), or from masks of (H, W)."""
        arrays = [np.ascontiguousarray(array) for array in arrays]
        addresses = np.array([address_of(array) for array in arrays], np.int64)
        info = np.array([(*array.shape[:2], 1, Encoding.RAW) for array in arrays]).reshape(-1, 4)
        batch = cls(addresses, [array.nbytes for array in arrays], info, arrays)
        batch.mask_dtype = mask_dtype
        return batch

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, rows: slice) -> ImageBatch:
        part = object.__new__(ImageBatch)
        vars(part).update(vars(self), sources=self.sources[rows], sizes=self.sizes[rows])
        return part

    def render(self, size: tuple[int, int] | None, allocate: Allocate | None = None) -> Column:
        """The whole images, as (3, H, W), or masks, as (H, W): stacked if all are of `size`, else a list."""
        return self.run([Program([], self.sizes, size)], allocate)[0]

    def run(self, programs: Sequence[Program], allocate: Allocate | None = None) -> list[Column]:
        """Make the columns on this thread, without the GIL, decoding each image once."""
        mask, columns, jobs = self.mask_dtype, [], []
        for program in programs:
            column, its_jobs = _new_column(program, mask, allocate)
            columns.append(column)
            jobs.append(its_jobs)
        failures = images.render(self.sources, jobs, mask.itemsize if mask else 0)
        if failures:
            _check_promised_sizes(programs)
        for row, cause in failures:
            if self.sources["info"][row, 3] != Encoding.OTHER or mask:
                raise UnreadableSample(row, cause)
            self._run_with_pillow(row, jobs)  # One by one, since each is held at its full size.
        return columns

    def _run_with_pillow(self, row: int, jobs: Sequence[_Jobs]) -> None:
        source = self.sources[row : row + 1].copy()
        file = io.BytesIO(memory.view(source["data"].item(), source["data_size"].item()))
        try:
            pixels = rgb_of(identify(file))
        except DecodeError as error:
            raise UnreadableSample(row, str(error)) from None
        _pillow_counts["Pillow decode"] += 1
        source["data"], source["data_size"] = address_of(pixels), pixels.size
        source["info"][0, 3] = Encoding.RAW
        for _, cause in images.render(source, [each.of_image(row, len(self)) for each in jobs], 0):
            raise UnreadableSample(row, cause)


class _Jobs(NamedTuple):
    """A column as the native `render` takes it."""

    steps: Sequence[Step]
    first_row: int
    arrays: list[np.ndarray]  # To fill: one stack of all the results, or a stack of one for each.
    lookup: tuple[Any, ...] | None

    def of_image(self, row: int, images: int) -> _Jobs:
        stacked = len(self.arrays) == 1
        views = len(self.arrays[0] if stacked else self.arrays) // images
        rows = slice(row * views, (row + 1) * views)
        arrays = [self.arrays[0][rows]] if stacked else self.arrays[rows]
        return self._replace(first_row=self.first_row + rows.start, arrays=arrays)


def _new_column(program: Program, mask: DType | None, allocate: Allocate | None) -> tuple[Column, _Jobs]:
    """Tensors that are still to be filled, and the jobs that do it."""
    steps, sizes, size, lookup, first_row = program
    dtype, pixel = (mask, ()) if mask else (lookup.dtype if lookup else UINT8, (3,))
    column: Column
    if size is None:
        # Each `map` is of a C function, so no Python runs for each image.
        shapes = np.tile([1, 0, 0, *pixel], (len(sizes), 1))
        shapes[:, 1:3] = sizes[:, ::-1]
        arrays = list(map(partial(np.empty, dtype=dtype.carrier), shapes.tolist()))
        planes = map(methodcaller("transpose", (0, 1) if mask else (2, 0, 1)), map(itemgetter(0), arrays))
        column = list(map(torch.from_numpy, planes))
        if not dtype.in_numpy:
            column = list(map(methodcaller("view", dtype.in_torch), column))
    else:
        shape = len(sizes), *size, *pixel
        block = allocate(math.prod(shape) * dtype.itemsize) if allocate else None
        arrays = [np.ndarray(shape, dtype.carrier, block)]
        column = dtype.tensor(arrays[0] if mask else arrays[0].transpose(0, 3, 1, 2))
    return column, _Jobs(steps, first_row, arrays, lookup.arguments if lookup else None)


def _check_promised_sizes(programs: Sequence[Program]) -> None:
    for program in programs:
        if program.size and (program.sizes != program.size[::-1]).any():
            raise CorruptError(
                f"a stored image does not have the size {program.size} that the schema promises"
            )
