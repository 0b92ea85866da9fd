"""A module without its wrappers, shards and memory, for libraries' code that expects a plain one."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn

from tensoryard.checkpoint._objects import children_of, inner_module


def own_class(module: nn.Module) -> type:
    """`fully_shard` and `replicate` give a module a class of their own making."""
    return next(cls for cls in type(module).__mro__ if not cls.__module__.startswith("torch.distributed."))


def on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def twin_of(module: nn.Module, stand_in: Callable[[torch.Tensor], torch.Tensor] = on_meta) -> nn.Module:
    """Each module of the tree is a shallow copy, with a stand-in for each of its tensors. Ties are kept."""
    made: dict[int, torch.Tensor] = {}

    def twin_tensor(tensor: torch.Tensor | None) -> torch.Tensor | None:
        if tensor is not None and id(tensor) not in made:
            new = stand_in(tensor)
            is_parameter = isinstance(tensor, nn.Parameter)
            made[id(tensor)] = nn.Parameter(new, tensor.requires_grad) if is_parameter else new
        return made.get(id(tensor))

    def twin_module(original: nn.Module) -> nn.Module:
        original = inner_module(original)
        children = children_of(original)
        twin: nn.Module = object.__new__(own_class(original))
        vars(twin).update(
            vars(original),
            _parameters={name: twin_tensor(tensor) for name, tensor in original._parameters.items()},
            _buffers={name: twin_tensor(tensor) for name, tensor in original._buffers.items()},
            _modules={
                name: None if child is None else twin_module(child) for name, child in children.items()
            },
            _non_persistent_buffers_set=set(original._non_persistent_buffers_set),
            _state_dict_pre_hooks={},  # FSDP's would reshard the original.
        )
        return twin

    return twin_module(module)
