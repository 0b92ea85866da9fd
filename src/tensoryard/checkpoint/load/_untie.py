"""Weights that a model's configuration ties and its file holds apart, as Flan-T5's does."""

from __future__ import annotations

import gc
from contextlib import ExitStack

import torch
from torch import nn

from tensoryard.checkpoint._shards import shard_of
from tensoryard.checkpoint.huggingface import Translation
from tensoryard.checkpoint.load._reads import same_values


def untie(model: nn.Module, translation: Translation, undo: ExitStack) -> None:
    """Give each such weight a parameter of its own, as `from_pretrained` does.

    Shards and optimizers refer to the tied parameter, and would not train a new one. There the tie stays, and
    the load is refused.
    """
    index, layout = translation.index, translation.index.layout
    stored = {name: layout.entries[n].variants[0].detail for name, n in layout.children(index.root).items()}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, source in translation.tied.items():
        tied = parameters.get(name)
        if type(tied) is not nn.Parameter or tied is not parameters.get(source):
            continue
        if not {name, source} <= stored.keys() or layout.tensors[stored[name]][1] != tied.shape:
            continue
        if same_values(index, stored[name], stored[source], shard_of(torch.empty_like(tied, device="cpu"))):
            continue
        if not _is_optimised(tied):
            owner, _, attribute = name.rpartition(".")
            module = model.get_submodule(owner)
            module.register_parameter(attribute, nn.Parameter(tied.detach().clone(), tied.requires_grad))
            undo.callback(module.register_parameter, attribute, tied)


def _is_optimised(parameter: nn.Parameter) -> bool:
    optimizers = (each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer))
    groups = (group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ()))
    return any(each is parameter for group in groups for each in group["params"])
