"""A checkpoint's keys and what each holds. See docs/reference/checkpoint-format.md."""

from __future__ import annotations

import math
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tensoryard.checkpoint._boxes import Shape
from tensoryard.errors import MismatchError
from tensoryard.format import DType, KeyPath, path_text

# The kinds of values, by their stored names.
MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple}
TENSORS = frozenset({"tensor", "buffer", "moment", "ndarray"})
TORCH_GENERATORS = frozenset({"generator", "device generator"})
GENERATORS = TORCH_GENERATORS | {
    "random state",
    "python generator",
    "numpy generator",
    "legacy numpy generator",
}
BYTES = frozenset({"bytes", "bytearray", "encoded", "opaque"})
WITH_TENSOR = TENSORS | GENERATORS | BYTES  # Their detail is the number of a stored tensor.

SUBCLASS = "tensor subclass"  # Its children are its inner tensors.

ROOT = 0  # The entry of the state itself.
DETACHED = -2  # The parent of an entry that a load leaves out.


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype.name} {self.shape}"


@dataclass(slots=True)
class Variant:
    """One value of a key, and the ranks that saved it."""

    holders: frozenset[int]
    kind: str
    detail: Any


@dataclass(slots=True)
class Entry:
    """One key of a dict, or one position of a list. It has several variants if ranks' values differ."""

    parent: int  # -1 for the root.
    key: Any
    variants: list[Variant]


class Layout:
    """The keys of all ranks' states as one tree. Entries and tensors are referred to by their numbers."""

    def __init__(self, world_size: int, entries: list[Entry], tensors: list[TensorType]) -> None:
        self.world_size, self.entries, self.tensors = world_size, entries, tensors

    @cached_property
    def _children(self) -> dict[int, dict[Any, int]]:
        children: dict[int, dict[Any, int]] = defaultdict(dict)
        for number, entry in enumerate(self.entries):
            children[entry.parent][entry.key] = number
        return children

    def children(self, number: int) -> dict[Any, int]:
        return self._children.get(number, {})

    def variants(self, number: int) -> list[Variant]:
        return self.entries[number].variants

    def description(self, number: int) -> str | None:
        """The JSON that a module's or an optimizer's entry has about it, if any."""
        first = self.variants(number)[0]
        return first.detail if first.kind in MAPPINGS and isinstance(first.detail, str) else None

    def name_of(self, tensor: int) -> str:
        """A key path of a stored tensor, for a message."""
        for number, entry in enumerate(self.entries):
            if any(variant.kind in TENSORS and variant.detail == tensor for variant in entry.variants):
                return path_text(self.path(number))
        return f"tensor {tensor}"

    @cached_property
    def scales(self) -> dict[int, str]:
        """For each tensor with a scale beside it in its module, as quantized ones have, its name."""
        tensors = [e for e in self.entries if type(e.key) is str and e.variants[0].kind in TENSORS]
        scales = {e.key.rpartition(".")[0]: e.key for e in tensors if "scale" in e.key.rpartition(".")[2]}
        beside = ((entry, scales.get(entry.key.rpartition(".")[0])) for entry in tensors)
        return {v.detail: scale for e, scale in beside if scale and scale != e.key for v in e.variants}

    def path(self, number: int) -> KeyPath:
        keys = []
        while number > ROOT:
            keys.append(self.entries[number].key)
            number = self.entries[number].parent
        return tuple(reversed(keys))

    def holders(self, number: int) -> frozenset[int]:
        """The ranks that saved any value under an entry's key."""
        first, *others = (variant.holders for variant in self.variants(number))
        return first.union(*others) if others else first

    def find(self, key: str, where: str) -> int:
        """The entry at a path joined by "/", whose keys may hold slashes themselves."""
        number, rest = ROOT, key
        while rest:
            children = {str(name): child for name, child in self.children(number).items()}
            fitting = [name for name in children if f"{rest}/".startswith(f"{name}/")]
            if not fitting:
                known = ", ".join([*children][:20]) or "none"
                raise MismatchError(f"{where} has no key {key!r}; the keys there are {known}")
            name = max(fitting, key=len)
            number, rest = children[name], rest[len(name) + 1 :]
        return number
