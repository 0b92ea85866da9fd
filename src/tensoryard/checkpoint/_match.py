"""Matching a checkpoint with the state that it is loaded into. Changes are only prepared here."""

from __future__ import annotations

import copy
import enum
from collections import Counter
from collections.abc import Callable
from functools import partial
from operator import setitem
from typing import Any

import numpy as np
import torch

from tensoryard.checkpoint._flatten import array_as_tensor, can_share, is_array, is_plain
from tensoryard.checkpoint._index import Index, Variant
from tensoryard.checkpoint._kinds import GENERATORS, MAPPINGS, SEQUENCES, TENSORS
from tensoryard.checkpoint._objects import has_state, is_usual_optimizer, loads_by_copying, unwrapper
from tensoryard.checkpoint._reading import read_whole, same_values
from tensoryard.checkpoint._rebuild import Rebuilder
from tensoryard.checkpoint._shards import Shard, shard_of
from tensoryard.errors import SchemaError
from tensoryard.format import KeyPath, path_text

# How much of an entry a rank wants. It is unexpected if no rank wants it and its parent is only VISITED.
UNWANTED, VISITED, SETTLED = range(3)


class Fit(enum.Enum):
    """How closely the saved value must fit the one that is there."""

    EXACT = enum.auto()  # The caller's own containers, and modules.
    TENSORS = enum.auto()  # An object's state: it gets whatever keys it saved, but its tensors must fit.
    FREE = enum.auto()  # What is there only saves memory, if it happens to fit.


