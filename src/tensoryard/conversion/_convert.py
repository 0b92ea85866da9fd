"""`convert`, and the pipeline that it gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import PIL.Image
import torch

from tensoryard import transforms as T
from tensoryard.conversion._batches import converted_for_batches, mixes
from tensoryard.conversion._images import RGB, images_like
from tensoryard.conversion._names import flat, known_name
from tensoryard.conversion._python import AsWritten
from tensoryard.conversion._stacking import has_one_size
from tensoryard.conversion._walk import Walk, takes_pil
from tensoryard.runtime import warn_caller


@dataclass(frozen=True)
class Converted(T.Compose):
    """`transforms` are the steps for RGB images. A loader converts `original` again, for its column."""

    original: Sequence[Any] = field(default=(), repr=False, compare=False)
    in_python: Sequence[str] = field(default=(), repr=False, compare=False)

    def __call__(self, image: torch.Tensor | PIL.Image.Image) -> Any:
        images = images_like(image)
        if images is None or images.is_rgb:
            return super().__call__(image)
        walk = Walk(images)
        walk.through(self.original, takes_pil(self.original, True))
        result = T.Compose(walk.steps)(AsWritten((), False).as_tensor(image))
        stays_pil = images.is_pil and result.dtype == torch.uint8
        return AsWritten((), True)(result) if stays_pil else result


def convert(pipeline: Any) -> T.Compose:
    """Native steps for a `pipeline` of torchvision (v1 or v2) or timm, one step of one, or a list of steps.

    They draw from the same distributions, and give the same dtype and scale; where the pipeline would give a
    PIL image, they give a uint8 tensor. The draws come from the loader's seed, not from a global generator.

    A step that has no native equal stays in Python, and one warning names all such. It gets what it would
    have got: a PIL image until the pipeline makes a tensor. If it is the last to set the size, its results
    are stacked, as a DataLoader would stack them.

    A loader converts these libraries' steps by itself. Call this for a list in which functions of your own
    take PIL images, or to look at the steps.

    Example:
        steps = convert(timm.data.create_transform(224, is_training=True, auto_augment="rand-m9-mstd0.5"))
        loader = ty.Loader("imagenet/train", 128, order="random", transforms={"image": steps})
    """
    given = list(flat(pipeline))
    if any(map(mixes, given)):
        return T.Compose(converted_for_batches(given))
    walk = Walk(RGB)
    walk.through(given, takes_pil(given, True))
    warn_of_python(walk.in_python)
    stack = [T.Stack()] if walk.in_python and has_one_size(given, own_code_sets_it=True) else []
    return Converted([*walk.steps, *stack], given, walk.in_python)


def warn_of_python(names: Sequence[str]) -> None:
    if names:
        warn_caller(
            "convert leaves these as Python steps, which run for each sample and are slower: "
            + ", ".join(dict.fromkeys(names))
        )


def for_tensors(pipeline: Any) -> T.Compose:
    """Native steps for a pipeline from RGB PIL images to tensors, or a ValueError that says why not."""
    given = [] if pipeline is None else list(flat(pipeline))
    walk = Walk(RGB)
    walk.through(given, is_pil=True)
    if walk.in_python or any(step.runs_python for step in T.flattened(walk.steps, "the pipeline")):
        raise ValueError(f"its pipeline has steps with no native equal: {', '.join(walk.in_python)}")
    if walk.images is None or walk.images.is_pil or "timm.ToNumpy" in map(known_name, given):
        raise ValueError("its pipeline does not end in a tensor")
    return T.Compose(walk.steps)
