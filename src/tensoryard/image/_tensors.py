"""Steps on tensors that the native kernels do not take: any dtype, device and number of channels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np
import PIL.Image
import torch

from tensoryard.format import dtype_of
from tensoryard.image._batch import Column, ImageBatch, Program
from tensoryard.image._steps import Interpolation, Step, StepKind


def checked_tensors(column: Column, ids: np.ndarray) -> ImageBatch | list[torch.Tensor]:
    """A column as images for the native kernels if it is uint8 RGB, and else as a list."""
    tensors = list(column)
    for record, value in zip(ids, tensors):
        if not isinstance(value, torch.Tensor) or value.ndim < 2 or 0 in value.shape[-2:]:
            got = f"shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__
            raise ValueError(f"record {record}: an image transform needs a (..., H, W) tensor; got {got}")
    if all(t.dtype == torch.uint8 and t.shape[:-2] == (3,) and t.is_cpu for t in tensors):
        return ImageBatch.of_pixels([_interleaved(tensor.numpy()) for tensor in tensors])
    return tensors


def _interleaved(planes: np.ndarray) -> np.ndarray:
    """NumPy copies plane by plane several times as fast as it copies a transposed array."""
    pixels = planes.transpose(1, 2, 0)
    return pixels if pixels.flags.c_contiguous else np.stack(list(planes), 2)


def run_with_torch(image: torch.Tensor, steps: Sequence[Step], row: int) -> torch.Tensor:
    """A new tensor, with the steps of one row done to `image`."""
    own = [step.rows[row : row + 1] for step in steps if step.rows["kind"][row] != StepKind.SKIP]
    if _is_stack_of_masks(image, own):
        return _as_masks(image, own)
    for rows in _with_late_mirrors(own, image.shape[-1]):
        image = _after(image, rows)
    return image.clone(memory_format=torch.contiguous_format)


def _is_stack_of_masks(image: torch.Tensor, steps: list[np.ndarray]) -> bool:
    """Whether the mask kernels can take each plane, as for instance masks."""
    if not steps or image.is_floating_point() or image.is_complex() or not image.is_cpu or not image.numel():
        return False
    rows = np.concatenate(steps)
    blends = np.isin(rows["kind"], (StepKind.RESIZE, StepKind.WARP)) & (rows["mode"] != Interpolation.NEAREST)
    return not (blends.any() or (rows["kind"] > StepKind.WARP).any() or np.ptp(rows["fill"], axis=1).any())


def _as_masks(image: torch.Tensor, steps: list[np.ndarray]) -> torch.Tensor:
    planes, (width, height) = image.reshape(-1, *image.shape[-2:]).numpy(), steps[-1]["size"][0].tolist()
    repeated = [Step(StepKind(rows["kind"][0]), rows.repeat(len(planes))) for rows in steps]
    program = Program(repeated, repeated[-1].rows["size"], (height, width))
    (masks,) = ImageBatch.of_pixels(list(planes), dtype_of(image.dtype)).run([program])
    return cast(torch.Tensor, masks).view(*image.shape[:-2], height, width)


def _with_late_mirrors(steps: list[np.ndarray], width: int) -> Iterator[np.ndarray]:
    """Mirror after the first smooth resize, as the kernels do: rounding depends on the order."""
    waiting: list[np.ndarray] = []
    can_wait = True
    for rows in steps:
        kind = rows["kind"][0]
        if kind == StepKind.MIRROR and can_wait:
            waiting = [] if waiting else [rows]
            continue
        if kind == StepKind.CROP and waiting:
            rows = rows.copy()
            rows["corner"][0, 0] = width - rows["corner"][0, 0] - rows["size"][0, 0]
        if kind == StepKind.CROP:
            yield rows
        else:
            is_smooth_resize = kind == StepKind.RESIZE and rows["mode"][0] != Interpolation.NEAREST
            yield from [rows, *waiting] if is_smooth_resize else [*waiting, rows]
            waiting, can_wait = [], kind > StepKind.WARP  # Erasing starts afresh.
        if kind <= StepKind.WARP:
            width = rows["size"][0, 0]
    yield from waiting


def _after(image: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
    step = rows[0]
    (left, top), (width, height) = step["corner"].tolist(), step["size"].tolist()
    rect = ..., slice(top, top + height), slice(left, left + width)
    smooth = step["mode"] != Interpolation.NEAREST
    match step["kind"]:
        case StepKind.CROP:
            return image[rect]
        case StepKind.MIRROR:
            return image.flip(-1)
        case StepKind.UPSIDE_DOWN:
            return image.flip(-2)
        case StepKind.RESIZE if image.shape[-2:] == (height, width):
            return image
        case StepKind.RESIZE if smooth:
            return _blended(image, step, _resized)
        case StepKind.PAD | StepKind.RESIZE | StepKind.WARP:
            places = _places(image, rows)
            warped = step["kind"] == StepKind.WARP and smooth
            inside = _blended(image, step, _warped) if warped else image.flatten(-2)[..., places]
            return torch.where(places < 0, _fill_of(step, image), inside)
    image = image.clone()
    if step["kind"] == StepKind.NOISE:
        noise = np.random.default_rng(step["values"].view(np.uint64)).standard_normal(image[rect].shape)
        image[rect] = torch.from_numpy(noise)
    else:
        image[rect] = _fill_of(step, image)
    return image


def _fill_of(step: np.void, image: torch.Tensor) -> torch.Tensor:
    """Three equal values fit any number of channels."""
    fill = torch.tensor(step["fill"], device=image.device).to(image.dtype)
    return fill[0] if len(np.unique(step["fill"])) == 1 else fill.view(3, 1, 1)


def _places(image: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
    """Which pixel the native kernels would take for each new one, or -1 for the fill."""
    height, width = image.shape[-2:]
    rows = rows.copy()
    rows["fill"] = -1
    program = Program([Step(StepKind(rows["kind"][0]), rows)], rows["size"], None)
    numbered = np.arange(height * width, dtype=np.int32).reshape(height, width)
    return ImageBatch.of_pixels([numbered], dtype_of("int32")).run([program])[0][0].to(image.device)


def _blended(
    image: torch.Tensor, step: np.void, blend: Callable[[torch.Tensor, np.void], torch.Tensor]
) -> torch.Tensor:
    if image.numel() == 0:  # Such as the masks of a record without objects.
        return image.new_empty((*image.shape[:-2], *step["size"][::-1].tolist()))
    planes = image.reshape(1, -1, *image.shape[-2:]).to(torch.promote_types(image.dtype, torch.float32))
    planes = blend(planes, step)
    if not image.is_floating_point():
        low, high = (
            (0, 1)
            if image.dtype == torch.bool
            else (torch.iinfo(image.dtype).min, torch.iinfo(image.dtype).max)
        )
        planes = planes.round().clamp(low, high)
    return planes.reshape(*image.shape[:-2], *planes.shape[-2:]).to(image.dtype)


def _resized(planes: torch.Tensor, step: np.void) -> torch.Tensor:
    width, height = step["size"].tolist()
    mode = Interpolation(step["mode"])
    if mode != Interpolation.LANCZOS:
        return torch.nn.functional.interpolate(
            planes, (height, width), mode=mode.name.lower(), antialias=True
        )
    pictures = [PIL.Image.fromarray(plane) for plane in planes[0].float().numpy(force=True)]
    resized = [np.asarray(each.resize((width, height), PIL.Image.Resampling.LANCZOS)) for each in pictures]
    return torch.from_numpy(np.stack(resized)).to(planes)


def _warped(planes: torch.Tensor, step: np.void) -> torch.Tensor:
    width, height = step["size"].tolist()
    centres = np.stack(
        [*np.meshgrid(np.arange(width) + 0.5, np.arange(height) + 0.5), np.ones((height, width))], 2
    )
    grid = centres @ step["values"].reshape(2, 3).T / (planes.shape[-1], planes.shape[-2]) * 2 - 1
    mode = Interpolation(step["mode"]).name.lower()
    return torch.nn.functional.grid_sample(
        planes, torch.from_numpy(grid[None]).to(planes), mode, "border", False
    )
