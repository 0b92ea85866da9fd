"""Buffers that still hold garbage after a load, since `to_empty` made them and no checkpoint has them."""

from __future__ import annotations

from collections.abc import Container

import torch
from torch import nn

from tensoryard.checkpoint._objects import unwrapper


def _never_written(tensor: torch.Tensor) -> bool:
    """Torch counts each change in place, and its layers initialise their weights by one."""
    return not tensor.is_inference() and tensor._version == 0


def unfilled_buffers(module: nn.Module, loaded: Container[str]) -> list[str]:
    """Call it before the load. `loaded` has the names that the load fills."""
    unwrap = unwrapper(module)
    buffers = [(unwrap(name), buffer) for name, buffer in module.named_buffers()]
    names = [name for name, b in buffers if name not in loaded and b.numel() and _never_written(b)]
    if not names:
        return []
    layers = [layer for layer in module.modules() if hasattr(layer, "reset_parameters")]
    weights = [weight for layer in layers for weight in layer.parameters(recurse=False)]
    is_fresh = 2 * sum(map(_never_written, weights)) >= len(weights)
    return names if is_fresh else []
