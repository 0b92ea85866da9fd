"""A batch of images that are not decoded yet, and the one way from there to pixels."""

from __future__ import annotations

import copy
import io
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tensoryard._native import images, memory
from tensoryard.errors import CorruptError, DecodeError
from tensoryard.format import UINT8, address_of, bytes_of, dtype_of, host_array
from tensoryard.image._files import MAX_PIXELS, identify, rgb_of
from tensoryard.image._steps import SOURCE, TARGET, Encoding, Step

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
    """What to write for each channel and level, from a (3, 256) tensor of the output's dtype."""

    def __init__(self, table: torch.Tensor) -> None:
        self.dtype = dtype_of(table.dtype)
        self.table = np.frombuffer(bytes_of(host_array(table)), np.uint8).reshape(3, 256, -1)


class ImageBatch:
    """Stored images. `info` has rows of height, width, EXIF orientation and `Encoding`.

    `index` is the addresses and sizes of their seek indexes, and `owners` keeps all addresses valid.
    """

    def __init__(
        self, addresses: np.ndarray, sizes: Any, info: Any, owners: Any, index: tuple[Any, Any] = (0, 0)
    ) -> None:
        self.owners, self.sources = owners, np.empty(len(addresses), SOURCE)
        self.sources["data"], self.sources["data_size"], self.sources["info"] = addresses, sizes, info
        self.sources["index"], self.sources["index_size"] = index
        height, width, orientation, _ = self.sources["info"].T
        for row in np.flatnonzero((height <= 0) | (width <= 0) | (height * width > MAX_PIXELS)):
            raise CorruptError(f"a stored image claims to be {width[row]} x {height[row]}")
        stored = self.sources["info"][:, :2]
        self.sizes = np.where(orientation[:, None] >= 5, stored, stored[:, ::-1])  # Upright (width, height).

    @classmethod
    def of_pixels(cls, arrays: Sequence[np.ndarray]) -> ImageBatch:
        """From arrays of uint8 (H, W, 3)."""
        arrays = [np.ascontiguousarray(array) for array in arrays]
        addresses = np.array([address_of(array) for array in arrays], np.int64)
        info = np.array([(*array.shape[:2], 1, Encoding.RAW) for array in arrays]).reshape(-1, 4)
        return cls(addresses, [array.nbytes for array in arrays], info, arrays)

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, rows: slice) -> ImageBatch:
        part = copy.copy(self)
        part.sources, part.sizes = self.sources[rows], self.sizes[rows]
        return part

    def render(self, size: tuple[int, int] | None, allocate: Allocate | None = None) -> Column:
        """The whole images: one (B, 3, H, W) tensor if all are of `size`, and else a list."""
        jobs = Jobs([], None, self.sizes, size, allocate)
        self.run([jobs])
        return jobs.column

    def run(self, columns: Sequence[Jobs]) -> None:
        """Fill the columns on this thread, without the GIL, decoding each image once."""
        arguments = [jobs.arguments(slice(None)) for jobs in columns]
        for row, cause in images.render(self.sources.view(np.uint8), arguments):
            for jobs in columns:
                jobs.check_sizes()
            if self.sources["info"][row, 3] != Encoding.OTHER:
                raise UnreadableSample(row, cause)
            self._run_with_pillow(row, columns)  # One by one, since each is held at its full size.

    def _run_with_pillow(self, row: int, columns: Sequence[Jobs]) -> None:
        source = self.sources[row : row + 1].copy()
        try:
            pixels = rgb_of(
                identify(io.BytesIO(memory.view(source["data"].item(), source["data_size"].item())))
            )
        except DecodeError as error:
            raise UnreadableSample(row, str(error)) from None
        _pillow_counts["Pillow decode"] += 1
        source["data"], source["data_size"], source["info"][0, 3] = (
            address_of(pixels),
            pixels.size,
            Encoding.RAW,
        )
        arguments = [jobs.arguments(slice(row * jobs.views, (row + 1) * jobs.views)) for jobs in columns]
        for _, cause in images.render(source.view(np.uint8), arguments):
            raise UnreadableSample(row, cause)


class Jobs:
    """The steps that make one column from a batch, with `views` rows for each image, and its memory."""

    def __init__(
        self,
        steps: Sequence[Step],
        lookup: Lookup | None,
        sizes: np.ndarray,
        size: tuple[int, int] | None,
        allocate: Allocate | None,
        views: int = 1,
    ) -> None:
        self._steps, self._lookup, self._sizes, self._size, self.views = steps, lookup, sizes, size, views
        dtype = lookup.dtype if lookup else UINT8
        self._targets = targets = np.empty(len(sizes), TARGET)
        self.column: Column
        if size is None:
            arrays = [np.empty((height, width, 3), dtype.carrier) for width, height in sizes.tolist()]
            targets["address"], targets["size"] = [address_of(array) for array in arrays], sizes
            self.column = [dtype.tensor(array.transpose(2, 0, 1)) for array in arrays]
        else:
            each = math.prod(size) * 3 * dtype.itemsize
            block = allocate(len(sizes) * each) if allocate else np.empty(len(sizes) * each, np.uint8)
            start = address_of(block)
            targets["address"], targets["size"] = np.arange(start, start + block.size, each), size[::-1]
            self.column = dtype.tensor(block.view(dtype.carrier).reshape(-1, *size, 3).transpose(0, 3, 1, 2))

    def arguments(self, rows: slice) -> tuple[Any, ...]:
        steps = [step.rows[rows].view(np.uint8) for step in self._steps]
        return steps, self._targets[rows].view(np.uint8), self._lookup and self._lookup.table

    def check_sizes(self) -> None:
        if self._size and (self._sizes != self._size[::-1]).any():
            raise CorruptError(f"a stored image does not have the size {self._size} that the schema promises")
