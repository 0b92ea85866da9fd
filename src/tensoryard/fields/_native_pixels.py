"""Storing images with the channels and the depth that they were given in. Pixels here are (C, H, W)."""

from __future__ import annotations

import io
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import PIL.Image
import PIL.ImageSequence
import torch

from tensoryard.errors import DecodeError, SchemaError
from tensoryard.fields._field import spans_of
from tensoryard.fields._numbers import exactly_as
from tensoryard.fields._picture import INFO, JPEG_FORMATS, Picture, jpeg_picture, orientation, scanned
from tensoryard.fields._rgb_losses import has_more_pages, is_narrowed
from tensoryard.fields._tiff import as_tiff, check_image_bytes, is_tiff, read_tiff
from tensoryard.format import Spans, dtype_of, host_array
from tensoryard.image import (
    NUMBER_TYPES,
    Encoding,
    ImageBatch,
    UnreadableSample,
    as_file,
    check_ending,
    check_pixel_count,
    decoding,
    identify,
    open_image,
    upright,
)

if TYPE_CHECKING:
    from tensoryard.fields._image import Image

BANDS = struct.Struct("<2i")  # The number of channels, and the dtype's code in NUMBER_TYPES.
_DTYPES = ("uint8", "uint16", "int16", "float32")
_PNG_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}  # By colour type.
_KEPT_MODES = ("L", "LA", "RGB", "RGBA", "CMYK", "I", "F")


class NativePictures:
    """As `RgbPictures`. A file is kept as it is, except for TIFFs and animations, which become raw pixels."""

    def __init__(self, field: Image) -> None:
        self._field = field

    def of_file(self, data: bytes) -> Picture:
        if is_tiff(data):
            return self._of_pixels(read_tiff(data))
        field, image = self._field, open_image(io.BytesIO(data))
        _check_depth_is_kept(image)
        if has_more_pages(image):
            return self._of_pixels(_upright(_frames_of(image), orientation(field, image)))
        picture = self._kept(data, image)
        if field.encode or (field.max_side and max(image.size) > field.max_side):
            return self._of_pixels(_decoded(picture), "jpeg" if image.format in JPEG_FORMATS else "png")
        if picture.encoding != Encoding.JPEG:
            _decoded(picture)  # The check of all its bytes, which a JPEG has had.
        return picture

    def _kept(self, data: bytes, image: PIL.Image.Image) -> Picture:
        seek_index = scanned(data) if image.format in JPEG_FORMATS else None
        if seek_index is not None:
            bands = _bands(len(image.getbands()), "uint8")
        elif image.format == "PNG" and data[24] == 16:
            bands = _bands(_PNG_CHANNELS[data[25]], "uint16")
        else:
            pixels = _pixels_of(image)
            bands = _bands(len(pixels), pixels.dtype.name)
        if seek_index is None:
            check_ending(data)
        encoding = Encoding.OTHER if seek_index is None else Encoding.JPEG
        with decoding():
            turn = orientation(self._field, image)
        return Picture(data, image.height, image.width, turn, encoding, seek_index or b"", bands)

    def of_image(self, image: PIL.Image.Image) -> Picture:
        if has_more_pages(image) or is_narrowed(image):
            raise SchemaError(
                "a PIL image holds one page of its file, and 8 bits of 16-bit colour; give the file's path "
                "or bytes, or image.copy() if just that is meant"
            )
        pixels = _pixels_of(image)
        return self._of_pixels(_upright(pixels, orientation(self._field, image)))

    def of_array(self, value: np.ndarray | torch.Tensor) -> Picture:
        if isinstance(value, torch.Tensor):
            pixels = host_array(value if dtype_of(value.dtype).in_numpy else value.float())
            pixels = pixels[None] if pixels.ndim == 2 else pixels
            is_turned = pixels.ndim == 3 and pixels.shape[2] <= 4 < min(pixels.shape[:2])
        else:
            pixels = np.atleast_3d(value).transpose(2, 0, 1) if value.ndim in (2, 3) else value
            is_turned = pixels.ndim == 3 and len(pixels) > max(4, pixels.shape[1])
        if pixels.ndim != 3 or is_turned or not len(pixels):
            raise SchemaError(
                f"as an image, a tensor must be (C, H, W), and an array (H, W, C) with no more channels than "
                f"rows; got {'a tensor' if isinstance(value, torch.Tensor) else 'an array'} of "
                f"{tuple(value.shape)}"
            )
        return self._of_pixels(pixels)

    def _of_pixels(self, given: np.ndarray, default_kind: str = "raw") -> Picture:
        field, given = self._field, _in_native_dtype(given)
        check_pixel_count(given.shape[2], given.shape[1])
        check_image_bytes(given.nbytes)
        pixels = _shrunk(given, field.max_side) if field.max_side else given
        (channels, height, width), kind = pixels.shape, field.encode or default_kind
        if kind == "jpeg" and channels in (1, 3):
            picture = jpeg_picture(_for_pillow(pixels), field.quality)
        elif kind == "png" and _fits_png(pixels):
            picture = Picture(as_file(_for_pillow(pixels), "PNG"), height, width, 1, Encoding.OTHER)
        else:
            picture = Picture(pixels.tobytes(), height, width, 1, Encoding.RAW)
        return picture._replace(bands=_bands(channels, pixels.dtype.name), shrunk_from=given.shape[1:])


