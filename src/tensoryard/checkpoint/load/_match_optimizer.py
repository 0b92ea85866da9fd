"""Matching an optimizer, which may be fresh and so have no tensors to fill yet."""

from __future__ import annotations

import json
from functools import partial
from typing import Any

import torch

from tensoryard.checkpoint._layout import SUBCLASS, TensorType
from tensoryard.checkpoint._objects import NamedParameter, algorithm_of
from tensoryard.checkpoint._shards import is_dtensor
from tensoryard.checkpoint._subclasses import is_subclass, new_subclass
from tensoryard.checkpoint.load._findings import SETTLED, Fit
from tensoryard.checkpoint.load._match import Match, PendingOptimizer
from tensoryard.errors import SchemaError
from tensoryard.format import path_text

_OTHER_KIND = "use that kind, or start this one afresh: take it out of the state, and rename its key to None"
_MEMBERS = ("params", "param_names")  # Of a group. They describe this job's optimizer, and stay as they are.


class OptimizerMatch:
    """Prepares the state_dict that an optimizer will get."""

    def __init__(self, match: Match, pending: PendingOptimizer) -> None:
        self._match, self._layout = match, match.layout
        self._saved, self._optimizer, self._old = pending
        self._named = match.names.of(self._optimizer, self._old)
        self._new_states = dict(self._old["state"])

    def run(self) -> None:
        match, old, children = self._match, self._old, self._layout.children(self._saved.number)
        groups = self._layout.children(children["param_groups"]) if "param_groups" in children else {}
        if "state" not in children or not groups or not all(map(self._lists_parameters, groups.values())):
            match.fault(
                self._saved.number, "it was not saved from an optimizer, or only dcp.load can load it"
            )
            return
        saved_kind, kind = self._saved_algorithm(groups[0]), algorithm_of(self._optimizer)
        if saved_kind and kind and saved_kind != kind:
            match.fault(self._saved.number, f"it was saved by {saved_kind}, not {kind}; {_OTHER_KIND}")
            return
        if any(torch.nn.parameter.is_lazy(named.parameter) for named in self._named.values()):
            match.fault(self._saved.number, "it has a lazy module's parameters; run the module once first")
            return
        new = match.items(self._saved, old, Fit.FREE, skip=("state", "param_groups"))
        new |= {"param_groups": [dict(group) for group in old["param_groups"]], "state": self._new_states}
        match.choose(children["param_groups"])
        match.choose(children["state"])
        states = self._layout.children(children["state"])
        parameter_keys: set[Any] = set()
        for place, number in groups.items():
            own_keys, all_keys = self._saved_keys(number)
            parameter_keys |= all_keys
            if place < len(old["param_groups"]):
                self._settings(number, new["param_groups"][place])
                self._parameters(number, old["param_groups"][place]["params"], own_keys, all_keys, states)
        unsaved = range(len(groups), len(old["param_groups"]))
        match.missing += [match.name(children["param_groups"], place) for place in unsaved]
        for key, number in states.items():
            if key not in parameter_keys:  # State of the optimizer as a whole.
                self._new_states[key] = match.value(number, old["state"].get(key), Fit.FREE)
        match.after_reads.insert(0, partial(self._load, new))  # Before schedulers, which may set its rates.

    def _saved_algorithm(self, group: int) -> str | None:
        """Where its name was not stored, a setting still tells Adam from AdamW."""
        if description := self._layout.description(self._saved.number):
            return json.loads(description)["algorithm"]
        settings = self._layout.children(group)
        if not settings.keys() >= {"amsgrad", "decoupled_weight_decay"}:
            return None
        return "AdamW" if self._layout.variants(settings["decoupled_weight_decay"])[0].detail else "Adam"

    def _lists_parameters(self, group: int) -> bool:
        entry = self._layout.children(group).get("params")
        return entry is not None and self._layout.variants(entry)[0].kind in ("value", "encoded")

    def _saved_keys(self, group: int) -> tuple[list[Any], set[Any]]:
        """The keys of a saved group's parameters: this rank's list (or the first one's), and those of all."""
        children = self._layout.children(group)
        for name in children.keys() & _MEMBERS:
            self._match.usage[children[name]] = SETTLED
        variants = self._layout.variants(children["params"])
        lists = [[*map(self._renamed, self._match.leaf(children["params"], v))] for v in variants]
        own = [keys for keys, v in zip(lists, variants) if self._match.choice.saved_rank in v.holders]
        return (own or lists)[0], {key for keys in lists for key in keys}

    def _renamed(self, key: Any) -> Any:
        """A parameter's key, once `rename` has moved its state."""
        if type(key) is not str or self._match.options.rename is None:
            return key
        depth = len(self._layout.path(self._match.index.root))
        prefix = path_text((*self._layout.path(self._saved.number)[depth:], "state", ""))
        new = self._match.options.new_name(prefix + key) or ""
        return new.removeprefix(prefix) if new.startswith(prefix) else key

    def _settings(self, number: int, group: dict[str, Any]) -> None:
        """They tell kinds apart that are not torch's. Switches do not, since torch adds new ones."""
        if (saved := self._match.choose(number)) is None:
            return
        saved_keys, defaults = self._layout.children(number), getattr(self._optimizer, "defaults", ())
        lacking = [k for k in defaults if k not in saved_keys and not isinstance(group.get(k), bool | None)]
        foreign = [key for key in saved_keys if key not in group and key not in _MEMBERS]
        if lacking and foreign:
            self._match.fault(
                number,
                f"it was saved with {foreign} and without {lacking}, so by another kind of optimizer than "
                f"{type(self._optimizer).__name__}; {_OTHER_KIND}",
            )
        else:
            self._match.missing += [self._match.name(number, key) for key in lacking]
        group.update(self._match.items(saved, group, Fit.FREE, skip=_MEMBERS))

    def _parameters(
        self, group: int, members: list[int], own_keys: list[Any], all_keys: set[Any], states: dict[Any, int]
    ) -> None:
        """Find the saved state of each of a group's parameters: by its name, or else by its position."""
        ours = [self._named[member] for member in members]
        # Names that no module gave count only if the saved ones are of their kind.
        comparable = any(
            n.in_module or n.full_name in all_keys or (n.full_name and n.key in all_keys) for n in ours
        )
        by_name = comparable and any(type(key) is str for key in all_keys)
        for position, (member, named) in enumerate(zip(members, ours)):
            # The saved optimizer may have spanned more modules than this one.
            key = named.full_name if named.full_name in all_keys else named.key
            is_unnamed = (
                not named.in_module and key not in all_keys and member in all_keys
            )  # When it was saved.
            if type(key) is not str or not by_name or is_unnamed:
                if len(own_keys) != len(members):
                    cause = f"{len(own_keys)} parameters were saved, not {len(members)}"
                    self._match.fault(group, f"{cause}; put the module in the state to match by name")
                    return
                key = own_keys[position]
            if key not in all_keys:
                self._match.missing.append(self._match.name(group, "params", key))
            elif key in states and not self._is_others(states[key], named):
                self._new_states[member] = self._state(states[key], named, self._old["state"].get(member))
            else:
                self._new_states.pop(member, None)  # It had not been used yet, or not by this rank.

    def _is_others(self, state: int, named: NamedParameter) -> bool:
        """FSDP1 leaves a rank an empty tensor for each parameter that only other ranks hold."""
        return named.parameter.numel() == 0 and self._match.choice.saved_rank not in self._layout.holders(
            state
        )

    def _state(self, number: int, named: NamedParameter, old: Any) -> Any:
        if (saved := self._match.choose(number)) is None:
            return old
        targets, parameter = dict(old or {}), named.parameter
        for field, child in self._layout.children(number).items():
            first, *others = self._layout.variants(child)
            if first.kind == SUBCLASS and not is_subclass(targets.get(field)):
                targets[field] = self._subclass_like(parameter, child)
            if first.kind not in ("tensor", "moment") or field == "step":
                continue
            stored, held = self._layout.tensors[first.detail], targets.get(field)
            if first.kind == "moment" and stored.shape != parameter.shape and not others:
                cause = f"{stored.shape} was saved, but the parameter is {tuple(parameter.shape)}"
                self._match.fault(child, cause)
            wanted = stored.dtype.in_torch, stored.shape
            if not isinstance(held, torch.Tensor) or (held.dtype, held.shape) != wanted:
                targets[field] = _laid_out_like(parameter, stored)
        return self._match.items(saved, targets, Fit.FREE)

    def _subclass_like(self, parameter: torch.Tensor, number: int) -> torch.Tensor | None:
        """Room for a quantized moment."""
        if (saved := self._match.choose(number)) is None:
            return None
        inner = {}
        for name, child in self._layout.children(number).items():
            if (part := self._match.choose(child)) is None or part.variant.kind != "tensor":
                self._match.fault(
                    number, "its inner tensors cannot be made; let the optimizer take a step first"
                )
                return None
            dtype, shape = self._layout.tensors[part.variant.detail]
            inner[name] = torch.empty(shape, dtype=dtype.in_torch, device=parameter.device)
        try:
            return new_subclass(saved.variant.detail, inner, parameter)
        except SchemaError as error:
            self._match.fault(number, error)
            return None

    def _load(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state)
        if self._match.options.cast:
            return
        # Torch casts all state to its parameter's dtype, which rounds float32 moments of bfloat16 weights.
        for member, named in self._named.items():
            for field, saved in state["state"].get(member, {}).items():
                loaded = self._optimizer.state.get(named.parameter, {}).get(field)
                if field != "step" and isinstance(loaded, torch.Tensor) and loaded.dtype != saved.dtype:
                    self._optimizer.state[named.parameter][field] = saved.to(loaded.device)


def _laid_out_like(parameter: Any, stored: TensorType) -> torch.Tensor | None:
    """Room for a tensor of a parameter's state, on the parameter's device and sharded as that is."""
    dtype, shape = stored.dtype.in_torch, stored.shape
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
