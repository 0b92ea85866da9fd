"""Matching a checkpoint with the state that it is loaded into. Changes are only prepared here."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Container
from functools import partial
from operator import setitem
from typing import Any, NamedTuple

import torch

from tensoryard.checkpoint._containers import ContainerType, container_type
from tensoryard.checkpoint._layout import MAPPINGS, SEQUENCES, SUBCLASS, TENSORS
from tensoryard.checkpoint._objects import (
    ParameterNames,
    has_state,
    host_rows_in,
    is_generator,
    is_plain,
    is_usual_optimizer,
    loads_by_copying,
    unwrapper,
)
from tensoryard.checkpoint._shards import can_share, is_array
from tensoryard.checkpoint._subclasses import is_subclass
from tensoryard.checkpoint.huggingface import Translation, restore_settings
from tensoryard.checkpoint.load._findings import SETTLED, Findings, Fit, Misfit, Saved
from tensoryard.checkpoint.load._match_tensors import TensorMatch
from tensoryard.checkpoint.load._meta import MetaTensors
from tensoryard.checkpoint.load._options import LoadOptions
from tensoryard.checkpoint.load._rebuild import FROM_ITEMS
from tensoryard.checkpoint.load._refill import Refills


class ObjectChange(NamedTuple):
    target: Any
    new_state: Any
    old_state: Any


class PendingOptimizer(NamedTuple):
    saved: Saved
    optimizer: torch.optim.Optimizer
    state: dict[str, Any]


class Match(Findings):
    """Walks the state and the layout side by side.

    Each step returns what will stand in the place of its `target`: the target itself wherever it can be
    filled. A Misfit in a step becomes one line of `faults`, and the walk goes on.
    """

    def __init__(
        self, translation: Translation, options: LoadOptions, rank: int, world_size: int, meta: MetaTensors
    ) -> None:
        super().__init__(translation.index, options, rank, world_size)
        for number in translation.used:
            self.usage[number] = SETTLED
        self._optional, self._meta, self._refills = translation.optional, meta, Refills(self.after_reads)
        self.names = ParameterNames()
        self.optimizers: list[PendingOptimizer] = []  # Matched last, since their modules may follow them.
        self.before_reads: list[ObjectChange] = []  # Objects without tensors go first, since they may refuse.
        self.tensors = TensorMatch(self)
        self._absent: dict[str, torch.Tensor] = {}  # Missing, unless tied to a tensor that is not.

    def state(self, state: Any) -> None:
        """Match the whole state, which has no container to be replaced in."""
        root = self.index.root
        new = self.value(root, state, Fit.EXACT)
        self.missing += [name for name, tensor in self._absent.items() if not self.tensors.is_filled(tensor)]
        if new is state:
            return
        if isinstance(state, list) and isinstance(new, list):
            self.after_reads.append(partial(setitem, state, slice(None), new))
        elif isinstance(state, dict) and isinstance(new, dict):
            self.after_reads += [state.clear, partial(state.update, new)]
        else:
            self.fault(root, f"a {type(new).__name__} cannot be put into a {type(state).__name__} in place")

    def _lacks(self, saved: Saved, key: Any, target: Any, may_be_tied: bool = False) -> None:
        if key in self._optional:
            return
        # Other people's files list tied tensors once, and a module's HostRows may have a key of its own.
        if isinstance(target, torch.Tensor) and (self.index.is_foreign or may_be_tied):
            self._absent[self.name(saved.number, key)] = target
        else:
            self.missing.append(self.name(saved.number, key))

    def value(self, number: int, target: Any, fit: Fit) -> Any:
        saved = self.choose(number)
        try:
            return target if saved is None else self._value(saved, target, fit)
        except Misfit as error:
            self.fault(number, error)
            return target

    def _value(self, saved: Saved, target: Any, fit: Fit) -> Any:
        kind = saved.variant.kind
        if kind == "opaque":
            raise Misfit("torch pickled it, so only dcp.load with our StorageReader can load it")
        if isinstance(target, torch.Tensor) or is_array(target):
            is_writable = isinstance(target, torch.Tensor) or can_share(target)
            if is_writable and (fit is Fit.EXACT or kind in TENSORS or kind == SUBCLASS):
                return self.tensors.tensor(saved, target, fit)
            return self._rebuild(saved, None, Fit.FREE)
        if is_generator(target):
            return self.tensors.generator(saved, target)
        if type(target) is not dict and has_state(target):
            return self._object(saved, target)
        container = container_type(target)
        if container and (kind == container.kind or (container.has_fields and kind in MAPPINGS)):
            return self._container(saved, target, container)
        if fit is not Fit.EXACT:
            return self._rebuild(saved, target, fit)
        if kind in MAPPINGS and _names_its_keys(target, saved.number == self.index.root):
            return self._fill_dict(saved, target)
        if container or is_plain(target):  # It only holds a place.
            return self._refills.kept(target, self._rebuild(saved, target, Fit.FREE))
        if kind in SEQUENCES and isinstance(target, (list, tuple)):
            return self._fill_sequence(saved, target)
        raise self.misfit(saved, f"a {type(target).__name__}")

    def _container(self, saved: Saved, target: Any, container: ContainerType) -> Any:
        contents = container.contents(target)
        if container.has_fields and contents:
            self._fill_dict(saved, contents)
        else:
            contents = self.items(saved, contents, Fit.FREE)
        target = container.target_for(target, contents)
        self.after_reads.append(partial(container.refill, target, contents))
        return target

    def _fill_dict(self, saved: Saved, target: dict[Any, Any]) -> Any:
        children, path = self.layout.children(saved.number), self.layout.path(saved.number)
        for key, old in target.items():
            if isinstance(old, torch.Tensor):
                self.names.tensors.append(((*path, key), old))
            if key not in children:
                self._lacks(saved, key, old)
            elif (new := self.value(children[key], old, Fit.EXACT)) is not old:
                self.after_reads.append(partial(setitem, target, key, new))
        return target

    def _fill_sequence(self, saved: Saved, target: list[Any] | tuple[Any, ...]) -> Any:
        children, length, items = self.layout.children(saved.number), saved.variant.detail, list(target)
        self.missing += [self.name(saved.number, place) for place in range(length, len(items))]
        # The spare items of a SETTLED list would not show up as unexpected.
        if self.options.strict and self.usage[saved.number] == SETTLED and length > len(items):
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
        if kind in FROM_ITEMS:
            return FROM_ITEMS[kind](self.items(saved, old, fit))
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

    def _object(self, saved: Saved, target: Any) -> Any:
        old, is_mapping = target.state_dict(), saved.variant.kind in MAPPINGS
        if isinstance(old, dict) and not is_mapping and type(old) is not Counter:
            raise self.misfit(saved, f"a {type(target).__name__}")
        if isinstance(target, torch.nn.Module):
            self._module(saved, target, target.state_dict() if self._meta.give_memory(target, old) else old)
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
        self.names.modules.append((self.layout.path(saved.number), module))
        unwrap, children = unwrapper(module), self.layout.children(saved.number)
        for key, table in host_rows_in(module).items():
            if (name := unwrap(key)) in children:
                self.value(children[name], table, Fit.EXACT)
            else:
                self._lacks(saved, name, table, may_be_tied=True)
        for key, old in state.items():
            if (name := unwrap(key)) not in children:
                self._lacks(saved, name, old)
            else:
                is_extra = str(key).endswith("_extra_state") or not isinstance(old, torch.Tensor)
                state[key] = self.value(children[name], old, Fit.FREE if is_extra else Fit.EXACT)
        if not loads_by_copying(module, state) or any(map(is_subclass, state.values())):
            self.after_reads.append(partial(module.load_state_dict, state))
        if description := self.layout.description(saved.number):
            self.after_reads.append(partial(restore_settings, module, description))


def _names_its_keys(target: Any, is_root: bool) -> bool:
    """Whether a dict is filled key by key. An empty one, or a plain Counter, gets the saved keys."""
    if not isinstance(target, dict):
        return False
    return is_root or (bool(target) and not (type(target) is Counter and is_plain(target)))