def native_batch(spans: Sequence[Spans]) -> ImageBatch:
    data, info, index, bands = spans
    channels, dtypes = bands.gather(np.empty((len(data), 2), np.int32)).T
    rows = info.gather(np.empty((len(data), 4), np.int32))
    seek = index.addresses, index.sizes
    return ImageBatch.of_native(
        data.addresses, data.sizes, rows, channels, dtypes, spans, read=_read, index=seek
    )


def file_of(pixels: np.ndarray) -> bytes:
    """A PNG where Pillow can write these pixels as one, and otherwise a TIFF."""
    return as_file(_for_pillow(pixels), "PNG", compress_level=1) if _fits_png(pixels) else as_tiff(pixels)


def visible(pixels: np.ndarray) -> np.ndarray:
    """As uint8 (H, W, 3), to look at: the first three channels or the first, stretched if they are deep."""
    shown = pixels[:3] if len(pixels) >= 3 else pixels[:1].repeat(3, 0)
    if shown.dtype != np.uint8:
        finite = shown[np.isfinite(shown)].astype(np.float64)
        low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
        shown = np.nan_to_num((shown - low) * (255 / (high - low or 1))).clip(0, 255).round()
    return shown.transpose(1, 2, 0).astype(np.uint8, order="C")


def _bands(channels: int, dtype: str) -> bytes:
    return BANDS.pack(channels, NUMBER_TYPES[getattr(torch, dtype)])


def _decoded(picture: Picture) -> np.ndarray:
    info = INFO.pack(picture.height, picture.width, picture.orientation, picture.encoding)
    try:
        return native_batch(spans_of([picture.data, info, b"", picture.bands])).render(None)[0].numpy()
    except UnreadableSample as error:
        raise DecodeError(str(error)) from None


def _read(data: bytes) -> np.ndarray:
    return _pixels_of(identify(io.BytesIO(data)))


def _check_depth_is_kept(image: PIL.Image.Image) -> None:
    is_scaled = image.format == "PPM" and image.tile[0][0] != "raw"  # type: ignore[attr-defined]
    if is_scaled or image.format in ("AVIF", "JPEG2000"):
        raise SchemaError(
            f"Pillow rescales the samples of such a {image.format} file, so they would not be its own; "
            'convert it to PNG or TIFF, give its pixels as an array, or use pixels="rgb8"'
        )


def _pixels_of(image: PIL.Image.Image) -> np.ndarray:
    """As stored: not yet upright. A palette gives its colours, and one bit gives 0 and 255."""
    check_pixel_count(*image.size)
    with decoding():
        if image.mode == "1":
            image = image.convert("L")
        elif image.mode not in _KEPT_MODES and not image.mode.startswith("I;"):
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        pixels = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    if image.mode == "I":  # Pillow's way to hold 16 bits.
        is_signed = image.format == "TIFF" or pixels.min() < 0
        return exactly_as(pixels, dtype_of("int16" if is_signed else "uint16"))
    return pixels


def _frames_of(image: PIL.Image.Image) -> np.ndarray:
    if is_narrowed(image):
        raise SchemaError("Pillow reads 8 bits of an animated PNG's 16; give its frames as an array")
    mode = "RGBA" if image.has_transparency_data else "RGB"
    with decoding():
        check_image_bytes(image.n_frames * len(mode) * image.width * image.height)  # type: ignore[attr-defined]
        frames = PIL.ImageSequence.Iterator(image)
        return np.concatenate([_pixels_of(f.convert(mode) if image.format == "GIF" else f) for f in frames])


def _upright(pixels: np.ndarray, turn: int) -> np.ndarray:
    return upright(pixels.transpose(1, 2, 0), turn).transpose(2, 0, 1) if turn != 1 else pixels


def _in_native_dtype(pixels: np.ndarray) -> np.ndarray:
    name = {"float16": "float32", "float64": "float32", "int8": "int16"}.get(
        pixels.dtype.name, pixels.dtype.name
    )
    if name not in _DTYPES:
        raise SchemaError(f"native pixels are {', '.join(_DTYPES)}; convert these, which are {pixels.dtype}")
    return exactly_as(pixels, dtype_of(name))


def _shrunk(pixels: np.ndarray, max_side: int) -> np.ndarray:
    scale = max_side / max(pixels.shape[1:])
    if scale >= 1:
        return pixels
    size = max(1, round(pixels.shape[2] * scale)), max(1, round(pixels.shape[1] * scale))
    planes = (PIL.Image.fromarray(plane.astype(np.float32)) for plane in pixels)
    small = np.stack([np.asarray(plane.resize(size, PIL.Image.Resampling.BILINEAR)) for plane in planes])
    return small if pixels.dtype.kind == "f" else np.rint(small).astype(pixels.dtype)


def _fits_png(pixels: np.ndarray) -> bool:
    return len(pixels) <= {"uint8": 4, "uint16": 1}.get(pixels.dtype.name, 0)


def _for_pillow(pixels: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
