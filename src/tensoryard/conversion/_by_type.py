"""Arguments of torchvision's that are a dict with a value for each type of input: a fill or a dtype."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import PIL.Image
import torch

from tensoryard.conversion._names import flat, known_name


def _named(values: dict[Any, Any], name: str) -> list[Any]:
    """The keys that are the `tv_tensors` class of this name."""
    return [key for key in values if getattr(key, "__name__", "") == name and key is not PIL.Image.Image]


def by_type(values: dict[Any, Any], is_pil: bool) -> Any:
    """The value for images. Like torchvision, this does not ask a defaultdict for its default."""
    keys = [PIL.Image.Image] if is_pil else [*_named(values, "Image"), torch.Tensor]
    return next((values[key] for key in [*keys, "others"] if key in values), None)


def for_masks(steps: Sequence[Any], argument: str) -> Iterator[Any]:
    """What the steps' `argument` says of masks, wherever it is such a dict."""
    for step in steps:
        values = getattr(step, argument, None) if known_name(step) else None
        if isinstance(values, dict):
            yield from [values[key] for key in [*_named(values, "Mask"), "others"] if key in values][:1]
        elif known_name(step) and hasattr(step, "transforms"):
            yield from for_masks(list(flat(step.transforms)), argument)
