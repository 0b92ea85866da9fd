"""The signs that 8-bit RGB would lose an image's content."""

from __future__ import annotations

import numpy as np
import PIL.Image
import torch

from tensoryard.errors import SchemaError
from tensoryard.image import decoding, rgb_of

_SUBFILE_TAG, _BITS_TAG = 254, 258
_OVERVIEW = 1  # The bit of a TIFF's page that is a smaller copy of another.


def loss(what: str) -> SchemaError:
    return SchemaError(
        f'{what}, so 8-bit RGB would lose content; ty.Image(pixels="native") keeps it all, and '
        'pixels="rgb8" says that the loss is meant'
    )


def checked_rgb_of(image: PIL.Image.Image) -> np.ndarray:
    """`rgb_of`, unless that loses content."""
    if has_more_pages(image):
        raise loss("the image has several pages or frames")
    is_deep = image.mode.startswith("I") or is_narrowed(image)
    pixels = rgb_of(image)
    bands, alpha = len(image.getbands()), _alpha_of(image)
    if image.format == "TIFF" and alpha is not None and alpha.min() < 255:
        raise loss(f"the TIFF has {bands} bands")  # Near infrared, for one, is often marked as alpha.
    _check_content(pixels, alpha, is_deep and (bands > 1 or bool(np.asarray(image).any())))
    return pixels


def check_array_fits_rgb(value: np.ndarray | torch.Tensor, pixels: np.ndarray) -> None:
    """`pixels` is what `rgb_of_array` has made of the value."""
    given = value.numpy(force=True) if isinstance(value, torch.Tensor) else value
    if given.ndim == 3 and isinstance(value, torch.Tensor):
        given = given.transpose(1, 2, 0)
    alpha = given[..., -1] if given.ndim == 3 and given.shape[2] in (2, 4) else None
    _check_content(pixels, alpha, given.itemsize > 1 and bool(given.any()))


def _check_content(pixels: np.ndarray, alpha: np.ndarray | None, is_deep: bool) -> None:
    if alpha is not None and alpha.min() < alpha.max() and (pixels == pixels[0, 0]).all():
        raise loss("the image shows only in its transparency")
    if is_deep and pixels.max() < 128:
        raise loss("the image has more than 8 bits and uses under half of their range")


def _alpha_of(image: PIL.Image.Image) -> np.ndarray | None:
    if image.mode == "P" and image.has_transparency_data:
        image = image.convert("RGBA")
    return np.asarray(image.getchannel("A")) if image.mode in ("RGBA", "LA", "PA") else None


def is_narrowed(image: PIL.Image.Image) -> bool:
    """Whether Pillow will cut the file's samples to 8 bits, as it does with 16-bit colour."""
    if image.mode in ("I", "F") or image.mode.startswith("I;"):
        return False
    if image.format == "TIFF":
        return max(image.tag_v2.get(_BITS_TAG, [1])) > 8  # type: ignore[attr-defined]
    for decoder, _, _, arguments in getattr(image, "tile", None) or ():  # There are none once it is loaded.
        if image.format == "PNG":
            return ";16" in str(arguments)
        if image.format == "PPM" and decoder != "raw" and image.mode != "1":
            return arguments[-1] > 255
    return False


def has_more_pages(image: PIL.Image.Image) -> bool:
    """A camera's previews in a JPEG, and a TIFF's overviews, do not count."""
    if image.format == "MPO":
        return False
    with decoding():
        if not getattr(image, "is_animated", False):
            return False
        if image.format != "TIFF":
            return True
        page, kinds = image.tell(), []
        for number in range(image.n_frames):  # type: ignore[attr-defined]
            image.seek(number)
            kinds.append(image.tag_v2.get(_SUBFILE_TAG, 0))  # type: ignore[attr-defined]
        image.seek(page)
    return sum(not kind & _OVERVIEW for kind in kinds) > 1
