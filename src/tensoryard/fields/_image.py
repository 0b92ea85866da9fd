"""The field type for images."""

from __future__ import annotations

import dataclasses
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np
import PIL.Image
import torch

from tensoryard.errors import DecodeError, SchemaError
from tensoryard.fields._arrow import arrow_files
from tensoryard.fields._field import Field, FileField, LazyColumn, Outline, Strip, naming
from tensoryard.fields._native_pixels import NativePictures, file_of, native_batch, visible
from tensoryard.fields._picture import INFO, Picture, RgbPictures
from tensoryard.fields._rendered import Rendered
from tensoryard.fields._tiff import is_tiff
from tensoryard.format import RESERVED_PREFIX, UINT8, DType, Spans, dtype_of
from tensoryard.image import (
    EXTENSIONS,
    Encoding,
    ImageBatch,
    checked_size,
    identify,
    open_image,
    orientation_of,
)
from tensoryard.storage import Buffer

_INT32 = dtype_of("int32")
_LARGE_FILE_BYTES = 32 << 20


class EncodedImage(NamedTuple):
    """An image's cells, with its upright (height, width) before and after `max_side`."""

    cells: Sequence[Buffer]
    given: tuple[int, int]
    stored: tuple[int, int]


@dataclass(frozen=True, repr=False)
class Image(Rendered, FileField):
    """A field of images, which come out as upright RGB uint8 of shape (3, H, W).

    It takes a file's bytes or path, a PIL image, an HWC array or a CHW tensor. Each is checked in full when
    it is put. By default files are kept byte for byte, and pixels as raw pixels.

    Args:
        size: Promises the (height, width) of all images, so that batches are stacked. It resizes nothing.
        encode: Store every image as "jpeg", "png" or "raw".
        quality: Of the JPEGs that this field encodes.
        max_side: Shrink images with a longer side.
        exif: False ignores the orientation tag.
        pixels: "native" keeps the channels and the depth: (C, H, W) in uint8, uint16, int16 or float32, with
            a file's pages as further channels. "rgb8" means 8-bit RGB, whatever is lost. With neither, an
            image whose content RGB would lose is refused.
        size_inferred: `size` is no promise: an image of another size is taken, and removes it from the
            table's schema. `ty.pack` sets this when all images happen to have one size.

    Example:
        schema = {"image": ty.Image(max_side=512), "label": ty.Array("int64")}
    """

    size: tuple[int, int] | None = None
    encode: Literal["jpeg", "png", "raw"] | None = None
    quality: int = 90
    max_side: int | None = None
    exif: bool = True
    pixels: Literal["native", "rgb8"] | None = None
    size_inferred: bool = dataclasses.field(default=False, compare=False, kw_only=True)

    endings = EXTENSIONS
    feature = "Image"
    encodings = ("jpeg", "png", "raw")

    def __post_init__(self) -> None:
        if self.size is not None:
            object.__setattr__(self, "size", checked_size(self.size))
        if self.encode not in (None, *self.encodings):
            raise SchemaError(f"encode must be 'jpeg', 'png', 'raw' or None; got {self.encode!r}")
        if self.pixels not in (None, "native", "rgb8"):
            raise SchemaError(f"pixels must be 'native', 'rgb8' or None; got {self.pixels!r}")
        if self.keeps_bands and self.encode not in (None, "raw"):
            raise SchemaError(f"{self.encode} cannot hold all native pixels; leave encode out, or use 'raw'")
        if not isinstance(self.quality, int) or not 1 <= self.quality <= 100:
            raise SchemaError(f"quality must be an integer from 1 to 100; got {self.quality!r}")
        if self.max_side is not None and (not isinstance(self.max_side, int) or self.max_side < 1):
            raise SchemaError(f"max_side must be a positive integer; got {self.max_side!r}")

    def __repr__(self) -> str:
        given = [o.name for o in fields(self) if o.compare and getattr(self, o.name) != o.default]
        return f"Image({', '.join(f'{name}={getattr(self, name)!r}' for name in given)})"

    def options(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in super().options().items()
            if value or name not in ("size_inferred", "pixels")
        }

    @property
    def keeps_bands(self) -> bool:
        """Whether its pixels are native."""
        return self.pixels == "native"

    @property
    def decoded_shape(self) -> tuple[int | None, ...]:
        return (None if self.keeps_bands else 3, *(self.size or (None, None)))

    @property
    def decoded_dtype(self) -> DType | None:
        return None if self.keeps_bands else UINT8

    @classmethod
    def recognises(cls, data: bytes) -> bool:
        try:
            identify(io.BytesIO(data))
        except (DecodeError, SchemaError):
            return is_tiff(data)
        return True

    def sizes(self, outline: Outline) -> np.ndarray:
        info = self.info([], len(outline)) if self._pixel_shape else outline.rows(1)
        return np.where(info[:, 2:3] >= 5, info[:, 1::-1], info[:, :2]).astype(np.int64)

    def shapes(self, outline: Outline) -> np.ndarray:
        """Rows that start with the size, and are equal for images that can be stacked."""
        return np.hstack([self.sizes(outline), outline.rows(3)]) if self.keeps_bands else self.sizes(outline)

    def describe(self, value: torch.Tensor) -> str:
        channels = f", {len(value)} channel(s) of {dtype_of(value.dtype).name}" if self.keeps_bands else ""
        return super().describe(value) + channels

    def value_bytes(self, outline: Outline) -> np.ndarray:
        if self._pixel_shape or self.keeps_bands:
            return outline.cell_sizes(0)
        height, width, _, encoding = outline.rows(1).astype(np.int64).T
        return np.where(encoding == Encoding.JPEG, outline.cell_sizes(0), 3 * height * width)

    def to_arrow(self, column: LazyColumn) -> Any:
        return arrow_files([self._exported(cells) for cells in column.cells()])

    def _exported(self, cells: Sequence[memoryview]) -> bytes:
        """The stored file if any reader will see in it what the table gives; else a lossless file of that."""
        file = self.stored_file(cells)
        is_plain = file is not None and (self.keeps_bands or file.startswith(b"\xff\xd8"))
        if file and is_plain and (self.exif or orientation_of(identify(io.BytesIO(file))) == 1):
            return file
        return file_of(self.from_cells(cells).numpy())

    def with_options(self, **options: Any) -> Field:
        changes_layout = self.size_inferred and options.get("encode") == "raw"
        return FileField.with_options(self.with_inferred_size(None) if changes_layout else self, **options)

    def with_inferred_size(self, size: tuple[int, int] | None) -> Image:
        """This field with the (height, width) that all of its images happen to have."""
        # A size with encode="raw" would mean one plain tensor, which the parts do not hold.
        encode = None if size and self.encode == "raw" else self.encode
        return replace(self, size=size, encode=encode, size_inferred=size is not None)

    def accepts(self, other: Field) -> bool:
        if not isinstance(other, Image) or self.strips("") != other.strips(""):
            return False
        sizes_fit = self.size == other.size or self.size_inferred or (not self.size and other.size_inferred)
        # With one size for both, "raw" is left out of the comparison too, as inferring a size leaves it out.
        ours, theirs = (replace(field.with_inferred_size((1, 1)), pixels=None) for field in (self, other))
        return sizes_fit and ours == theirs

    def can_keep(self, other: Field, cells: Sequence[memoryview]) -> bool:
        if self == other:
            return True
        if not isinstance(other, Image) or other._pixel_shape:
            return False
        height, width, _, _ = INFO.unpack(cells[1])
        fits = self.max_side is None or max(height, width) <= self.max_side
        return fits and self == replace(other, size=None, max_side=self.max_side)

    def stored_file(self, cells: Sequence[memoryview]) -> bytes | None:
        is_raw = self._pixel_shape or INFO.unpack(cells[1])[3] == Encoding.RAW
        return None if is_raw else bytes(cells[0])

    def common_with(self, other: Field) -> Field | None:
        if not isinstance(other, Image) or self.keeps_bands != other.keeps_bands:
            return None
        sides = [side for side in (self.max_side, other.max_side) if side]
        return replace(
            self,
            size=self.size if self.size == other.size else None,
            encode=self.encode if self.encode == other.encode else None,
            max_side=max(sides, default=None),
            size_inferred=self.size_inferred and self.size == other.size,
        )

    def strips_as(self, common: Field, name: str) -> Sequence[Strip | bytes]:
        ours = self.strips(name)
        if len(ours) == len(common.strips(name)):
            return ours
        # One plain tensor, read as any images: all have the same info, and no seek index.
        return [ours[0], self.info([], 1).astype("<i4").tobytes(), b""]

    def picture_of(self, value: torch.Tensor) -> np.ndarray:
        return visible(value.numpy())

    @property
    def _pixel_shape(self) -> tuple[int, ...] | None:
        """The shape of a cell, if the field is stored as one plain tensor."""
        return (*self.size, 3) if self.size and self.encode == "raw" and not self.keeps_bands else None

    def strips(self, name: str) -> list[Strip]:
        data = Strip(name, UINT8, self._pixel_shape)
        if self._pixel_shape:
            return [data]
        info = Strip(f"{RESERVED_PREFIX}image/{name}", _INT32, (4,))
        seek_index = Strip(f"{RESERVED_PREFIX}seek/{name}", UINT8, None, derived=True)
        bands = [Strip(f"{RESERVED_PREFIX}bands/{name}", _INT32, (2,))] if self.keeps_bands else []
        return [data, info, seek_index, *bands]

    def to_cells(self, value: Any) -> Sequence[Buffer]:
        return self.encoded(value).cells

    def encoded(self, value: Any) -> EncodedImage:
        pictures = NativePictures(self) if self.keeps_bands else RgbPictures(self)
        if isinstance(value, str | os.PathLike):
            with open(value, "rb") as file, naming(os.fsdecode(value)):
                return self._encoded(pictures.of_file(_contents(file)))
        if isinstance(value, bytes | bytearray | memoryview):
            return self._encoded(pictures.of_file(bytes(value)))
        if isinstance(value, PIL.Image.Image):
            return self._encoded(pictures.of_image(value))
        if isinstance(value, np.ndarray | torch.Tensor):
            return self._encoded(pictures.of_array(value))
        raise SchemaError(
            f"an image is bytes, a path, a PIL image, an array or a tensor; got {type(value).__name__}"
        )

    def _encoded(self, picture: Picture) -> EncodedImage:
        size = picture.upright_size
        if self.size not in (None, size) and not self.size_inferred:
            raise SchemaError(
                f"the image's (height, width) is {size}, and the schema says {self.size}; leave size out for "
                "images of any size"
            )
        info = INFO.pack(picture.height, picture.width, picture.orientation, picture.encoding)
        cells = [picture.data] if self._pixel_shape else [picture.data, info, picture.seek_index]
        return EncodedImage(
            [*cells, picture.bands] if self.keeps_bands else cells, picture.shrunk_from or size, size
        )

    def info(self, spans: Sequence[Spans], count: int) -> np.ndarray:
        """Rows of INFO, from the strips after the first. One plain tensor has none, and needs none."""
        if self._pixel_shape:
            return np.tile([*self._pixel_shape[:2], 1, Encoding.RAW], (count, 1))
        return spans[0].gather(np.empty((count, 4), np.int32))

    def batch_of(self, spans: Sequence[Spans]) -> ImageBatch:
        if self.keeps_bands:
            return native_batch(spans)
        data = spans[0]
        index = (0, 0) if self._pixel_shape else (spans[2].addresses, spans[2].sizes)
        return ImageBatch(data.addresses, data.sizes, self.info(spans[1:], len(data)), spans, index)


def _contents(file: BinaryIO) -> bytes:
    """A large file that is no image is refused by its start, before it fills the memory."""
    if os.fstat(file.fileno()).st_size > _LARGE_FILE_BYTES and not is_tiff(file.read(4)):
        file.seek(0)
        open_image(file)
    file.seek(0)
    return file.read()
