"""Folds a chain of transforms into one job for each image, so that only the final pixels are computed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tensoryard.format import UINT8, DType, Output
from tensoryard.image._batch import ImageBatch
from tensoryard.image._files import MAX_PIXELS
from tensoryard.image._render import EDIT, EditKind, Encoding

Column = torch.Tensor | list[Any]


class Canvas:
    """A batch of images with pending changes. Sizes and corners are arrays of (x, y) rows.

    A change that cannot be folded into the pending ones first renders those.
    """

    def __init__(self, source: ImageBatch | Column, size: tuple[int, int] | None, ids: np.ndarray) -> None:
        self.size = size  # (height, width), if that is the same whatever the batch.
        self.ids = ids
        self.mirrored = np.zeros(len(ids), np.bool_)
        self._start(source)
        if isinstance(source, torch.Tensor):
            self.size = source.shape[-2], source.shape[-1]

    def _start(self, source: ImageBatch | Column) -> None:
        self._tensors: list[torch.Tensor] | None = None  # Set if the native kernels cannot take the source.
        if not isinstance(source, ImageBatch):
            tensors = [self._checked(row, value) for row, value in enumerate(source)]
            if all(t.dtype == torch.uint8 and t.shape[:-2] == (3,) and t.is_cpu for t in tensors):
                source = ImageBatch.of_pixels([tensor.numpy().transpose(1, 2, 0) for tensor in tensors])
            else:
                info = np.array([(*tensor.shape[-2:], 1, Encoding.RAW) for tensor in tensors])
                source, self._tensors = (
                    ImageBatch.of(np.zeros(len(tensors), np.int64), 0, info, None),
                    tensors,
                )
        self._batch, self._jobs = source, source.jobs
        self._edits: list[np.ndarray] = []
        self._can_resize = True
        self._fill: int | None = None  # The colour of pending padding.

    def _checked(self, row: int, value: Any) -> torch.Tensor:
        if not isinstance(value, torch.Tensor) or value.ndim < 2 or value.numel() == 0:
            got = f"shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__
            raise ValueError(
                f"record {self.ids[row]}: an image transform needs a (..., H, W) tensor; got {got}"
            )
        return value

    @property
    def sizes(self) -> np.ndarray:
        return self._jobs["canvas"].copy()

    @property
    def is_rgb(self) -> bool:
        """Whether the images are uint8 with three channels, which the native kernels take."""
        return self._tensors is None

    def _render_if(self, needed: bool) -> None:
        if needed:
            self._start(self.finish(Output()))

    def crop(
        self, corners: np.ndarray, sizes: np.ndarray | Sequence[int], *, may_pad: bool, fill: int = 0
    ) -> None:
        """Cut out rectangles. With `may_pad` they may reach outside, where the colour is `fill`, 0xRRGGBB."""
        self._render_if(bool(self._edits) or (may_pad and self._fill not in (None, fill)))
        jobs = self._jobs
        if may_pad:
            jobs["fill"] = self._fill = fill
        window, paste = jobs["window"], jobs["paste"] - corners
        cut_before = np.clip(-paste, 0, window[:, 2:])
        cut_after = np.clip(paste + window[:, 2:] - sizes, 0, window[:, 2:] - cut_before)
        window[:, 0] += np.where(jobs["flip"], cut_after[:, 0], cut_before[:, 0])
        window[:, 1] += cut_before[:, 1]
        window[:, 2:] -= cut_before + cut_after
        jobs["paste"], jobs["canvas"] = np.clip(paste, 0, sizes), sizes
        self._can_resize &= not may_pad
        self.size = None if isinstance(sizes, np.ndarray) else (sizes[1], sizes[0])

    def resize(self, sizes: np.ndarray | Sequence[int]) -> None:
        self._render_if(bool(self._edits) or not self._can_resize)
        jobs = self._jobs
        jobs["box"] = jobs["window"]
        jobs["window"][:, :2] = 0
        jobs["window"][:, 2:] = jobs["resized"] = jobs["canvas"] = sizes
        self._can_resize = False
        self.size = None if isinstance(sizes, np.ndarray) else (sizes[1], sizes[0])

    def flip(self, which: np.ndarray) -> None:
        self._render_if(bool(self._edits))
        jobs = self._jobs
        jobs["flip"] ^= which
        self.mirrored ^= which
        from_right = jobs["canvas"][:, 0] - jobs["paste"][:, 0] - jobs["window"][:, 2]
        jobs["paste"][which, 0] = from_right[which]

    def edit(self, kind: Any, amount: Any = 0, rect: Any = 0, colour: Any = 0) -> None:
        """Add one edit to each image; every argument is one value, or one for each image."""
        if not self.is_rgb and np.any(kind != EditKind.ERASE):
            raise ValueError(
                "colour transforms need uint8 images of shape (3, H, W); put them before Normalize"
            )
        edits = np.zeros(len(self._jobs), EDIT)
        edits["kind"], edits["amount"], edits["rect"], edits["colour"] = kind, amount, rect, colour
        self._edits.append(edits)

    def finish(self, output: Output, lookup: np.ndarray | None = None, dtype: DType = UINT8) -> Column:
        """Compute the images: stacked if their size is fixed, and through `lookup` if they are RGB."""
        for row in np.flatnonzero(self._jobs["canvas"].prod(1) > MAX_PIXELS):
            size = self._jobs["canvas"][row].tolist()
            raise ValueError(
                f"record {self.ids[row]} would be {size[0]} x {size[1]}, over {MAX_PIXELS:,} pixels"
            )
        edits = np.stack(self._edits, 1) if self._edits else np.zeros((len(self._jobs), 0), EDIT)
        if self._tensors is None:
            return self._batch.column(self.size, output, edits, lookup, dtype)
        images = list(map(_render_with_torch, self._tensors, self._jobs, edits))
        return torch.stack(images) if self.size else images


def _region(left: int, top: int, width: int, height: int) -> tuple[Any, ...]:
    return ..., slice(top, top + height), slice(left, left + width)


def _levels(colour: int, image: torch.Tensor) -> torch.Tensor:
    """0xRRGGBB as values for the channels of `image`. A grey fits any number of them."""
    levels = list(int(colour).to_bytes(3, "big"))
    return image.new_tensor(levels[0]) if len(set(levels)) == 1 else image.new_tensor(levels).view(3, 1, 1)


def _render_with_torch(image: torch.Tensor, job: np.void, erasures: np.ndarray) -> torch.Tensor:
    """What the native kernels do, for a tensor of any dtype and channels."""
    image = image[_region(*job["box"])]
    width, height = job["resized"].tolist()
    if image.shape[-2:] != (height, width):
        planes = image.reshape(1, -1, *image.shape[-2:]).to(torch.promote_types(image.dtype, torch.float32))
        planes = torch.nn.functional.interpolate(planes, (height, width), mode="bilinear", antialias=True)
        planes = planes if image.is_floating_point() else planes.round()
        image = planes.reshape(*image.shape[:-2], height, width).to(image.dtype)
    image = image[_region(*job["window"])]
    canvas = image.new_empty((*image.shape[:-2], *job["canvas"][::-1].tolist()))
    canvas[...] = _levels(job["fill"], image)
    canvas[_region(*job["paste"], *job["window"][2:])] = image.flip(-1) if job["flip"] else image
    for rect, colour in zip(erasures["rect"], erasures["colour"]):
        canvas[_region(*rect)] = _levels(colour, image)
    return canvas
