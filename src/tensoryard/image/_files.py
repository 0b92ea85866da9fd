"""Image files and pixels: checking them, and reading and writing them through Pillow."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import PIL.Image
import PIL.ImageFile
import torch

from tensoryard._native import images
from tensoryard.errors import DecodeError, SchemaError
from tensoryard.format import host_array

MAX_PIXELS = 1 << 27
MAX_SIDE = 1_000_000  # libpng's limit. Pillow's memory also grows with a side, not only with the area.
# HEIC is here so that such photos are refused by name, not passed over.
EXTENSIONS = frozenset(
    ".jpg .jpeg .jpe .jfif .png .webp .avif .bmp .gif .tif .tiff .ppm .pgm .pbm .pnm .jp2 .heic .heif".split()  # noqa: SIM905
)
# Not all that Pillow knows: some of its other formats start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM", "JPEG2000")
_BITS_TAG, _ORIENTATION_TAG = 0x0102, 0x0112


def check_pixel_count(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise SchemaError(f"the image is {width} x {height}, and must have from 1 to {MAX_PIXELS:,} pixels")


def checked_size(size: Any, name: str = "size") -> tuple[int, int]:
    """(height, width) from that pair, or from one number for both."""
    pair = tuple(size) if isinstance(size, Sequence) else (size,)
    pair = pair * 2 if len(pair) == 1 else pair
    if len(pair) != 2 or not all(isinstance(side, int | np.integer) and side > 0 for side in pair):
        raise SchemaError(f"{name} must be a positive integer or (height, width); got {size!r}")
    check_pixel_count(int(pair[1]), int(pair[0]))
    return int(pair[0]), int(pair[1])


def scan_jpeg(data: bytes) -> bytes | None:
    """Check a whole JPEG and return its seek index, which is empty if the file cannot have one.

    Returns None for a kind of JPEG that only Pillow decodes, and raises ValueError for a damaged one.
    """
    index: bytes | None = images.scan_jpeg(data)
    return index


@contextmanager
def decoding() -> Iterator[None]:
    try:
        yield
    except (SchemaError, DecodeError, MemoryError):
        raise
    except Exception as error:  # Pillow's readers raise a dozen types for a bad file.
        raise DecodeError(f"the image is cut or unreadable ({error})") from None


def identify(file: BinaryIO) -> PIL.Image.Image:
    """Read an image's header, whatever the file's name says."""
    start = file.read(16)
    if not start:
        raise DecodeError("the image is empty")
    PIL.Image.init()
    for name in _FORMATS:
        # PIL.Image.open would drop the reader's reason for a refusal, and has its own limit on pixels.
        reader, accepts = PIL.Image.OPEN.get(name, (None, None))
        if reader and accepts and accepts(start) is True:
            file.seek(0)
            with decoding():
                image = reader(file, "")
            check_pixel_count(*image.size)
            return image
    raise DecodeError(f"this is not an image of a known format; it starts with {start!r}")


def open_image(file: BinaryIO) -> PIL.Image.Image:
    """As `identify`, for a file that is about to be stored."""
    image = identify(file)
    if max(image.size) > MAX_SIDE:
        raise SchemaError(
            f"the image is {image.width} x {image.height}, and a side may have at most {MAX_SIDE:,} pixels"
        )
    return image


def orientation_of(image: PIL.Image.Image) -> int:
    try:
        orientation = image.getexif().get(_ORIENTATION_TAG)
    except Exception:  # Broken EXIF is common, and the pixels are fine.
        return 1
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def check_ending(data: bytes) -> None:
    """Refuse a cut PNG even in a program that has told Pillow to fill in what is missing."""
    if PIL.ImageFile.LOAD_TRUNCATED_IMAGES:
        with decoding():
            identify(io.BytesIO(data)).verify()


def rgb_of(image: PIL.Image.Image) -> np.ndarray:
    """Decode to uint8 (H, W, 3), as stored: not yet upright."""
    check_pixel_count(*image.size)
    with decoding():
        image.load()
        # Pillow's own conversion clips 16-bit grey to white.
        if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
            bits = getattr(image, "tag_v2", {}).get(_BITS_TAG, [16])[0]  # A TIFF may have 12.
            return rgb_of_array(np.asarray(image).astype(np.uint16) << (16 - bits))
        if image.mode in ("I", "F"):
            raise SchemaError(
                'signed and 32-bit pixels have no agreed range as RGB; ty.Image(pixels="native") keeps them'
            )
        if image.mode == "P" and "transparency" in image.info:
            image = image.convert("RGBA")  # The direct way gives the same pixels, and a warning.
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def rgb_of_array(value: np.ndarray | torch.Tensor) -> np.ndarray:
    """An HWC array or a CHW tensor, grey or with alpha too, as contiguous uint8 (H, W, 3)."""
    is_tensor = isinstance(value, torch.Tensor)
    pixels = host_array(value) if isinstance(value, torch.Tensor) else value
    if pixels.ndim == 2:
        pixels = pixels[:, :, None]
    elif pixels.ndim == 3 and is_tensor:
        pixels = pixels.transpose(1, 2, 0)
    dtype = str(value.dtype).removeprefix("torch.")
    if pixels.ndim != 3 or not 1 <= pixels.shape[2] <= 4 or dtype not in ("uint8", "uint16"):
        layout = "a tensor must be (C, H, W)" if is_tensor else "an array must be (H, W, C)"
        raise SchemaError(
            f"as an RGB image, {layout} with 1 to 4 channels of uint8 or uint16; got {dtype} "
            f'{tuple(value.shape)}. ty.Image(pixels="native") keeps more channels, int16 and float32'
        )
    check_pixel_count(pixels.shape[1], pixels.shape[0])
    if dtype == "uint16":
        pixels = (pixels >> 8).astype(np.uint8)
    return np.ascontiguousarray(pixels[:, :, :3]) if pixels.shape[2] >= 3 else pixels[:, :, :1].repeat(3, 2)


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    turned = pixels.swapaxes(0, 1) if orientation >= 5 else pixels
    down = -1 if orientation in (3, 4, 7, 8) else 1
    across = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(turned[::down, ::across])


def shrunk(pixels: np.ndarray, max_side: int) -> np.ndarray:
    height, width = pixels.shape[:2]
    scale = max_side / max(height, width)
    if scale >= 1:
        return pixels
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    return np.asarray(PIL.Image.fromarray(pixels).resize(size, PIL.Image.Resampling.BILINEAR))


def as_file(pixels: np.ndarray, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    try:
        PIL.Image.fromarray(pixels).save(file, kind, **options)
    except (OSError, ValueError) as error:
        raise SchemaError(
            f"{pixels.shape[1]} x {pixels.shape[0]} pixels do not fit {kind} ({error})"
        ) from None
    return file.getvalue()
