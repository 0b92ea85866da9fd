"""The random generators that a user's function holds itself, as an Albumentations pipeline does.

A fork copies them, so that every worker process would draw the same numbers. They are therefore seeded for
each sample, like the global ones.
"""

from __future__ import annotations

import gc
import pickle
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128_intdigest

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_LONGEST_SEARCHED = 10_000  # A longer list or dict is data.


class HeldGenerators:
    """Those of NumPy, torch and `random` that `holder`, such as a function, can reach."""

    def __init__(self, holder: Any) -> None:
        self._holder, self._samples = holder, 0
        self._seeders: dict[int, tuple[int, Callable[[int], Any]]] = {}  # With their streams, by their ids.

    def seed(self, key: int) -> None:
        if self._samples < 2:  # The first sample may have had a generator made.
            self._search()
        self._samples += 1
        for stream, seeder in self._seeders.values():
            seeder(xxh3_128_intdigest(b"%d %d" % (key, stream)))

    def _search(self) -> None:
        # Generators that start alike, as one for an image and one for its mask, go on drawing alike.
        streams: dict[bytes, int] = {}
        for value in _reachable(self._holder):
            if id(value) not in self._seeders and (found := _state_and_seeder(value)):
                self._seeders[id(value)] = streams.setdefault(found[0], len(self._seeders)), found[1]


def _state_and_seeder(value: Any) -> tuple[bytes, Callable[[int], Any]] | None:
    kind = type(value)  # Not isinstance, which a proxy object would answer by running code.
    if issubclass(kind, np.random.BitGenerator) and value is not np.random.get_bit_generator():  # type: ignore[attr-defined]
        return pickle.dumps(value.state), partial(_seed_bits, value)
    if issubclass(kind, np.random.RandomState) and value is not np.random.random.__self__:  # type: ignore[attr-defined]
        return pickle.dumps(value.get_state(legacy=False)), lambda seed: value.seed(seed % 2**32)
    if kind is random.Random and value is not random.random.__self__:  # type: ignore[attr-defined]
        return pickle.dumps(value.getstate()), value.seed
    if (
        issubclass(kind, torch.Generator)
        and value is not torch.default_generator
        and value.device.type == "cpu"
    ):
        return value.get_state().numpy().tobytes(), lambda seed: value.manual_seed(seed % 2**63)
    return None


def _seed_bits(bits: np.random.BitGenerator, seed: int) -> None:
    if type(bits) is np.random.PCG64:  # The usual one, which this seeds ten times as fast.
        state: Any = {"state": seed, "inc": xxh3_128_intdigest(b"%d" % seed) | 1}
        bits.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
    else:
        bits.state = type(bits)(seed).state


def _reachable(root: Any) -> Iterator[Any]:
    """Each object once, in an order that is the same in every run."""
    seen, waiting = {id(root): root}, deque([root])
    while waiting:
        yield (value := waiting.popleft())
        for held in _held_by(value):
            if id(held) not in seen and type(held) not in (str, int, float, bytes):
                seen[id(held)] = held
                waiting.append(held)


def _held_by(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind is FunctionType:
        own = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        return own if value.__code__.co_filename.startswith(_LIBRARIES) else own + _globals_of(value)
    if issubclass(kind, ModuleType | np.random.RandomState | np.ndarray | torch.Tensor):
        return ()
    if issubclass(kind, type):
        return () if _is_of_library(value) else [*vars(value).values(), *value.__bases__]
    if kind in (list, tuple, dict) and len(value) > _LONGEST_SEARCHED:
        return ()
    if kind is np.random.Generator:
        return [value.bit_generator]
    return () if kind in (set, frozenset) else gc.get_referents(value)  # A set's order differs between runs.


def _is_of_library(kind: type) -> bool:
    """Such classes hold no generator of the user's, and searching them would take far the longest."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "builtins" or (file or "").startswith(_LIBRARIES)


def _globals_of(function: FunctionType) -> list[Any]:
    """The global variables that its code names, also as attributes of a module."""
    names = list(_names_in(function.__code__))
    named = [function.__globals__.get(name) for name in names]
    return named + [vars(each).get(name) for each in named if type(each) is ModuleType for name in names]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
