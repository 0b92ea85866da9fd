"""A Hugging Face folder's tensors under a model's own names and shapes, as `from_pretrained` finds them."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from tensoryard.checkpoint._index import Index
from tensoryard.checkpoint._layout import DETACHED, TENSORS, Entry, Variant
from tensoryard.checkpoint._objects import unwrapper
from tensoryard.checkpoint._twins import twin_of
from tensoryard.checkpoint.huggingface._adapters import active_adapter, adapter_tensors, base_names, own_names
from tensoryard.checkpoint.huggingface._folder import ADAPTER_CONFIG
from tensoryard.checkpoint.huggingface._models import base_of, has_adapters, is_transformer, models_in
from tensoryard.checkpoint.huggingface._settings import restored_conversions
from tensoryard.checkpoint.huggingface._tracing import Traced, Tracer
from tensoryard.errors import MismatchError


@dataclass
class Translation:
    """Stored entries keep their numbers, so ranks that hold different layers agree on those."""

    index: Index
    applies: bool = False
    used: list[int] = field(default_factory=list)  # Entries that were converted, or that the model ignores.
    spare: set[str] = field(default_factory=set)  # Stored names of whole parts that the model does not have.
    optional: set[str] = field(default_factory=set)  # The model's names that such a file need not have.
    heads: set[str] = field(default_factory=set)  # The model's names that a new task starts afresh.
    tied: dict[str, str] = field(default_factory=dict)  # The model's names, and what it ties each to.
    changes: list[Callable[[], None]] = field(default_factory=list)  # For after the load.


def translate(index: Index, state: Any) -> Translation:
    """Only other people's files need it. Ours have the model's own names."""
    translation = Translation(index)
    if not (index.is_foreign and isinstance(state, nn.Module)):
        return translation
    tracer, entries = Tracer(index), list(index.layout.entries)
    for prefix, model in models_in(state):
        try:
            with torch.inference_mode(False):  # In that mode torch would not decompose what is traced.
                _ModelTranslation(translation, tracer, entries, prefix, model).run()
        except (RuntimeError, LookupError, ValueError) as error:
            raise MismatchError(
                f"{index.where} does not fit the model; nothing was loaded: {error}"
            ) from error
    if translation.applies:
        translation.index = tracer.index(entries)
    return translation


class _ModelTranslation:
    """One model's part. Its names are without `prefix`."""

    def __init__(
        self, result: Translation, tracer: Tracer, entries: list[Entry], prefix: str, model: Any
    ) -> None:
        self._result, self._tracer, self._entries = result, tracer, entries
        self._prefix, self._model, self._index = prefix, model, result.index
        self._twin: Any = twin_of(model)
        self._stored = {
            name.removeprefix(prefix): number
            for name, number in self._index.layout.children(self._index.root).items()
            if type(name) is str and name.startswith(prefix) and entries[number].variants[0].kind in TENSORS
        }

    def run(self) -> None:
        about = self._index.layout.description(self._index.root)
        files = json.loads(about).get("", {}).get("files", {}) if about else {}
        stored, names = self._stored.keys(), self._twin.state_dict().keys()
        if not stored or (not files and (stored <= names or names <= stored)):
            return  # Someone saved its state_dict().
        self._result.applies = True
        if has_adapters(self._model) and (ADAPTER_CONFIG in files or self._is_adapters_file()):
            self._adapter(names, files.get(ADAPTER_CONFIG, {}))
        elif ADAPTER_CONFIG in files:
            raise MismatchError(
                "it holds an adapter; load it into the model that peft.get_peft_model returns"
            )
        elif has_adapters(self._model):
            places = base_names(self._model)
            self._result.optional |= self._full(names - {name for each in places.values() for name in each})
            self._base(base_of(self._twin)[1], places)
        else:
            self._base(self._twin, {name: [name] for name in names})

    def _full(self, names: Collection[str]) -> set[str]:
        return {self._prefix + name for name in names}

    def _stand_in(self, name: str) -> Traced:
        return self._tracer.stand_in(self._entries[self._stored[name]].variants[0].detail)

    def _take(self, name: str) -> None:
        number = self._stored[name]
        self._entries[number] = replace(self._entries[number], parent=DETACHED)
        self._result.used.append(number)

    def _put(self, name: str, tensor: Traced) -> None:
        variant = Variant(self._index.layout.holders(self._index.root), "tensor", self._tracer.number(tensor))
        self._entries.append(Entry(self._index.root, self._prefix + name, [variant]))

    def _is_adapters_file(self) -> bool:
        return all(name.startswith("base_model.model.") for name in self._stored)

    def _adapter(self, names: Collection[str], config: dict[str, Any]) -> None:
        own, unwrap = own_names(self._model, active_adapter(self._model)), unwrapper(self._model)
        if any(p.is_meta and unwrap(name) not in own for name, p in self._model.named_parameters()):
            raise MismatchError(
                "it holds only an adapter, and the model is on the meta device; load its base first"
            )
        self._result.optional |= self._full(set(names).difference(own))
        stored = {name: self._stand_in(name) for name in self._stored}
        for name, tensor in adapter_tensors(self._model, stored, config).items():
            self._put(name, tensor)
        for name in stored:
            self._take(name)

    def _base(self, base: Any, places: dict[str, list[str]]) -> None:
        """`places` has the names that `from_pretrained` knows, each with those that the model has for it."""
        found: set[str] = set()

        def put(name: str, tensor: Traced) -> None:
            if name in found:
                raise MismatchError(
                    f"two of its tensors are the model's {name!r}; leave one out with rename="
                )
            found.add(name)
            for place in places.get(name, [name]):
                self._put(place, tensor)

        def at(names: Collection[str]) -> set[str]:
            return self._full([place for name in names for place in places.get(name, ())])

        if not is_transformer(base):  # peft also adapts other modules.
            for name in self._stored.keys() & places.keys():
                put(name, self._stand_in(name))
                self._take(name)
            return
        unmatched = self._convert(base, dict.fromkeys(places, True), put)
        missing = places.keys() - found
        report = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unmatched.values()))
        base._adjust_missing_and_unexpected_keys(report)
        for name, renamed in unmatched.items():
            if renamed not in report.unexpected_keys:
                self._take(name)
            elif _is_spare(base, renamed):
                self._result.spare.add(self._prefix + name)
        self._result.optional |= at(missing - report.missing_keys - base.all_tied_weights_keys.keys())
        self._result.heads |= at([name for name in missing if _is_head(base, name) or "pooler." in name])
        for name, source in base.all_tied_weights_keys.items():
            if source in found:
                self._result.tied |= dict.fromkeys(at([name]), min(at([source]), default=source))

    def _convert(
        self, base: Any, wanted: dict[str, bool], put: Callable[[str, Traced], None]
    ) -> dict[str, str]:
        """Pass the stored tensors through transformers' conversions. Return the rest's new names."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

        conversions = get_model_conversion_mapping(base)
        converters = [each for each in conversions if isinstance(each, WeightConverter)]
        renamings = [each for each in conversions if not isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        filling: dict[str, Any] = {}  # By the first name that each makes.
        unmatched = {}
        for name in sorted(self._stored, key=dot_natural_key):  # Which puts experts in their order.
            new, pattern = rename_source_key(name, renamings, converters, base.base_model_prefix, wanted)
            if new not in wanted and name in wanted:
                new, pattern = name, None
            if new not in wanted:
                unmatched[name] = new
                continue
            if pattern is None:
                put(new, self._stand_in(name))
            else:
                if new not in filling:
                    filling[new] = copy.deepcopy(by_pattern[pattern])
                filling[new].add_tensor(new, name, pattern, self._stand_in(name))
            self._take(name)
        for first, converter in filling.items():
            for name, made in converter.convert(first, model=base, config=base.config).items():
                put(name, made[0] if isinstance(made, list) else made)
        used = [each for each in conversions if each.was_used()]
        self._result.changes.append(partial(_remember, base_of(self._model)[1], used))
        return unmatched


def _remember(model: Any, conversions: list[Any]) -> None:
    """As `from_pretrained` does, so that the model is written in the form in which it was read."""
    model._weight_conversions = conversions
    restored_conversions.pop(model, None)


def _is_head(model: Any, name: str) -> bool:
    return model.base_model is not model and name.partition(".")[0] != model.base_model_prefix


def _is_spare(model: Any, name: str) -> bool:
    """Whether it is of a module for another task, such as a head or a pooler, and not of a layer."""
    prefix = f"{model.base_model_prefix}."

    def reach(path: str) -> tuple[int, bool]:
        """How many modules on the way are absent, and whether the first would be a model's or a head's."""
        module, steps = model, path.split(".")[:-1]
        for depth, step in enumerate(steps):
            if not isinstance(child := getattr(module, step, None), nn.Module):
                return len(steps) - depth, is_transformer(module) or _is_head(model, path)
            module = child
        return 0, False

    return min(map(reach, (name, name.removeprefix(prefix), prefix + name)))[1]
