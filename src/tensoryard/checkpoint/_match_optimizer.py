"""Matching an optimizer, which may be fresh and so have no tensors to fill yet."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from tensoryard.checkpoint._boxes import Shape
from tensoryard.checkpoint._match import SETTLED, Fit, Match
from tensoryard.checkpoint._objects import named_parameters
from tensoryard.checkpoint._shards import is_dtensor
from tensoryard.format import KeyPath, path_text

_MEMBERS = ("params", "param_names")  # Of a group. They describe this job's optimizer, and stay as they are.


def match_optimizer(match: Match, number: int, path: KeyPath, optimizer: Any, old: dict[str, Any]) -> None:
    index = match.index
    children = index.children(number)
    groups = index.children(children.get("param_groups", -2))
    lists = [index.children(group).get("params") for group in groups.values()]
    listed = all(entry and index.variants[entry][0][1] in ("value", "encoded") for entry in lists)
    if "state" not in children or not lists or not listed:
        match.fault(number, path, "it was not saved from an optimizer, or only dcp.load can load it")
        return
    named = named_parameters(optimizer, old, match.modules)
    in_full = named_parameters(optimizer, old, match.modules, in_full=True)
    new = match.new_items(number, index.variants[number][0], old, path, Fit.FREE, ("state", "param_groups"))
    new["param_groups"] = [dict(group) for group in old["param_groups"]]
    new["state"] = dict(old["state"])
    match.choose(children["param_groups"], (*path, "param_groups"))
    match.choose(children["state"], (*path, "state"))
    states = index.children(children["state"])
    everyones: set[Any] = set()
    for place, saved_group in groups.items():
        own, all_keys = _saved_keys(match, saved_group)
        everyones |= all_keys
        if place >= len(new["param_groups"]):
            continue
        group, group_path = new["param_groups"][place], (*path, "param_groups", place)
        if variant := match.choose(saved_group, group_path):
            _check_settings(match, saved_group, optimizer, group, group_path)
            group.update(match.new_items(saved_group, variant, group, group_path, Fit.FREE, _MEMBERS))
        by_name = any(type(key) is str for key in all_keys)
        for position, packed in enumerate(group["params"]):
            key, parameter = named[packed]
            if in_full[packed][0] in all_keys:  # The saved optimizer may have spanned more modules.
                key = in_full[packed][0]
            if type(key) is not str or not by_name:
                if len(own) != len(group["params"]):
                    cause = f"{len(own)} parameters were saved, not {len(group['params'])}"
                    match.fault(
                        saved_group, group_path, f"{cause}; put the module in the state to match by name"
                    )
                    break
                key = own[position]
            if key not in all_keys:
                match.missing.append(path_text((*group_path, "params", key)))
            elif key in states:
                state_path = (*path, "state", key)
                new["state"][packed] = _state(
                    match, states[key], parameter, old["state"].get(packed), state_path
                )
            else:
                new["state"].pop(packed, None)  # It had not been used yet.
    match.missing += [
        path_text((*path, "param_groups", n)) for n in range(len(groups), len(old["param_groups"]))
    ]
    for key in [key for key in states if key not in everyones]:  # State of the optimizer as a whole.
        new["state"][key] = match.value(states[key], old["state"].get(key), (*path, "state", key), Fit.FREE)
    match.late.insert(0, partial(_load, optimizer, new, named))  # Before schedulers, which may set its rates.


def _check_settings(match: Match, number: int, optimizer: Any, group: dict[str, Any], path: KeyPath) -> None:
    """The class is not stored, but its settings tell it. Switches do not, since torch adds new ones."""
    saved = match.index.children(number)
    lacking = [
        key
        for key in getattr(optimizer, "defaults", ())
        if key not in saved and not isinstance(group.get(key), bool | None)
    ]
    foreign = [key for key in saved if key not in group and key not in _MEMBERS]
    if lacking and foreign:
        match.fault(
            number,
            path,
            f"it was saved with {foreign} and without {lacking}, so by another kind of optimizer than "
            f"{type(optimizer).__name__}; use that kind, or leave the optimizer out and pass strict=False",
        )
    else:
        match.missing += [path_text((*path, key)) for key in lacking]


def _saved_keys(match: Match, group: int) -> tuple[list[Any], set[Any]]:
    """The keys of a saved group's parameters: this rank's list (or the first one's), and those of all."""
    children = match.index.children(group)
    lists: list[list[Any]] = []
    for name in _MEMBERS:
        if name in children:
            match.wanted[children[name]] = SETTLED
    for holders, kind, detail in match.index.variants[children["params"]]:
        keys = match.leaf(children["params"], kind, detail)
        lists.insert(0 if match.role in match.index.holders[holders] else len(lists), keys)
    return lists[0], {key for keys in lists for key in keys}


def _state(match: Match, number: int, parameter: torch.Tensor, old: Any, path: KeyPath) -> Any:
    if (variant := match.choose(number, path)) is None:
        return old
    targets = dict(old or {})
    for field, child in match.index.children(number).items():
        _, kind, detail = match.index.variants[child][0]
        if kind not in ("tensor", "moment") or field == "step":
            continue
        dtype, shape = match.index.dtypes[detail].in_torch, match.index.shapes[detail]
        if kind == "moment" and shape != parameter.shape and len(match.index.variants[child]) == 1:
            match.fault(
                child, (*path, field), f"{shape} was saved, but the parameter is {tuple(parameter.shape)}"
            )
        held = targets.get(field)
        if not (isinstance(held, torch.Tensor) and held.dtype == dtype and held.shape == shape):
            targets[field] = _laid_out_like(parameter, dtype, shape)
    return match.new_items(number, variant, targets, path, Fit.FREE)


def _laid_out_like(parameter: Any, dtype: torch.dtype, shape: Shape) -> torch.Tensor | None:
    """Room for a tensor of a parameter's state, on the parameter's device and sharded as that is."""
    if shape == parameter.shape:
        return torch.empty_like(parameter, dtype=dtype)
    is_factor = len(shape) == parameter.ndim and all(n in (1, m) for n, m in zip(shape, parameter.shape))
    if not (is_factor and is_dtensor(parameter)):
        return None
    # Adafactor's sums over rows and columns.
    from torch.distributed.tensor import Replicate, empty

    placements = [
        placement if shape[getattr(placement, "dim", 0)] > 1 else Replicate()
        for placement in parameter.placements
    ]
    return empty(shape, dtype=dtype, device_mesh=parameter.device_mesh, placements=placements)


def _load(optimizer: Any, state: dict[str, Any], named: dict[int, tuple[Any, torch.Tensor]]) -> None:
    optimizer.load_state_dict(state)
    # Torch casts all state to its parameter's dtype, which would round float32 moments of bfloat16 weights.
    for packed, (_, parameter) in named.items():
        for field, saved in state["state"].get(packed, {}).items():
            loaded = optimizer.state.get(parameter, {}).get(field)
            if field != "step" and isinstance(loaded, torch.Tensor) and loaded.dtype != saved.dtype:
                optimizer.state[parameter][field] = saved.to(loaded.device)
