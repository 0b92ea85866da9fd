"""Objects with a state, and names for modules' and optimizers' that do not depend on wrappers or order."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from tensoryard.checkpoint._containers import container_type
from tensoryard.checkpoint._generators import GENERATOR_BY_CLASS
from tensoryard.checkpoint._shards import is_array, shard_of
from tensoryard.errors import SchemaError
from tensoryard.format import MAX_DEPTH, KeyPath, path_text
from tensoryard.transfer import HostRows

_WRAPPER_ATTRIBUTES = ("_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module.")
_SCALARS = (int, float, str)
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def has_state(value: Any) -> bool:
    return (
        callable(getattr(value, "state_dict", None))
        and callable(getattr(value, "load_state_dict", None))
        and not isinstance(value, type)
    )


def is_generator(value: Any) -> bool:
    return isinstance(value, torch.Generator) or type(value) in GENERATOR_BY_CLASS


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether `value` is stored as one piece, since nothing inside it is ever loaded in place."""
    if type(value) in _SCALARS:
        return True
    if has_state(value) or container_type(value):
        return False
    if isinstance(value, (dict, list, tuple)):
        items = value.values() if isinstance(value, dict) else value
        return depth < MAX_DEPTH and all(
            type(item) in _SCALARS or is_plain(item, depth + 1) for item in items
        )
    return not (isinstance(value, torch.Tensor) or is_array(value) or is_generator(value))


def _without_attributes(name: str) -> str:
    name = "." + name
    for attribute in _WRAPPER_ATTRIBUTES:
        while "." + attribute in name:
            name = name.replace("." + attribute, ".")
    return name[1:]


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """Faster than named_children, and with those that occur twice."""
    return vars(module)["_modules"]


def inner_module(module: nn.Module) -> nn.Module:
    """The module inside DDP, torch.compile and activation checkpointing."""
    for name in ("module.",) if isinstance(module, _PARALLEL) else _WRAPPER_ATTRIBUTES:
        if (inner := children_of(module).get(name[:-1])) is not None:
            return inner_module(inner)
    return module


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


def host_rows_in(module: nn.Module) -> dict[str, torch.Tensor]:
    """The tables of the HostRows among its modules' attributes, which its `state_dict` leaves out."""
    tables: dict[str, torch.Tensor] = {}
    for path, inner in module.named_modules() if HostRows.has_instances else ():
        for attribute, value in vars(inner).items():
            found: Any = {attribute: value}
            if isinstance(value, (dict, list, tuple)):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                found = {f"{attribute}.{key}": item for key, item in items}
            for name, rows in found.items():
                if isinstance(rows, HostRows):
                    tables |= {f"{path}.{name}.{k}".lstrip("."): t for k, t in rows.state_dict().items()}
    return tables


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


def algorithm_of(optimizer: Any) -> str | None:
    """The name of torch's optimizer that it is or wraps. Others' may be any algorithm, so they have none."""
    if isinstance(inner := vars(optimizer).get("optimizer"), torch.optim.Optimizer):
        return algorithm_of(inner)
    cls = next(cls for cls in type(optimizer).__mro__ if cls.__module__.startswith("torch.optim."))
    if cls is torch.optim.Adam and optimizer.defaults.get("decoupled_weight_decay"):
        return "AdamW"
    return None if cls is torch.optim.Optimizer else cls.__name__


class NamedParameter(NamedTuple):
    parameter: torch.Tensor
    key: str | int  # What its state is stored under: its name, or else its number.
    full_name: str | None  # With its module's key path in front, as for an optimizer over several modules.
    in_module: bool  # False if its name comes from a dict of tensors, or from the optimizer.


class _Name(NamedTuple):
    path: KeyPath  # Of the module or the dict that has the parameter.
    name: str
    in_module: bool


class ParameterNames:
    """Collects the modules and the named tensors of a state, which give optimizers' parameters names."""

    def __init__(self) -> None:
        self.modules: list[tuple[KeyPath, nn.Module]] = []
        self.tensors: list[tuple[KeyPath, torch.Tensor]] = []

    def of(self, optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> dict[int, NamedParameter]:
        """The optimizer's parameters, by their numbers in its `state`."""
        numbered = {
            number: parameter
            for packed, group in zip(state["param_groups"], optimizer.param_groups)
            for number, parameter in zip(packed["params"], group["params"])
        }
        wanted = {id(parameter): parameter for parameter in numbered.values()}
        found: dict[int, _Name] = {}
        for path, module in self.modules:
            unwrap = unwrapper(module)
            for name, parameter in module.named_parameters():
                if id(parameter) in wanted:
                    found.setdefault(id(parameter), _Name(path, unwrap(name), True))
        if not found:
            found = self._in_dicts(wanted) or _in_optimizer(optimizer)
        elif len(found) < len(wanted):
            # These go by their full names, so that they do not change how the modules' are named.
            for key, (path, name, _) in self._in_dicts(wanted).items():
                found.setdefault(key, _Name((), path_text((*path, name)), False))
        spans_several = len({name.path for name in found.values() if name.in_module or name.path}) > 1
        named = {}
        for number, parameter in numbered.items():
            named[number] = NamedParameter(parameter, number, None, False)
            if id(parameter) in found:
                path, name, in_module = found[id(parameter)]
                full_name = path_text((*path, name))
                named[number] = NamedParameter(
                    parameter, full_name if spans_several else name, full_name, in_module
                )
        return named

    def _in_dicts(self, wanted: dict[int, torch.Tensor]) -> dict[int, _Name]:
        """A dict may hold the parameters themselves, or the detached ones of a state_dict."""
        by_memory = {_memory_of(parameter): key for key, parameter in wanted.items()}
        found: dict[int, _Name] = {}
        for path, tensor in self.tensors:
            key = id(tensor) if id(tensor) in wanted else by_memory.get(_memory_of(tensor))
            if key is not None and path and type(path[-1]) is str:
                found.setdefault(key, _Name(path[:-1], path[-1], False))
        return found


def _memory_of(tensor: torch.Tensor) -> object:
    """Equal for a parameter and its detached twin."""
    with suppress(SchemaError):
        if (shard := shard_of(tensor)).regions:
            return shard.identity()
    return id(tensor)


def _in_optimizer(optimizer: torch.optim.Optimizer) -> dict[int, _Name]:
    """The names of an optimizer that was made from `named_parameters()`, if no two are the same."""
    found = {
        id(parameter): _Name((), _without_attributes(name), False)
        for group in optimizer.param_groups
        for parameter, name in zip(group["params"], group.get("param_names", ()))
    }
    return found if len(set(found.values())) == len(found) else {}
