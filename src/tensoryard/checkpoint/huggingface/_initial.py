"""The first values of a model's tensors, as `from_pretrained` makes those that its files lack."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain, pairwise
from typing import Any

import torch
from torch import nn

from tensoryard.checkpoint._objects import unwrapper
from tensoryard.checkpoint._shards import local_of
from tensoryard.checkpoint.huggingface._models import base_of, is_transformer, models_in


def initialise(twin: nn.Module, names: list[str]) -> None:
    """Run each model's own initialisation on the modules that hold the tensors of these names."""
    owners = {name.rpartition(".")[0] for name in names if not _initialise_adapter(twin, name)}
    needed = {".".join(owner.split(".")[:n]) for owner in owners for n in range(owner.count(".") + 2)}
    adapter_tensors = [twin.get_parameter(name) for name in names if _adapter_layer(twin, name)]
    for name, module in twin.named_modules():
        vars(module)["_is_hf_initialized"] = name not in needed
    for tensor in chain(twin.parameters(), twin.buffers()):
        vars(tensor)["_is_hf_initialized"] = tensor.is_meta
    for tensor in adapter_tensors:
        vars(tensor)["_is_hf_initialized"] = True
    for _, model in models_in(twin):
        if is_transformer(base := base_of(model)[1]):
            base.initialize_weights()


def _adapter_layer(twin: nn.Module, name: str) -> tuple[Any, str] | None:
    """The layer of peft's that has an adapter's parameter, and the adapter's name."""
    steps = name.split(".")
    module: Any = twin
    for step, following in pairwise(steps):
        if step in getattr(module, "adapter_layer_names", ()):
            return module, following
        module = getattr(module, step)
    return None


def _initialise_adapter(twin: nn.Module, name: str) -> bool:
    """Return whether it is an adapter's. Only plain LoRA gets values: others need the base's weights."""
    if (found := _adapter_layer(twin, name)) is None:
        return False
    layer, adapter = found
    for _, model in models_in(twin):
        config = getattr(model, "peft_config", {}).get(adapter)
        method = getattr(config, "init_lora_weights", None)
        if method in (True, "gaussian") and hasattr(layer, "reset_lora_parameters"):
            layer.reset_lora_parameters(adapter, method)
    return True


def unset_buffers(module: nn.Module, state: Iterable[str]) -> dict[str, torch.Tensor]:
    """The models' buffers outside `state` that `to_empty` has left unwritten, like most of their weights."""
    unset: dict[str, torch.Tensor] = {}
    for prefix, model in models_in(module):
        if not any(map(_is_unwritten, model.buffers())):
            continue
        weights = [weight for weight in model.parameters() if weight.ndim > 1]
        if 2 * sum(map(_is_unwritten, weights)) > len(weights):
            unwrap = unwrapper(model)
            saved = set(map(unwrapper(module), state))
            buffers = {prefix + unwrap(name): buffer for name, buffer in model.named_buffers()}
            unset |= {name: b for name, b in buffers.items() if name not in saved and _is_unwritten(b)}
    return unset


def _is_unwritten(tensor: torch.Tensor) -> bool:
    """Torch counts each change in place, and `from_pretrained` marks what it has loaded."""
    if tensor.is_inference() or getattr(tensor, "_is_hf_initialized", False):
        return False
    return tensor._version == 0 and local_of(tensor)._version == 0
