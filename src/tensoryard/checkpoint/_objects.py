"""Objects with a state, and names for modules' and optimizers' that do not depend on wrappers or order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from tensoryard.checkpoint._shards import is_array
from tensoryard.format import MAX_DEPTH, KeyPath, path_text

_WRAPPER_ATTRIBUTES = ("_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module.")
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def has_state(value: Any) -> bool:
    return (
        callable(getattr(value, "state_dict", None))
        and callable(getattr(value, "load_state_dict", None))
        and not isinstance(value, type)
    )


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether nothing inside `value` is a tensor, an array, a generator or an object with a state."""
    if isinstance(value, (dict, list, tuple)) and not has_state(value):
        items = value.values() if isinstance(value, dict) else value
        return depth < MAX_DEPTH and all(
            type(item) in (int, float, str) or is_plain(item, depth + 1) for item in items
        )
    return not (isinstance(value, (torch.Tensor, torch.Generator)) or is_array(value) or has_state(value))


def _without_attributes(name: str) -> str:
    name = "." + name
    for attribute in _WRAPPER_ATTRIBUTES:
        while "." + attribute in name:
            name = name.replace("." + attribute, ".")
    return name[1:]


def unwrapper(module: nn.Module) -> Callable[[Any], Any]:
    """From a name in `module` to what it would be without DDP, torch.compile or activation checkpointing."""
    parallel = [
        _without_attributes(f"{name}." if name else "")
        for name, inner in module.named_modules(remove_duplicate=False)
        if isinstance(inner, _PARALLEL)
    ]

    def unwrap(name: Any) -> Any:
        if type(name) is not str:
            return name
        name = _without_attributes(name) if "_mod" in name else name
        for prefix in reversed(parallel):  # Innermost first, since their prefixes hold the outer ones'.
            if name.startswith(prefix + "module."):
                name = prefix + name[len(prefix + "module.") :]
        return name

    return unwrap


def loads_by_copying(module: nn.Module, state: dict[str, Any]) -> bool:
    """Whether load_state_dict, whose time is quadratic, would only copy `state`'s tensors onto themselves."""
    return all(isinstance(value, torch.Tensor) for value in state.values()) and not any(
        inner._load_state_dict_pre_hooks
        or inner._load_state_dict_post_hooks
        or inner._state_dict_hooks
        or any(
            getattr(type(inner), method) is not getattr(nn.Module, method)
            for method in ("state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict")
        )
        or type(inner).set_extra_state is not nn.Module.set_extra_state
        for inner in module.modules()
    )


def is_usual_optimizer(value: Any, state: Any) -> bool:
    return (
        isinstance(value, torch.optim.Optimizer)
        and isinstance(state, dict)
        and isinstance(state.get("state"), dict)
        and [len(group["params"]) for group in state.get("param_groups", ())]
        == [len(group["params"]) for group in value.param_groups]
    )


class NamedParameter(NamedTuple):
    parameter: torch.Tensor
    key: str | int  # What its state is stored under: its name, or else its number.
    full_name: str | None  # With its module's key path in front, as for an optimizer over several modules.


def named_parameters(
    optimizer: torch.optim.Optimizer, state: dict[str, Any], modules: Sequence[tuple[KeyPath, nn.Module]]
) -> dict[int, NamedParameter]:
    """The optimizer's parameters, by their numbers in its `state`."""
    numbered = {
        number: parameter
        for packed, group in zip(state["param_groups"], optimizer.param_groups)
        for number, parameter in zip(packed["params"], group["params"])
    }
    wanted = set(map(id, numbered.values()))
    found: dict[int, tuple[KeyPath, str]] = {}
    for path, module in modules:
        unwrap = unwrapper(module)
        for name, parameter in module.named_parameters():
            if id(parameter) in wanted:
                found.setdefault(id(parameter), (path, unwrap(name)))
    spans_several = len({path for path, _ in found.values()}) > 1
    named = {}
    for number, parameter in numbered.items():
        named[number] = NamedParameter(parameter, number, None)
        if id(parameter) in found:
            path, name = found[id(parameter)]
            full_name = path_text((*path, name))
            named[number] = NamedParameter(parameter, full_name if spans_several else name, full_name)
    return named
