"""A batch of images that are not decoded yet, and the one way from there to pixels."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tensoryard._native import memory
from tensoryard.errors import CorruptError, DecodeError
from tensoryard.format import UINT8, DType, Output, address_of
from tensoryard.image._files import MAX_PIXELS, identify, rgb_of
from tensoryard.image._render import JOB, Encoding, python_counts, render


class UnreadableSample(DecodeError):
    """Carries the place in the batch to the caller, who knows which record that is."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row

    def of_record(self, field: str, ids: Sequence[int] | np.ndarray) -> DecodeError:
        return DecodeError(f"record {ids[self.row]}, field {field!r}: {self}")


@dataclass
class ImageBatch:
    jobs: np.ndarray  # Each starts as "the whole upright image"; transforms narrow it down.
    owners: Any  # Whatever keeps the jobs' addresses valid.

    @classmethod
    def of(cls, addresses: np.ndarray, sizes: np.ndarray | int, info: np.ndarray, owners: Any) -> ImageBatch:
        """`info` has rows of height, width, orientation and encoding."""
        height, width, orientation, encoding = np.broadcast_to(info, (len(addresses), 4)).astype(np.int64).T
        sound = (height > 0) & (width > 0) & (height * width <= MAX_PIXELS)
        if not sound.all():
            raise CorruptError(f"a stored image claims to be {width[~sound][0]} x {height[~sound][0]}")
        jobs = np.zeros(len(addresses), JOB)
        jobs["data"], jobs["data_size"] = addresses, sizes
        jobs["encoding"], jobs["orientation"] = encoding, orientation
        jobs["stored"] = stored = np.stack([width, height], 1)
        size = np.where(orientation[:, None] >= 5, stored[:, ::-1], stored)
        jobs["box"][:, 2:] = jobs["resized"] = jobs["window"][:, 2:] = jobs["canvas"] = size
        return cls(jobs, owners)

    @classmethod
    def of_pixels(cls, images: Sequence[np.ndarray]) -> ImageBatch:
        """From arrays of uint8 (H, W, 3)."""
        images = [np.ascontiguousarray(image) for image in images]
        addresses = np.array([address_of(image) for image in images], np.int64)
        info = np.array([(*image.shape[:2], 1, Encoding.RAW) for image in images]).reshape(-1, 4)
        return cls.of(addresses, np.array([image.size for image in images], np.int64), info, images)

    def column(
        self,
        size: tuple[int, int] | None,
        output: Output,
        edits: np.ndarray | None = None,
        lookup: np.ndarray | None = None,
        dtype: DType = UINT8,
    ) -> torch.Tensor | list[torch.Tensor]:
        """Run the jobs: into one (B, 3, H, W) tensor if all canvases are of `size`, else into a list."""
        jobs = self.jobs
        if size is None:
            images = [
                np.empty((height, width, 3), dtype.carrier) for width, height in jobs["canvas"].tolist()
            ]
            jobs["out"] = [address_of(image) for image in images]
            self._render(edits, lookup)
            return [dtype.tensor(image).permute(2, 0, 1) for image in images]
        if (jobs["canvas"] != size[::-1]).any():
            raise CorruptError(f"a stored image does not have the size {size} that the schema promises")
        stack = output.empty((len(jobs), *size, 3), dtype)
        jobs["out"] = address_of(stack) + np.arange(len(jobs)) * stack[:1].nbytes
        self._render(edits, lookup)
        return dtype.tensor(stack).permute(0, 3, 1, 2)

    def _render(self, edits: np.ndarray | None, lookup: np.ndarray | None) -> None:
        def run(rows: np.ndarray, jobs: np.ndarray) -> None:
            for number, cause in render(jobs, None if edits is None else edits[rows], lookup):
                raise UnreadableSample(rows[number], cause)

        for_pillow = self.jobs["encoding"] == Encoding.OTHER
        run(np.flatnonzero(~for_pillow), self.jobs[~for_pillow])
        for row in np.flatnonzero(for_pillow).tolist():  # One by one: each is held at its full size.
            job = self.jobs[row : row + 1].copy()
            try:
                file = io.BytesIO(memory.view(job["data"].item(), job["data_size"].item()))
                pixels = rgb_of(identify(file))
            except DecodeError as error:
                raise UnreadableSample(row, str(error)) from None
            python_counts["Pillow decode"] += 1
            job["data"], job["data_size"], job["encoding"] = address_of(pixels), pixels.size, Encoding.RAW
            run(np.array([row]), job)
