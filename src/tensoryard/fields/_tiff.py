"""TIFF files with all their bands and pages, which Pillow does not give."""

from __future__ import annotations

import io
import math
from typing import Any

import numpy as np

from tensoryard.errors import DecodeError, SchemaError
from tensoryard.image import MAX_PIXELS, check_pixel_count, decoding, identify, upright

MAX_IMAGE_BYTES = 16 * MAX_PIXELS
_ORIENTATION_TAG = 274
_PLAIN_SAMPLES = (1, 2, 5)  # The photometric kinds whose samples are the pixels: grey, RGB and inks.


def is_tiff(data: bytes) -> bool:
    return data[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def read_tiff(data: bytes) -> np.ndarray:
    """The bands of each page, one page after the other, as upright (C, H, W). Overviews are left out."""
    import tifffile

    with decoding(), tifffile.TiffFile(io.BytesIO(data)) as file:
        pages = [page.aspage() for page in file.pages]
        pages = [page for page in pages if not page.is_reduced and not page.is_mask] or pages[:1]
        _check_whole(file, pages, data)
        check_pixel_count(pages[0].imagewidth, pages[0].imagelength)
        if len(kinds := {(page.imagelength, page.imagewidth, str(page.dtype)) for page in pages}) > 1:
            raise SchemaError(
                f"the TIFF's pages differ in size or depth, {sorted(kinds)[:3]}, so they cannot be the "
                "channels of one image; give them to a ty.ListOf(ty.Image()) one by one"
            )
        check_image_bytes(sum(page.nbytes for page in pages))
        return np.concatenate([_bands(page, data) for page in pages])


def check_image_bytes(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise SchemaError(f"the image's pixels take {size:,} bytes, and the limit is {MAX_IMAGE_BYTES:,}")


def _check_whole(file: Any, pages: list[Any], data: bytes) -> None:
    """tifffile only logs a cut, and gives the pages before it."""
    ends = [start + size for page in pages for start, size in zip(page.dataoffsets, page.databytecounts)]
    link = file.pages.next_page_offset
    if not ends or max(ends) > len(data) or any(data[link : link + file.tiff.offsetsize]):
        raise DecodeError("the image is cut or unreadable (the TIFF points beyond its end)")


def _bands(page: Any, data: bytes) -> np.ndarray:
    from tifffile import TIFF

    has_codecs = page.compression in TIFF.DECOMPRESSORS and page.predictor in TIFF.UNPREDICTORS
    if has_codecs and page.photometric in _PLAIN_SAMPLES and page.bitspersample in (8, 16, 32, 64):
        # tifffile's five dimensions are planes, depth, height, width and interleaved samples.
        samples = page.asarray(maxworkers=1).reshape(page.shaped).transpose(2, 3, 0, 1, 4)
        pixels = samples.reshape(*samples.shape[:2], math.prod(samples.shape[2:]))
        return upright(pixels, page.tags.valueof(_ORIENTATION_TAG, 1)).transpose(2, 0, 1)
    if page.samplesperpixel > 1 and (page.bitspersample > 8 or page.samplesperpixel > 4):
        raise _needs_codecs(page)
    image = identify(io.BytesIO(data))  # Pillow has the usual codecs, and knows palettes and YCbCr.
    image.seek(page.index)
    if len(image.getbands()) < page.samplesperpixel:
        raise _needs_codecs(page)
    pixels = np.asarray(
        image.convert({"P": "RGB", "1": "L"}[image.mode]) if image.mode in ("P", "1") else image
    )
    return np.atleast_3d(pixels.astype(page.dtype) if page.bitspersample >= 8 else pixels).transpose(2, 0, 1)


def _needs_codecs(page: Any) -> SchemaError:
    return SchemaError(
        f"reading a TIFF of {page.samplesperpixel} bands of {page.bitspersample} bits with the compression "
        f"{getattr(page.compression, 'name', page.compression)} needs a package: pip install imagecodecs"
    )


def as_tiff(bands: np.ndarray) -> bytes:
    import tifffile

    planes = "separate" if len(bands) > 1 else None
    tifffile.imwrite(
        file := io.BytesIO(), bands, photometric="minisblack", planarconfig=planes, metadata=None
    )
    return file.getvalue()
