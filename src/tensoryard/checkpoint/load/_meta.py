"""Loading into a module on the meta device: its tensors get memory, and those that no file fills, values."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn

from tensoryard.checkpoint._initial import initial_values
from tensoryard.checkpoint._objects import unwrapper
from tensoryard.checkpoint._shards import is_dtensor, shard_of
from tensoryard.checkpoint.huggingface import unset_buffers
from tensoryard.errors import MismatchError

_MOST_NAMES = 8


class _Blank(NamedTuple):
    """A module's tensors whose memory holds nothing yet."""

    module: nn.Module
    tensors: dict[str, torch.Tensor]


class MetaTensors:
    """Each tensor stays the same object, so ties, optimizers and FSDP go on referring to it."""

    def __init__(self, device: torch.device | None, undo: ExitStack) -> None:
        self._device, self._undo = device, undo
        self._blanks: list[_Blank] = []

    def give_memory(self, module: nn.Module, state: dict[str, Any]) -> bool:
        """Return whether the module has changed, so that its `state` is out of date."""
        known = [*(value for value in state.values() if isinstance(value, torch.Tensor)), *module.buffers()]
        if not any(map(self._is_elsewhere, known)):
            if unset := unset_buffers(module, state):
                self._blanks.append(_Blank(module, unset))
            return False
        unwrap = unwrapper(module)
        tensors = {unwrap(name): t for name, t in chain(module.named_parameters(), module.named_buffers())}
        self._blanks.append(_Blank(module, {name: t for name, t in tensors.items() if t.is_meta}))
        device = self._device or _device_for(list(tensors.values()))
        for tensor in filter(self._is_elsewhere, tensors.values()):
            with torch.inference_mode(False), torch.no_grad():
                new = torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device)
                if isinstance(tensor, nn.Parameter):
                    new = nn.Parameter(new, tensor.requires_grad)
            _swap(tensor, new)
            self._undo.callback(_swap, tensor, new)
        for inner in module.modules():
            if isinstance(inner, nn.RNNBase):
                inner.flatten_parameters()  # As moving it does, for cuDNN.
        return True

    def _is_elsewhere(self, tensor: torch.Tensor) -> bool:
        return tensor.is_meta or (self._device is not None and tensor.device != self._device)

    def initialise(self, is_filled: Callable[[torch.Tensor], bool], seed: int) -> None:
        """Give the tensors that the load does not fill their first values, the same on every rank."""
        for module, tensors in self._blanks:
            wanted = {name: t for name, t in tensors.items() if t.numel() and not is_filled(t)}
            if not wanted:
                continue
            values = initial_values(module, wanted, seed)
            if unknown := [name for name in wanted if name not in values]:
                more = f" and {len(unknown) - _MOST_NAMES} more" if len(unknown) > _MOST_NAMES else ""
                raise MismatchError(
                    f"{', '.join(unknown[:_MOST_NAMES])}{more} would hold garbage: the checkpoint has no "
                    "values for them, and their modules cannot compute any; make those modules off the meta "
                    "device, or give them a reset_parameters() that sets their buffers"
                )
            for name, tensor in wanted.items():
                shard = shard_of(tensor)
                for offsets, sizes, _ in shard.regions:
                    box = tuple(slice(at, at + size) for at, size in zip(offsets, sizes))
                    shard.view(offsets, sizes).copy_(values[name][box])


def _swap(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Exchange their memory. `tensor` keeps its attributes and its hooks."""
    if hasattr(tensor, "__tensor_flatten__"):  # Its inner tensors are among its attributes.
        vars(other).update(vars(tensor) | vars(other))
        torch.utils.swap_tensors(tensor, other)
    else:  # swap_tensors refuses the tensors of an LSTM, which has weak references to them.
        torch._C._swap_tensor_impl(tensor, other)
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(tensor, name):
            setattr(tensor, name, hooks)  # Which hands them to autograd again.


def _device_for(tensors: list[torch.Tensor]) -> torch.device:
    """That of the module's mesh, or of its parameters that have memory, or else torch's default."""
    for tensor in tensors:
        if is_dtensor(tensor):
            return torch.device(tensor.device_mesh.device_type)  # type: ignore[attr-defined]
    placed = (tensor.device for tensor in tensors if isinstance(tensor, nn.Parameter) and not tensor.is_meta)
    default = torch.get_default_device()
    return next(placed, torch.device("cpu") if default.type == "meta" else default)
