"""A batch's images as the arguments of a model. The images of all records are joined, as processors do."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from tensoryard import transforms as T
from tensoryard.fields import Field, Image
from tensoryard.format import dtype_of
from tensoryard.image import write_patches

_FLOAT32 = dtype_of("float32")


def _values(column: Any) -> Iterator[torch.Tensor]:
    for value in column:
        if isinstance(value, list):
            yield from _values(value)
        elif value is not None:
            yield value


def _stacked(column: Any) -> torch.Tensor | None:
    """None if there are no values, which is how a model is told so."""
    if isinstance(column, torch.Tensor):
        return column
    values = list(_values(column))
    return torch.stack(values) if values else None


@dataclass(frozen=True)
class Features(T.Handover):
    """The column under the name `key`."""

    key: str

    def arguments(self, column: Any, batch: Mapping[str, Any], context: T.Context) -> dict[str, Any]:
        return {self.key: column}


class _OfImages(T.Handover):
    key = "pixel_values"

    def check(self, field: Field, earlier: Sequence[T.ColumnTransform]) -> None:
        is_rgb = isinstance(field, Image) and not field.keeps_bands
        if not is_rgb and not any(step.runs_python for step in earlier):
            raise ValueError(f"an image processor takes the 8-bit RGB of a ty.Image(); got {field}")
        if sum(step.makes_floats for step in earlier) > self._normalizations:
            raise ValueError("an image processor normalizes by itself; take the Normalize before it out")

    @property
    def _normalizations(self) -> int:
        """How many of its own steps are a Normalize."""
        return 0


@dataclass(frozen=True)
class Images(_OfImages):
    """(images, 3, H, W), and likewise the columns in `also`."""

    normalize: T.Normalize | None  # One of the steps before.
    also: tuple[str, ...] = ()

    @property
    def _normalizations(self) -> int:
        return self.normalize is not None

    def arguments(self, column: Any, batch: Mapping[str, Any], context: T.Context) -> dict[str, Any]:
        return {self.key: _stacked(column), **{name: _stacked(batch[name]) for name in self.also}}


class Clips(Images):
    """(batch, frames, 3, H, W), from a clip or a list of frames in each record."""

    def check(self, field: Field, earlier: Sequence[T.ColumnTransform]) -> None:
        super().check(field.per_frame, earlier)

    def arguments(self, column: Any, batch: Mapping[str, Any], context: T.Context) -> dict[str, Any]:
        if isinstance(column, torch.Tensor) and column.ndim == 5:
            return {self.key: column.contiguous()}
        counts = [len(list(_values(clip))) if isinstance(clip, list) else 0 for clip in column]
        for record, count in zip(context.ids, counts):
            if count != counts[0] or not count:
                raise ValueError(
                    f"the processor takes a ty.ListOf(ty.Image()) with as many frames in each record; record "
                    f"{context.ids[0]} has {counts[0]}, and record {record} has {count}"
                )
        return {self.key: torch.stack(list(_values(column))).unflatten(0, (len(column), -1))}


@dataclass(frozen=True)
class _Patches(_OfImages):
    normalize: T.Normalize  # Done as the patches are written.
    patch: int

    @cached_property
    def _table(self) -> np.ndarray:
        levels = torch.arange(256, dtype=torch.uint8, device="cpu").expand(3, 1, 256)
        table: np.ndarray = self.normalize(levels).reshape(3, 256).numpy()
        return table

    def _grids(self, images: Sequence[torch.Tensor], multiple: int) -> np.ndarray:
        """How many patches lie down and across each image."""
        sizes = np.array([image.shape[1:] for image in images])
        if (sizes % multiple).any() or any(image.dtype != torch.uint8 for image in images):
            raise ValueError(
                "the images were changed after the processor's resize; put other steps before it"
            )
        return sizes // self.patch


@dataclass(frozen=True)
class JoinedPatches(_Patches):
    """Qwen2-VL's: the patches of all images, one after the other."""

    merge: int
    frames: int

    def arguments(self, column: Any, batch: Mapping[str, Any], context: T.Context) -> dict[str, Any]:
        if not (images := list(_values(column))):
            return {self.key: None, "image_grid_thw": None}
        grids = self._grids(images, self.patch * self.merge)
        counts = grids.prod(1)
        out = context.output.empty((int(counts.sum()), 3 * self.frames * self.patch**2), _FLOAT32)
        firsts = counts.cumsum() - counts
        write_patches(
            images, self._table, out, firsts, self.patch, self.merge, self.frames, channels_first=True
        )
        return {
            self.key: torch.from_numpy(out),
            "image_grid_thw": torch.from_numpy(np.insert(grids, 0, 1, 1)),
        }


@dataclass(frozen=True)
class PaddedPatches(_Patches):
    """SigLIP 2's: `patches` rows for each image, of which a mask marks the real ones."""

    patches: int

    def arguments(self, column: Any, batch: Mapping[str, Any], context: T.Context) -> dict[str, Any]:
        if not (images := list(_values(column))):
            return dict.fromkeys([self.key, "pixel_attention_mask", "spatial_shapes"])
        grids = self._grids(images, self.patch)
        if grids.prod(1).max() > self.patches:
            raise ValueError("the images grew after the processor's resize; put other steps before it")
        is_real = np.arange(self.patches) < grids.prod(1, keepdims=True)
        out = context.output.empty((*is_real.shape, 3 * self.patch**2), _FLOAT32)
        out[~is_real] = 0
        firsts = np.arange(len(images)) * self.patches
        write_patches(images, self._table, out.reshape(is_real.size, -1), firsts, self.patch)
        return {
            self.key: torch.from_numpy(out),
            "pixel_attention_mask": torch.from_numpy(is_real.astype(np.int32)),
            "spatial_shapes": torch.from_numpy(grids),
        }
