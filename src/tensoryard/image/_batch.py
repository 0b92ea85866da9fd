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
from tensoryard.format import UINT8, DType, address_of, bytes_of, dtype_of, host_array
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
        return self.run([], None, self.sizes, size, allocate)

    def run(
        self,
        steps: Sequence[Step],
        lookup: Lookup | None,
        sizes: np.ndarray,
        size: tuple[int, int] | None,
        allocate: Allocate | None,
    ) -> Column:
        """Run steps that end at `sizes`, on this thread and without the GIL."""
        column, targets = _new_column(sizes, size, lookup.dtype if lookup else UINT8, allocate)

        def render(sources: np.ndarray, rows: slice) -> list[tuple[int, str]]:
            programs = [step.rows[rows].view(np.uint8) for step in steps]
            jobs = programs, targets[rows].view(np.uint8), lookup and lookup.table
            return images.render(sources.view(np.uint8), [jobs])

        for row, cause in render(self.sources, slice(None)):
            if size and (sizes[row] != size[::-1]).any():
                raise CorruptError(f"a stored image does not have the size {size} that the schema promises")
            if self.sources["info"][row, 3] != Encoding.OTHER:
                raise UnreadableSample(row, cause)
            decoded = self._decoded_by_pillow(row)  # One by one, since each is held at its full size.
            for _, cause in render(decoded.sources, slice(row, row + 1)):
                raise UnreadableSample(row, cause)
        return column

    def _decoded_by_pillow(self, row: int) -> ImageBatch:
        source = self.sources[row]
        try:
            pixels = rgb_of(identify(io.BytesIO(memory.view(int(source["data"]), int(source["data_size"])))))
        except DecodeError as error:
            raise UnreadableSample(row, str(error)) from None
        _pillow_counts["Pillow decode"] += 1
        info = *source["info"][:3], Encoding.RAW
        return ImageBatch(np.array([address_of(pixels)]), pixels.size, info, pixels)


def _new_column(
    sizes: np.ndarray, size: tuple[int, int] | None, dtype: DType, allocate: Allocate | None
) -> tuple[Column, np.ndarray]:
    """Memory for the results, and a TARGET for each."""
    targets = np.empty(len(sizes), TARGET)
    if size is None:
        arrays = [np.empty((height, width, 3), dtype.carrier) for width, height in sizes.tolist()]
        targets["address"], targets["size"] = [address_of(array) for array in arrays], sizes
        return [dtype.tensor(array.transpose(2, 0, 1)) for array in arrays], targets
    each = math.prod(size) * 3 * dtype.itemsize
    block = allocate(len(sizes) * each) if allocate else np.empty(len(sizes) * each, np.uint8)
    targets["address"], targets["size"] = address_of(block) + np.arange(0, block.size, each), size[::-1]
    return dtype.tensor(block.view(dtype.carrier).reshape(-1, *size, 3).transpose(0, 3, 1, 2)), targets
