"""An image as it is stored, and the way there for RGB pixels."""

from __future__ import annotations

import io
import struct
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import PIL.Image
import torch

from tensoryard.errors import DecodeError
from tensoryard.fields._annotation import Size
from tensoryard.fields._rgb_losses import check_array_fits_rgb, checked_rgb_of, is_narrowed, loss
from tensoryard.fields._tiff import is_tiff, read_tiff
from tensoryard.image import (
    Encoding,
    as_file,
    check_ending,
    open_image,
    orientation_of,
    rgb_of,
    rgb_of_array,
    scan_jpeg,
    shrunk,
    upright,
)

if TYPE_CHECKING:
    from tensoryard.fields._image import Image

INFO = struct.Struct("<4i")  # Height and width as stored, EXIF orientation, Encoding.
JPEG_FORMATS = ("JPEG", "MPO")
_BANDS_TAG, _PLANES_TAG = 277, 284


class Picture(NamedTuple):
    data: bytes
    height: int
    width: int
    orientation: int
    encoding: Encoding
    seek_index: bytes = b""
    bands: bytes = b""  # Of native pixels.
    shrunk_from: Size | None = None

    @property
    def upright_size(self) -> Size:
        return (self.width, self.height) if self.orientation >= 5 else (self.height, self.width)


class RgbPictures:
    """Makes the pictures of a field. It checks all of a file, so that training never meets a bad one."""

    def __init__(self, field: Image) -> None:
        self._field, self._may_lose = field, field.pixels == "rgb8"

    def of_file(self, data: bytes) -> Picture:
        field = self._field
        if is_tiff(data) and not _pillow_reads_all_bands(data):
            return self._of_bands(read_tiff(data))
        image = open_image(io.BytesIO(data))
        is_jpeg = image.format in JPEG_FORMATS
        seek_index = scanned(data) if is_jpeg else None
        if seek_index is None:
            check_ending(data)
        if field.encode or (field.max_side and max(image.size) > field.max_side):
            return self._of_pixels(self._upright_rgb(image), "jpeg" if is_jpeg else "png")
        if seek_index is not None:
            return Picture(
                data, image.height, image.width, orientation(field, image), Encoding.JPEG, seek_index
            )
        height, width, _ = self._rgb(image).shape
        return Picture(data, height, width, orientation(field, image), Encoding.OTHER)

    def of_image(self, image: PIL.Image.Image) -> Picture:
        return self._of_pixels(self._upright_rgb(image), "raw")

    def of_array(self, value: np.ndarray | torch.Tensor) -> Picture:
        pixels = rgb_of_array(value)
        if not self._may_lose:
            check_array_fits_rgb(value, pixels)
        return self._of_pixels(pixels, "raw")

    def _of_bands(self, bands: np.ndarray) -> Picture:
        if not self._may_lose:
            raise loss(f"the TIFF has {len(bands)} band(s) of {bands.dtype}")
        return self._of_pixels(rgb_of_array(bands[:3].transpose(1, 2, 0)), "png")

    def _rgb(self, image: PIL.Image.Image) -> np.ndarray:
        return rgb_of(image) if self._may_lose else checked_rgb_of(image)

    def _upright_rgb(self, image: PIL.Image.Image) -> np.ndarray:
        pixels = self._rgb(image)  # First, since Pillow turns a TIFF as it loads it.
        return upright(pixels, orientation(self._field, image))

    def _of_pixels(self, given: np.ndarray, default_kind: str) -> Picture:
        field = self._field
        pixels = shrunk(given, field.max_side) if field.max_side else given
        height, width, _ = pixels.shape
        match field.encode or default_kind:
            case "raw":
                picture = Picture(pixels.tobytes(), height, width, 1, Encoding.RAW)
            case "png":
                picture = Picture(as_file(pixels, "PNG"), height, width, 1, Encoding.OTHER)
            case _:
                picture = jpeg_picture(pixels, field.quality)
        return picture._replace(shrunk_from=given.shape[:2])


def _pillow_reads_all_bands(tiff: bytes) -> bool:
    try:
        image: Any = open_image(io.BytesIO(tiff))
    except DecodeError:
        return False
    tags, bands = image.tag_v2, 3 if image.mode == "RGBX" else len(image.getbands())
    # It takes separate planes of 16 bits for planes of 8.
    return tags.get(_BANDS_TAG, bands) == bands and not (tags.get(_PLANES_TAG) == 2 and is_narrowed(image))


def jpeg_picture(pixels: np.ndarray, quality: int) -> Picture:
    data = as_file(pixels, "JPEG", quality=quality)
    return Picture(data, pixels.shape[0], pixels.shape[1], 1, Encoding.JPEG, scanned(data) or b"")


def orientation(field: Image, image: PIL.Image.Image) -> int:
    return orientation_of(image) if field.exif else 1


def scanned(data: bytes) -> bytes | None:
    try:
        return scan_jpeg(data)
    except ValueError as error:
        raise DecodeError(str(error)) from None