class Match(Rebuilder):
    def __init__(self, index: Index, rank: int, world_size: int, strict: bool, wrap: bool) -> None:
        super().__init__(index)
        self._rank, self._strict, self._wrap = rank, strict, wrap
        self._resized = world_size != index.world_size
        # The saved rank whose own values this one gets, if there is one.
        self.role = rank % index.world_size if wrap or not self._resized else None
        self.wanted = bytearray(len(index.variants))
        self.missing: list[str] = []
        self.per_rank: list[str] = []
        self.faults: list[str] = []
        self.modules: list[tuple[KeyPath, torch.nn.Module]] = []
        self.optimizers: list[tuple[int, KeyPath, Any, dict[str, Any]]] = []
        # Objects that need no tensors, with their new and old states. They go first, since they may refuse.
        self.early: list[tuple[Any, Any, Any]] = []
        self.late: list[Callable[[], Any]] = []  # The changes that follow the reads.
        self._filled: dict[tuple[Any, ...], tuple[int, KeyPath]] = {}

    def fault(self, number: int, path: KeyPath, cause: object) -> None:
        self.wanted[number] = SETTLED
        self.faults.append(f"{path_text(path) or 'the state'}: {cause}")

    def choose(self, number: int, path: KeyPath) -> Variant | None:
        """This rank's value of an entry, or None if what it has must stay."""
        variants, holders = self.index.variants[number], self.index.holders
        self.wanted[number] = VISITED
        if len(variants) == 1:
            return variants[0]
        self.wanted[number] = SETTLED
        self.per_rank.append(path_text(path))
        by_modulo = self._wrap or all(kind == "buffer" for _, kind, _ in variants)
        is_generator = all(kind in GENERATORS for _, kind, _ in variants)
        if by_modulo or is_generator or not self._resized:
            rank, savers = self._rank, self.index.holders_of(number)
            if by_modulo and (rank := rank % self.index.world_size) not in savers:
                rank = sorted(savers)[self._rank % len(savers)]
            if rank in savers:
                return next(variant for variant in variants if rank in holders[variant[0]])
            if is_generator:
                return None
        cause = f"each of {self.index.world_size} ranks" if self._resized else "other ranks"
        self.fault(
            number,
            path,
            f'{cause} saved its own value; pass per_rank="wrap" to take that of the rank modulo '
            f"{self.index.world_size}, or leave the key out and pass strict=False",
        )
        return None

    def value(self, number: int, target: Any, path: KeyPath, fit: Fit) -> Any:
        """What will stand in the place of `target`: itself wherever it can be filled."""
        variant = self.choose(number, path)
        return target if variant is None else self._value(number, variant, target, path, fit)

    def _value(self, number: int, variant: Variant, target: Any, path: KeyPath, fit: Fit) -> Any:
        _, kind, detail = variant
        if kind == "opaque":
            self.fault(number, path, "torch pickled it, so only dcp.load with our StorageReader can load it")
            return target
        if isinstance(target, torch.Tensor) or is_array(target):
            return self._tensor(number, variant, target, path, fit)
        if isinstance(target, torch.Generator):
            return self._generator(number, variant, target, path)
        if type(target) is not dict and has_state(target):
            return self._object(number, variant, target, path)
        if fit is Fit.EXACT:
            # An empty dict, like any plain value, only holds a place.
            has_keys = isinstance(target, dict) and (not path or (target and type(target) is not Counter))
            if kind in MAPPINGS and (has_keys or (isinstance(target, dict) and not is_plain(target))):
                return self._fill_keys(number, target, path)
            if not is_plain(target):
                if kind in SEQUENCES and isinstance(target, (list, tuple)):
                    return self._fill_places(number, detail, target, path)
                self.fault(number, path, f"{self._saved(variant)} was saved, not a {type(target).__name__}")
                return target
            fit = Fit.FREE
        if kind in MAPPINGS:
            return MAPPINGS[kind](self.new_items(number, variant, target, path, fit))
        if kind in SEQUENCES:
            children, old = self.index.children(number), target if isinstance(target, (list, tuple)) else ()
            return SEQUENCES[kind](
                self.value(
                    children[place], old[place] if place < len(old) else None, (*path, place), Fit.FREE
                )
                for place in range(detail)
            )
        return self.leaf(number, kind, detail)

    def _saved(self, variant: Variant) -> str:
        _, kind, detail = variant
        if kind in TENSORS:
            return f"{self.index.dtypes[detail].name} {self.index.shapes[detail]}"
        return f"a {kind}" if kind in (*MAPPINGS, *SEQUENCES, *GENERATORS) else "a plain value"

    def _fill_keys(self, number: int, target: Any, path: KeyPath) -> Any:
        children = self.index.children(number)
        for key, old in target.items():
            if (child := children.get(key)) is None:
                self.missing.append(path_text((*path, key)))
            elif (new := self.value(child, old, (*path, key), Fit.EXACT)) is not old:
                self.late.append(partial(setitem, target, key, new))
        return target

    def _fill_places(self, number: int, length: int, target: Any, path: KeyPath) -> Any:
        children, items = self.index.children(number), list(target)
        self.missing += [path_text((*path, place)) for place in range(length, len(items))]
        if self._strict and self.wanted[number] == SETTLED and length > len(items):
            self.fault(number, path, f"{length} items were saved, not {len(items)}")
        for place, old in enumerate(items[:length]):
            items[place] = self.value(children[place], old, (*path, place), Fit.EXACT)
        if all(new is old for new, old in zip(items, target)):
            return target
        if isinstance(target, tuple):
            return tuple(items)
        self.late.append(partial(setitem, target, slice(None), items))
        return target

    def new_items(
        self, number: int, variant: Variant, old: Any, path: KeyPath, fit: Fit, skip: Any = ()
    ) -> dict[Any, Any]:
        """The items of a saved dict: this rank's own, or else those that all saved or that `old` has."""
        old, savers = old if isinstance(old, dict) else {}, self.index.holders[variant[0]]
        if self._wrap:
            self.wanted[number] = SETTLED
        items, has_own = {}, self.role in savers
        for key, child in self.index.children(number).items():
            if key not in skip:
                holders = self.index.holders_of(child)
                if self.role in holders if has_own else key in old or holders is savers or holders >= savers:
                    items[key] = self.value(child, old.get(key), (*path, key), fit)
        return items

    def _tensor(self, number: int, variant: Variant, target: Any, path: KeyPath, fit: Fit) -> Any:
        _, kind, detail = variant
        is_numpy = isinstance(target, np.ndarray)
        if (is_numpy and not can_share(target)) or (fit is not Fit.EXACT and kind not in TENSORS):
            return self._value(number, variant, None, path, Fit.FREE)
        tensor = array_as_tensor(target) if is_numpy else target
        try:
            shard = shard_of(tensor)
            is_tensor, index = kind in TENSORS or kind in GENERATORS, self.index
            if not (
                is_tensor and shard.dtype is index.dtypes[detail] and shard.shape == index.shapes[detail]
            ):
                raise SchemaError(f"{self._saved(variant)} was saved, not {shard.dtype.name} {shard.shape}")
            fit = Fit.FREE if fit is Fit.TENSORS else fit  # An object can take a new tensor in its place.
            self._fill(detail, shard, path)
        except SchemaError as error:
            grows = fit is Fit.FREE or (fit is Fit.TENSORS and (tensor.numel() == 0 or not self._strict))
            if grows and type(tensor) is torch.Tensor:
                return self.leaf(number, kind, detail)
            self.fault(number, path, error)
        return target

    def _fill(self, stored: int, shard: Shard, path: KeyPath) -> None:
        if not shard.regions:
            return
        steps = shard.local.stride()
        if 0 in steps and any(step == 0 and size > 1 for step, size in zip(steps, shard.local.shape)):
            raise SchemaError("it is expanded, so its elements share memory; clone it")
        first, first_path = self._filled.setdefault(shard.identity(), (stored, path))
        if first_path is path:
            self.reads.add(stored, shard)
        elif first != stored and not same_values(self.index, first, stored, shard):
            raise SchemaError(f"it is tied to {path_text(first_path)}, but their saved values differ")

    def _generator(self, number: int, variant: Variant, target: torch.Generator, path: KeyPath) -> Any:
        _, kind, detail = variant
        if kind not in GENERATORS or self.index.shapes[detail] != target.get_state().shape:
            self.fault(
                number, path, f"{self._saved(variant)} was saved, not a {target.device.type} generator"
            )
        else:
            self.late.append(partial(target.set_state, read_whole(self.index, detail)))
        return target

    def _object(self, number: int, variant: Variant, target: Any, path: KeyPath) -> Any:
        old = target.state_dict()
        if isinstance(old, dict) and variant[1] not in MAPPINGS and type(old) is not Counter:
            self.fault(number, path, f"{self._saved(variant)} was saved, not a {type(target).__name__}")
        elif isinstance(target, torch.nn.Module):
            self.modules.append((path, target))
            self._module(number, target, old, path)
        elif is_usual_optimizer(target, old):
            self.optimizers.append((number, path, target, old))
        else:
            new = self._value(number, variant, old, path, Fit.TENSORS)
            if variant[1] in MAPPINGS and isinstance(old, dict):
                for key in [key for key in old if key not in new]:
                    self.missing.append(path_text((*path, key)))
                    new[key] = old[key]
            if is_plain(old) and is_plain(new):
                self.early.append((target, new, copy.deepcopy(old)))
            else:
                self.late.append(partial(target.load_state_dict, new))
        return target

    def _module(self, number: int, module: torch.nn.Module, state: dict[str, Any], path: KeyPath) -> None:
        unwrap, children = unwrapper(module), self.index.children(number)
        for key, old in state.items():
            if (child := children.get(name := unwrap(key))) is None:
                self.missing.append(path_text((*path, name)))
            else:
                is_extra = str(key).endswith("_extra_state") or not isinstance(old, torch.Tensor)
                state[key] = self.value(child, old, (*path, name), Fit.FREE if is_extra else Fit.EXACT)
        if not loads_by_copying(module, state):
            self.late.append(partial(module.load_state_dict, state))
