"""The values that a module's own code gives a tensor at first, for those that no file holds."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn

from tensoryard.checkpoint._twins import on_meta, twin_of
from tensoryard.checkpoint.huggingface import initialise

_BUFFER_METHODS = ("init_non_persistent_buffers", "reset_parameters")  # timm's, and FSDP's convention.


def initial_values(module: nn.Module, wanted: dict[str, torch.Tensor], seed: int) -> dict[str, torch.Tensor]:
    """Whole tensors on the CPU, by name, for those of `wanted` that the module can compute.

    Its code runs on a twin whose other tensors are on the meta device, so it cannot change what is loaded.
    """
    wanted_ids = set(map(id, wanted.values()))
    twin = twin_of(module, lambda tensor: _unset(tensor) if id(tensor) in wanted_ids else on_meta(tensor))
    blanks = {name: (tensor := _at(twin, name), tensor._version) for name in wanted}

    def computed() -> Iterator[tuple[str, torch.Tensor]]:
        for name, (blank, version) in blanks.items():
            tensor = _at(twin, name)
            if tensor.is_meta or tensor.shape != blank.shape:
                continue
            if tensor.is_floating_point():
                is_set = not tensor.isnan().any()
            else:
                is_set = tensor is not blank or tensor._version > version
            if is_set:
                yield name, tensor.detach()

    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        initialise(twin, list(wanted))
        # Not for parameters: a model often initialises its layers otherwise than they would themselves.
        done = dict(computed())
        buffers = [name for name in wanted if name not in done and not isinstance(wanted[name], nn.Parameter)]
        for owner in dict.fromkeys(twin.get_submodule(name.rpartition(".")[0]) for name in buffers):
            if method := next((name for name in _BUFFER_METHODS if hasattr(owner, name)), None):
                getattr(owner, method)()
    return {name: values for name, values in computed() if name in done or name in buffers}


def _unset(tensor: torch.Tensor) -> torch.Tensor:
    """Room whose values show whether it was written."""
    filling = torch.nan if tensor.is_floating_point() else 0
    with torch.inference_mode(False):
        return torch.full(tensor.shape, filling, dtype=tensor.dtype, device="cpu")


def _at(module: nn.Module, name: str) -> torch.Tensor:
    owner, _, attribute = name.rpartition(".")
    return getattr(module.get_submodule(owner), attribute)
