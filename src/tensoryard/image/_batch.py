"""A batch of images that are not decoded yet."""

from __future__ import annotations

import io
import struct
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import PIL.Image
import torch

from tensoryard._native import images
from tensoryard.errors import CorruptError
from tensoryard.format import DType, Spans, address_of, dtype_of
from tensoryard.image._files import MAX_PIXELS, decoding, identify, rgb_of
from tensoryard.image._render import Allocate, Column, Program, Read, Stacker, Tiles, render
from tensoryard.image._steps import DTYPES, NUMBER_TYPES, SOURCE, Content, Encoding, Step

INSTANCES_HEADER = struct.Struct("<4I")  # Version, objects, height and width.


def _read_rgb(file: bytes, background: int | None = None) -> np.ndarray:
    image = identify(io.BytesIO(file))
    with decoding():
        if background is not None and image.has_transparency_data:
            behind = PIL.Image.new("RGBA", image.size, (background, background, background, 255))
            image = PIL.Image.alpha_composite(behind, image.convert("RGBA"))
    return rgb_of(image)


def shapes_of_files(files: Spans) -> np.ndarray:
    """Rows of (height, width), as stored, from the headers of JPEGs and PNGs. Other files get (0, 0)."""
    shapes = np.empty((len(files), 2), np.int64)
    images.read_sizes(np.array(files.addresses, np.int64), np.full(len(files), files.sizes, np.int64), shapes)
    return shapes


