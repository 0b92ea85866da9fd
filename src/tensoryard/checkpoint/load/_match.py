"""Matching a checkpoint with the state that it is loaded into. Changes are only prepared here."""

from __future__ import annotations

import copy
import enum
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial
from operator import setitem
from typing import Any, NamedTuple

import torch

from tensoryard.checkpoint._index import Index
from tensoryard.checkpoint._layout import GENERATORS, MAPPINGS, ROOT, SEQUENCES, TENSORS, Variant
from tensoryard.checkpoint._objects import (
    has_state,
    is_plain,
    is_usual_optimizer,
    loads_by_copying,
    unwrapper,
)
from tensoryard.checkpoint._shards import Shard, array_as_tensor, can_share, is_array, shard_of
from tensoryard.checkpoint.load._choice import RankChoice
from tensoryard.checkpoint.load._reads import read_tensor, same_values
from tensoryard.checkpoint.load._rebuild import Rebuilder
from tensoryard.errors import MismatchError, SchemaError
from tensoryard.format import KeyPath, path_text

# What a rank did with an entry. One that no rank has used is unexpected, unless its parent is SETTLED.
UNUSED, VISITED, SETTLED = range(3)


class Fit(enum.Enum):
    """How closely the saved value must fit the one that is there."""

    EXACT = enum.auto()  # The caller's own containers, and modules.
    TENSORS = enum.auto()  # An object's state: it gets whatever keys it saved, but its tensors must fit.
    FREE = enum.auto()  # What is there only saves memory, if it happens to fit.


@dataclass(slots=True)
class Saved:
    """An entry, and this rank's value of it."""

    number: int
    variant: Variant


class ObjectChange(NamedTuple):
    target: Any
    new_state: Any
    old_state: Any


class PendingOptimizer(NamedTuple):
    saved: Saved
    optimizer: torch.optim.Optimizer
    state: dict[str, Any]


