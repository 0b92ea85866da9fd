"""One rank's state as a list of entries, and the distinct tensors that they refer to."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from xxhash import xxh3_64_intdigest

from tensoryard.checkpoint._collector import collector_paused
from tensoryard.checkpoint._containers import container_type
from tensoryard.checkpoint._generators import GENERATOR_BY_CLASS
from tensoryard.checkpoint._index import key_tree, to_json
from tensoryard.checkpoint._layout import MAPPINGS, SEQUENCES, SUBCLASS
from tensoryard.checkpoint._objects import (
    ParameterNames,
    algorithm_of,
    has_state,
    host_rows_in,
    is_plain,
    is_usual_optimizer,
    unwrapper,
)
from tensoryard.checkpoint._shards import Shard, array_as_tensor, can_share, is_array, shard_of
from tensoryard.checkpoint._subclasses import describe_subclass, inner_tensors, is_subclass
from tensoryard.checkpoint.huggingface import describe_models
from tensoryard.errors import SchemaError
from tensoryard.format import MAX_DEPTH, KeyPath, encode, path_text, to_tree

_CONTAINERS = {kind: name for name, kind in (MAPPINGS | SEQUENCES).items()}
_PLACEHOLDER = (
    "it is a placeholder of DeepSpeed's ZeRO-3, without its values; use the engine's save_checkpoint, or "
    "gather the parameters first"
)
_INLINE_BYTES = 1024  # Larger values travel and rest as tensors of bytes.


class FlatEntry(NamedTuple):
    parent: int  # Its place in the list; -1 for the root.
    key: Any  # As a tree.
    kind: str
    detail: Any  # The number of a shard or of a small value, the length of a list, or a description.


def _by_entries(path: KeyPath) -> tuple[str, ...]:
    """The containers that are stored entry by entry even if they are plain. Others are one value."""
    # So that pipeline stages, whose lists of parameters differ, share the rest of an optimizer's groups.
    return ("dict", "OrderedDict", "list") if path[-1:] == ("param_groups",) else ("dict", "OrderedDict")


def _refusal(path: KeyPath, cause: object) -> SchemaError:
    return SchemaError(f"cannot save {repr(path_text(path)) if path else 'the state'}: {cause}")


class FlatState:
    """Refuses, by key, whatever cannot be stored. Plain values are copied; tensors are only referred to."""

    @collector_paused()
    def __init__(self, state: Any) -> None:
        self.entries: list[FlatEntry] = []
        self.values: list[bytes] = []  # The small ones, as JSON.
        self.shards: list[Shard] = []
        self.replicas: dict[
            int, int
        ] = {}  # For each shard that must be equal on some ranks, a name for those.
        self._replicated: dict[KeyPath, int] = {}  # The same for DDP's parameters.
        self._has_empty_tensors = False
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._names = ParameterNames()
        self._optimizers: list[tuple[int, KeyPath, Any, dict[str, Any]]] = []
        self._kinds: dict[KeyPath, str] = {}  # Of the tensors that are buffers or moments.
        self._ancestors: set[int] = set()
        self._add(-1, (), state)
        for optimizer in self._optimizers:  # Last, since their modules may come after them.
            self._add_optimizer(*optimizer)

    def _entry(self, parent: int, path: KeyPath, kind: str, detail: Any = None) -> int:
        self.entries.append(FlatEntry(parent, key_tree(path[-1], path) if path else None, kind, detail))
        return len(self.entries) - 1

    def _add(self, parent: int, path: KeyPath, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self._names.tensors.append((path, value))
            self._add_tensor(parent, path, self._kinds.get(path, "tensor"), value)
        elif (kind := _CONTAINERS.get(type(value))) in _by_entries(path) or not is_plain(value):
            if id(value) in self._ancestors:
                raise _refusal(path, "it contains itself")
            if len(self._ancestors) == MAX_DEPTH:
                raise _refusal(path, f"it is nested deeper than the limit of {MAX_DEPTH} levels")
            self._ancestors.add(id(value))
            if kind is None:
                self._add_object(parent, path, value)
            else:
                number = self._entry(parent, path, kind, len(value) if kind in SEQUENCES else None)
                for key, item in enumerate(value) if kind in SEQUENCES else value.items():
                    self._add(number, (*path, key), item)
            self._ancestors.remove(id(value))
        elif type(value) in (bytes, bytearray) and len(value) > _INLINE_BYTES:
            self._add_bytes(parent, path, type(value).__name__, value)
        elif len(text := to_json(to_tree(value, path=path))) > _INLINE_BYTES:
            self._add_bytes(parent, path, "encoded", encode(value))
        else:
            self._entry(parent, path, "value", len(self.values))
            self.values.append(text)

    def _add_tensor(self, parent: int, path: KeyPath, kind: str, tensor: torch.Tensor) -> None:
        try:
            shard = shard_of(tensor)
        except SchemaError as error:
            if not is_subclass(tensor):
                raise _refusal(path, error) from None
            self._add_subclass(parent, path, tensor)
            return
        # Empty tensors share the address 0 without being tied.
        identity: tuple[Any, ...]
        if 0 in shard.shape:
            identity, self._has_empty_tensors = (len(self.shards),), True
            if hasattr(tensor, "ds_id"):
                raise _refusal(path, _PLACEHOLDER)
        else:
            identity = shard.identity()
        number = self._numbers.setdefault(identity, len(self.shards))
        if number == len(self.shards):
            self.shards.append(shard)
        if shard.has_replicas and kind == "tensor":
            self.replicas[number] = 0
        elif self._replicated and path in self._replicated:
            self.replicas[number] = self._replicated[path]
        self._entry(parent, path, kind, number)

    def _add_subclass(self, parent: int, path: KeyPath, tensor: torch.Tensor) -> None:
        try:
            number = self._entry(parent, path, SUBCLASS, describe_subclass(tensor))
        except SchemaError as error:
            raise _refusal(path, error) from None
        for name, inner in inner_tensors(tensor).items():
            self._add_tensor(number, (*path, name), "tensor", inner)

    def _add_bytes(self, parent: int, path: KeyPath, kind: str, data: bytes | bytearray) -> None:
        self._add_tensor(parent, path, kind, torch.frombuffer(bytearray(data), dtype=torch.uint8))

    def _add_object(self, parent: int, path: KeyPath, value: Any) -> None:
        if is_array(value):
            array = value if can_share(value) else value.copy()
            self._add_tensor(parent, path, "ndarray", array_as_tensor(array))
        elif isinstance(value, torch.Generator):
            kind = "generator" if value.device.type == "cpu" else "device generator"
            self._add_tensor(parent, path, kind, value.get_state())
        elif generator := GENERATOR_BY_CLASS.get(type(value)):
            self._add_bytes(parent, path, generator.kind, generator.to_bytes(value))
        elif not has_state(value) and (container := container_type(value)):
            number = self._entry(parent, path, container.kind)
            for key, item in container.contents(value).items():
                self._add(number, (*path, key), item)
        elif not has_state(value):
            to_tree(value, path=path)  # A subclass of a container, which this refuses by its type.
        elif isinstance(value, torch.nn.Module):
            self._add_module(parent, path, value)
        elif is_usual_optimizer(value, state := value.state_dict()):
            about = to_json({"algorithm": algorithm_of(value)}).decode()
            self._optimizers.append((self._entry(parent, path, "dict", about), path, value, state))
        else:
            self._add(parent, path, state)

    def _add_module(self, parent: int, path: KeyPath, module: torch.nn.Module) -> None:
        state, unwrap = {**module.state_dict(), **host_rows_in(module)}, unwrapper(module)
        self._names.modules.append((path, module))
        for prefix, inner in module.named_modules(remove_duplicate=False):
            start = f"{prefix}." if prefix else ""
            for name in inner._buffers:
                self._kinds[(*path, unwrap(start + name))] = "buffer"
            if isinstance(inner, torch.nn.parallel.DistributedDataParallel):
                ranks = xxh3_64_intdigest(to_json(dist.get_process_group_ranks(inner.process_group)))
                for name, _ in inner.module.named_parameters():
                    if name not in inner.parameters_to_ignore:
                        self._replicated[(*path, unwrap(f"{start}module.{name}"))] = ranks
        number = len(self.entries)
        self._add(parent, path, OrderedDict(zip(map(unwrap, state), state.values())))
        self.entries[number] = self.entries[number]._replace(detail=describe_models(module))
        for name, parameter in module.named_parameters() if self._has_empty_tensors else ():
            if hasattr(parameter, "ds_id") and not parameter.numel():  # A state_dict's tensors lack the mark.
                raise _refusal((*path, unwrap(name)), _PLACEHOLDER)

    def _add_optimizer(self, number: int, path: KeyPath, optimizer: Any, state: dict[str, Any]) -> None:
        """Its parameters' numbers give way to their names."""
        named, states = self._names.of(optimizer, state), {}
        for key, fields in state["state"].items():
            if key in named and isinstance(fields, dict):
                parameter, key = named[key].parameter, named[key].key
                for field, value in (fields := dict(fields)).items():
                    if field != "step" and getattr(value, "shape", None) == parameter.shape:
                        self._kinds[(*path, "state", key, field)] = "moment"
            states[key] = fields
        groups = [{**g, "params": [named[key].key for key in g["params"]]} for g in state["param_groups"]]
        for key, value in {**state, "state": states, "param_groups": groups}.items():
            self._add(number, (*path, key), value)