class ImageBatch:
    """Stored RGB images. `info` has rows of height, width, EXIF orientation and `Encoding`.

    `index` is the addresses and sizes of their seek indexes, and `owners` keeps all addresses valid. The
    other constructors are for other content.
    """

    def __init__(
        self, addresses: np.ndarray, sizes: Any, info: Any, owners: Any, index: tuple[Any, Any] = (0, 0)
    ) -> None:
        self.content, self.tiles = Content.RGB, Tiles()
        self.copies = 1  # How often each image is repeated.
        self.owners, self.sources = owners, np.zeros(len(addresses), SOURCE)
        self.sources["data"], self.sources["data_size"], self.sources["info"] = addresses, sizes, info
        self.sources["index"], self.sources["index_size"] = index
        self._read: Read | None = _read_rgb
        height, width, orientation, _ = self.sources["info"].T
        for row in np.flatnonzero((height <= 0) | (width <= 0) | (height * width > MAX_PIXELS)):
            raise CorruptError(f"a stored image claims to be {width[row]} x {height[row]}")
        stored = self.sources["info"][:, :2]
        self.stored_sizes = np.where(orientation[:, None] >= 5, stored, stored[:, ::-1])  # As `sizes`.

    @classmethod
    def of_native(
        cls,
        addresses: np.ndarray,
        sizes: Any,
        info: Any,
        channels: Any,
        dtypes: Any,
        owners: Any,
        read: Read | None = None,
        index: tuple[Any, Any] = (0, 0),
    ) -> ImageBatch:
        """Images with their own channels and depth. `dtypes` are numbers of NUMBER_TYPES.

        Raw pixels are (C, H, W), and `read` makes such an array of any file that is neither JPEG nor PNG.
        """
        return cls(addresses, sizes, info, owners, index)._holding(Content.SAMPLES, channels, dtypes, read)

    @classmethod
    def of_masks(
        cls, addresses: np.ndarray, sizes: Any, shapes: Any, owners: Any, dtype: DType
    ) -> ImageBatch:
        """From what `encode_mask` gave. `shapes` has rows of (height, width)."""
        batch = cls(addresses, sizes, _info(len(addresses), shapes, Encoding.OTHER), owners)
        return batch._holding(Content.CLASSES, 1, NUMBER_TYPES[dtype.in_torch])

    @classmethod
    def of_instances(cls, addresses: np.ndarray, sizes: Any, owners: Any) -> ImageBatch:
        """From what `encode_instances` gave."""
        if np.any(np.less(sizes, INSTANCES_HEADER.size)):
            raise CorruptError("stored instance masks are cut short")
        headers = Spans(addresses, INSTANCES_HEADER.size, owners).gather(np.empty((len(addresses), 4), "<u4"))
        batch = cls(addresses, sizes, _info(len(addresses), headers[:, 2:], Encoding.OTHER), owners)
        if (headers[:, 1] > sizes).any():  # Each object takes a byte at least.
            raise CorruptError(f"stored instance masks claim to be of {headers[:, 1].max()} objects")
        return batch._holding(Content.INSTANCES, headers[:, 1], NUMBER_TYPES[torch.bool])

    @classmethod
    def of_pixels(cls, arrays: Sequence[np.ndarray]) -> ImageBatch:
        """From arrays of uint8 (H, W, 3)."""
        arrays = [np.ascontiguousarray(array) for array in arrays]
        addresses = np.array([address_of(array) for array in arrays], np.int64)
        info = _info(len(arrays), np.reshape([array.shape[:2] for array in arrays], (-1, 2)), Encoding.RAW)
        return cls(addresses, [array.nbytes for array in arrays], info, arrays)

    def _holding(self, content: Content, planes: Any, types: Any, read: Read | None = None) -> ImageBatch:
        self.content, self._read = content, read
        self.sources["content"], self.sources["planes"], self.sources["type"] = content, planes, types
        planes, types = self.sources["planes"], self.sources["type"]
        for row in np.flatnonzero((planes < 0) | (types < 1) | (types > len(DTYPES))):
            raise CorruptError(f"a stored image claims to have {planes[row]} channels of type {types[row]}")
        return self

    def __len__(self) -> int:
        return len(self.sources) // self.tiles.each

    @property
    def sizes(self) -> np.ndarray:
        """Each image's upright (width, height)."""
        return (
            self.tiles.steps[-1].rows["size"][:: self.tiles.each] if self.tiles.steps else self.stored_sizes
        )

    @property
    def channels(self) -> np.ndarray:
        """How many each source has. For instance masks, how many objects."""
        return np.full(len(self.sources), 3) if self.content == Content.RGB else self.sources["planes"]

    @property
    def types(self) -> np.ndarray:
        """Each image's number in NUMBER_TYPES, if it is not RGB."""
        return self.sources["type"][:: self.tiles.each]

    @property
    def dtypes(self) -> set[torch.dtype]:
        if self.content == Content.RGB:
            return {torch.uint8}
        return {DTYPES[number].in_torch for number in set(self.types.tolist())}

    @property
    def is_ragged(self) -> bool:
        """Whether the results are a list even if they have one size."""
        return self.content == Content.INSTANCES

    @property
    def holds_whole_numbers(self) -> bool:
        """Whether these are masks or integer tensors, as opposed to pictures."""
        return self.content in (Content.CLASSES, Content.INSTANCES)

    def check_fills(self, fills: np.ndarray, as_floats: bool) -> None:
        """Rows of three. RGB clamps them itself."""
        if self.content == Content.RGB:
            return
        if (np.ptp(fills, axis=1) > 0).any() and (self.channels != 3).any():
            raise ValueError(f"fill={fills[0].tolist()} is for three channels; give these images one number")
        for dtype in () if as_floats else self.dtypes:
            if dtype.is_floating_point:
                continue
            low, high = _limits_of_fills(dtype)
            for fill in fills[~((fills >= low) & (fills <= high) & (fills % 1 == 0))]:
                holder = "an image" if self.content == Content.SAMPLES else "a mask"
                raise ValueError(
                    f"fill={fill:g} is not a number that {holder} of {dtype_of(dtype).name} can hold"
                )

    def for_views(self, views: int) -> ImageBatch:
        """Each view of instance masks keeps its own objects, so it is its own source."""
        if self.content != Content.INSTANCES:
            return self
        return self.take(np.arange(len(self)).repeat(views))._with(copies=views)

    def __getitem__(self, images: slice) -> ImageBatch:
        if not self.tiles.steps:
            return self.take(images)
        start, stop, _ = images.indices(len(self))
        rows = slice(start * self.tiles.each, stop * self.tiles.each)
        return self.take(rows)._with(tiles=self.tiles.of_sources(rows))

    def take(self, rows: slice | np.ndarray) -> ImageBatch:
        """These images, in any order and any number of times. Not for mosaics."""
        return self._with(sources=self.sources[rows], stored_sizes=self.stored_sizes[rows])

    def joined(self, tiles: int, steps: Sequence[Step], ids: np.ndarray) -> ImageBatch:
        return self._with(tiles=Tiles(tiles, steps, ids))

    def blended_on(self, level: int) -> ImageBatch:
        """RGB images whose files' transparent pixels show this grey."""
        if self.content != Content.RGB or not 0 <= level <= 255:
            raise ValueError(f"only RGB images are blended, and on a level from 0 to 255; got {level}")
        sources = self.sources.copy()
        sources["blends_alpha"], sources["background"] = True, level
        return self._with(sources=sources, _read=partial(_read_rgb, background=level))

    def keeping(self, kept: np.ndarray) -> ImageBatch:
        """Instance masks without some objects. `kept` has a bool for each stored one."""
        sources, flags = self.sources.copy(), np.array(kept, np.bool_)
        counts = np.maximum(sources["index_size"], sources["planes"])
        if self.content != Content.INSTANCES or flags.shape != (counts.sum(),):
            raise ValueError(f"there are {counts.sum()} instance masks, and not {len(flags)}")
        ends, kept_before = counts.cumsum(), np.r_[0, flags.cumsum()]
        sources["index"], sources["index_size"] = address_of(flags) + ends - counts, counts
        sources["planes"] = kept_before[ends] - kept_before[ends - counts]
        return self._with(sources=sources, owners=(self.owners, flags))

    def _with(self, **changes: Any) -> ImageBatch:
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **changes)
        return changed

    def render(self, size: tuple[int, int] | None, allocate: Allocate | None = None) -> Column:
        """The whole images, as (C, H, W), or masks, as (H, W): stacked if all are of `size`, else a list."""
        return self.run([Program([], self.sizes, size)], allocate)[0]

    def run(self, programs: Sequence[Program], allocate: Allocate | None = None) -> list[Column]:
        return render(self.sources, self.tiles, self._read, programs, allocate)

    def stacker(self, program: Program) -> Stacker | None:
        """None for every subclass, since a stacker would bypass its `run`."""
        return Stacker(self.sources, self._read, program) if type(self) is ImageBatch else None


def _limits_of_fills(dtype: torch.dtype) -> tuple[int, int]:
    if dtype.is_complex:  # Both of its planes would get the fill.
        return 0, 0
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _info(count: int, shapes: Any, encoding: Encoding) -> np.ndarray:
    info = np.empty((count, 4), np.int64)
    info[:, :2], info[:, 2:] = shapes, (1, encoding)
    return info