class Match(Rebuilder):
    """Walks the state and the layout side by side.

    Each step returns what will stand in the place of its `target`: the target itself wherever it can be
    filled. A MismatchError in a step becomes one line of `faults`, and the walk goes on.
    """

    def __init__(self, index: Index, choice: RankChoice, strict: bool) -> None:
        super().__init__(index)
        self.choice, self.strict = choice, strict
        self.usage = bytearray(len(self.layout.entries))
        self.missing: list[str] = []
        self.per_rank: list[str] = []
        self.faults: list[str] = []
        self.modules: list[tuple[KeyPath, torch.nn.Module]] = []
        self.optimizers: list[PendingOptimizer] = []  # Matched last, since their modules may follow them.
        self.before_reads: list[ObjectChange] = []  # Objects without tensors go first, since they may refuse.
        self.after_reads: list[Callable[[], Any]] = []
        self._filled: dict[tuple[Any, ...], tuple[int, int]] = {}  # By memory: the stored tensor, its entry.

    def state(self, state: Any) -> None:
        """Match the whole state, which has no container to be replaced in."""
        new = self.value(ROOT, state, Fit.EXACT)
        if new is state:
            return
        if isinstance(state, list) and isinstance(new, list):
            self.after_reads.append(partial(setitem, state, slice(None), new))
        elif isinstance(state, dict) and isinstance(new, dict):
            self.after_reads += [state.clear, partial(state.update, new)]
        else:
            self.fault(ROOT, f"a {type(new).__name__} cannot be put into a {type(state).__name__} in place")

    def name(self, number: int, *keys: Any) -> str:
        return path_text((*self.layout.path(number), *keys))

    def fault(self, number: int, cause: object) -> None:
        self.usage[number] = SETTLED
        self.faults.append(f"{self.name(number) or 'the state'}: {cause}")

    def choose(self, number: int) -> Saved | None:
        """This rank's value of an entry, or None if what it has must stay."""
        variants = self.layout.variants(number)
        if len(variants) == 1:
            self.usage[number] = VISITED
            return Saved(number, variants[0])
        self.usage[number] = SETTLED
        self.per_rank.append(self.name(number))
        try:
            variant = self.choice.variant(number)
        except MismatchError as error:
            self.fault(number, error)
            return None
        return variant and Saved(number, variant)

    def value(self, number: int, target: Any, fit: Fit) -> Any:
        saved = self.choose(number)
        try:
            return target if saved is None else self._value(saved, target, fit)
        except _Misfit as error:
            self.fault(number, error)
            return target

    def _value(self, saved: Saved, target: Any, fit: Fit) -> Any:
        if saved.variant.kind == "opaque":
            raise _Misfit("torch pickled it, so only dcp.load with our StorageReader can load it")
        if isinstance(target, torch.Tensor) or is_array(target):
            return self._tensor(saved, target, fit)
        if isinstance(target, torch.Generator):
            return self._generator(saved, target)
        if type(target) is not dict and has_state(target):
            return self._object(saved, target)
        if fit is not Fit.EXACT:
            return self._rebuild(saved, target, fit)
        if saved.variant.kind in MAPPINGS and _names_its_keys(target, saved.number == ROOT):
            return self._fill_dict(saved, target)
        if is_plain(target):  # It only holds a place.
            return self._rebuild(saved, target, Fit.FREE)
        if saved.variant.kind in SEQUENCES and isinstance(target, (list, tuple)):
            return self._fill_sequence(saved, target)
        raise self._misfit(saved, f"a {type(target).__name__}")

    def _misfit(self, saved: Saved, wanted: str) -> _Misfit:
        kind = saved.variant.kind
        if kind in TENSORS:
            return _Misfit(f"{self.layout.tensors[saved.variant.detail]} was saved, not {wanted}")
        found = kind if kind in (*MAPPINGS, *SEQUENCES, *GENERATORS) else "plain value"
        return _Misfit(f"a {found} was saved, not {wanted}")

    def _fill_dict(self, saved: Saved, target: dict[Any, Any]) -> Any:
        children = self.layout.children(saved.number)
        for key, old in target.items():
            if key not in children:
                self.missing.append(self.name(saved.number, key))
            elif (new := self.value(children[key], old, Fit.EXACT)) is not old:
                self.after_reads.append(partial(setitem, target, key, new))
        return target

    def _fill_sequence(self, saved: Saved, target: list[Any] | tuple[Any, ...]) -> Any:
        children, length, items = self.layout.children(saved.number), saved.variant.detail, list(target)
        self.missing += [self.name(saved.number, place) for place in range(length, len(items))]
        # The spare items of a SETTLED list would not show up as unexpected.
        if self.strict and self.usage[saved.number] == SETTLED and length > len(items):
            self.fault(saved.number, f"{length} items were saved, not {len(items)}")
        for place, old in enumerate(items[:length]):
            items[place] = self.value(children[place], old, Fit.EXACT)
        if all(new is old for new, old in zip(items, target)):
            return target
        if isinstance(target, tuple):
            return tuple(items)
        self.after_reads.append(partial(setitem, target, slice(None), items))
        return target

    def _rebuild(self, saved: Saved, old: Any, fit: Fit) -> Any:
        """A new value as it was saved, which uses the tensors and objects inside `old` where they fit."""
        kind = saved.variant.kind
        if kind in MAPPINGS:
            return MAPPINGS[kind](self.items(saved, old, fit))
        if kind in SEQUENCES:
            children = self.layout.children(saved.number)
            old = dict(enumerate(old)) if isinstance(old, (list, tuple)) else {}
            places = range(saved.variant.detail)
            return SEQUENCES[kind]([self.value(children[n], old.get(n), Fit.FREE) for n in places])
        return self.leaf(saved.number, saved.variant)

    def items(self, saved: Saved, old: Any, fit: Fit, skip: Container[Any] = ()) -> dict[Any, Any]:
        """This rank's items of a saved dict."""
        old = old if isinstance(old, dict) else {}
        if self.choice.wrap:
            self.usage[saved.number] = SETTLED
        return {
            key: self.value(child, old.get(key), fit)
            for key, child in self.layout.children(saved.number).items()
            if key not in skip and self.choice.takes(child, saved.variant, key in old)
        }

    def _tensor(self, saved: Saved, target: Any, fit: Fit) -> Any:
        is_numpy, kind = not isinstance(target, torch.Tensor), saved.variant.kind
        if (is_numpy and not can_share(target)) or (fit is not Fit.EXACT and kind not in TENSORS):
            return self._rebuild(saved, None, Fit.FREE)
        tensor = array_as_tensor(target) if is_numpy else target
        # Only an object's state may get a new tensor in the place of one that cannot be filled.
        replaceable = fit is not Fit.EXACT and type(tensor) is torch.Tensor
        try:
            shard = self._fitting_shard(saved, tensor)
        except _Misfit:
            if replaceable and (fit is Fit.FREE or tensor.numel() == 0 or not self.strict):
                return self.leaf(saved.number, saved.variant)
            raise
        try:
            self._fill(saved, shard)
        except _Misfit:
            if replaceable:
                return self.leaf(saved.number, saved.variant)
            raise
        return target

    def _fitting_shard(self, saved: Saved, tensor: torch.Tensor) -> Shard:
        try:
            shard = shard_of(tensor)
        except SchemaError as error:
            raise _Misfit(error) from None
        is_tensor = saved.variant.kind in TENSORS or saved.variant.kind in GENERATORS
        if not is_tensor or self.layout.tensors[saved.variant.detail] != (shard.dtype, shard.shape):
            raise self._misfit(saved, f"{shard.dtype.name} {shard.shape}")
        return shard

    def _fill(self, saved: Saved, shard: Shard) -> None:
        if not shard.regions:
            return
        if shard.is_expanded():
            raise _Misfit("it is expanded, so its elements share memory; clone it")
        stored = saved.variant.detail
        first, first_entry = self._filled.setdefault(shard.identity(), (stored, saved.number))
        if first_entry == saved.number:
            self.reads.add(stored, shard)
        elif first != stored and not same_values(self.index, first, stored, shard):
            raise _Misfit(f"it is tied to {self.name(first_entry)}, but their saved values differ")

    def _generator(self, saved: Saved, target: torch.Generator) -> Any:
        kind, stored = saved.variant.kind, saved.variant.detail
        if kind not in GENERATORS or self.layout.tensors[stored].shape != target.get_state().shape:
            raise self._misfit(saved, f"a {target.device.type} generator")
        self.after_reads.append(partial(target.set_state, read_tensor(self.index, stored)))
        return target

    def _object(self, saved: Saved, target: Any) -> Any:
        old, is_mapping = target.state_dict(), saved.variant.kind in MAPPINGS
        if isinstance(old, dict) and not is_mapping and type(old) is not Counter:
            raise self._misfit(saved, f"a {type(target).__name__}")
        if isinstance(target, torch.nn.Module):
            self._module(saved, target, old)
        elif is_usual_optimizer(target, old):
            self.optimizers.append(PendingOptimizer(saved, target, old))
        else:
            new = self._value(saved, old, Fit.TENSORS)
            if is_mapping and isinstance(old, dict):
                unsaved = {key: item for key, item in old.items() if key not in new}
                self.missing += [self.name(saved.number, key) for key in unsaved]
                for key, item in unsaved.items():
                    new[key] = item
            if is_plain(old) and is_plain(new):
                self.before_reads.append(ObjectChange(target, new, copy.deepcopy(old)))
            else:
                self.after_reads.append(partial(target.load_state_dict, new))
        return target

    def _module(self, saved: Saved, module: torch.nn.Module, state: dict[str, Any]) -> None:
        self.modules.append((self.layout.path(saved.number), module))
        unwrap, children = unwrapper(module), self.layout.children(saved.number)
        for key, old in state.items():
            if (name := unwrap(key)) not in children:
                self.missing.append(self.name(saved.number, name))
            else:
                is_extra = str(key).endswith("_extra_state") or not isinstance(old, torch.Tensor)
                state[key] = self.value(children[name], old, Fit.FREE if is_extra else Fit.EXACT)
        if not loads_by_copying(module, state):
            self.after_reads.append(partial(module.load_state_dict, state))


class _Misfit(Exception):
    """A saved value does not fit its target."""


def _names_its_keys(target: Any, is_root: bool) -> bool:
    """Whether a dict is filled key by key. An empty one, or a plain Counter, gets the saved keys."""
    if not isinstance(target, dict):
        return False
    return is_root or (bool(target) and not (type(target) is Counter and is_plain(target)))
