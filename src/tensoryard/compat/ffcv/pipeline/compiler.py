"""FFCV's switches for Numba, and the one effect of Numba that programs rely on: its random generators.

Under Numba each thread has generators of its own, apart from those of `np.random` and `random`. An operation
may thus seed them with a sample's id, without disturbing another worker or the training loop.
"""

from __future__ import annotations

import functools
import random
import threading
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np

from tensoryard.transforms import Draws

__all__ = ["Compiler"]


class _Generators(threading.local):
    def __init__(self) -> None:
        self.of_module: dict[ModuleType, Any] = {np.random: np.random.RandomState(), random: random.Random()}


_generators = _Generators()


def _seed_this_thread(draws: Draws) -> None:
    seed = int(draws.generators()[0].integers(2**32))
    for generator in _generators.of_module.values():
        generator.seed(seed)


class _StandIn:
    """A module as compiled code sees it."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = _in_compiled_code(getattr(self._module, name))
        return value


def _drawing_on_this_thread(module: ModuleType, name: str) -> Any:
    return lambda *args, **options: getattr(_generators.of_module[module], name)(*args, **options)


_REPLACEMENTS = {id(module): _StandIn(module) for module in (np, np.random, random)} | {
    id(getattr(module, name)): _drawing_on_this_thread(module, name)
    for module, generator in _generators.of_module.items()
    for name in module.__all__
    if hasattr(generator, name)
}


def _in_compiled_code(value: Any) -> Any:
    return _REPLACEMENTS.get(id(value), value)


class _Globals(dict[str, Any]):
    def __init__(self, real: dict[str, Any]) -> None:
        super().__init__({name: value for name, value in real.items() if name.startswith("__")})
        self._real = real

    def __missing__(self, name: str) -> Any:
        return _in_compiled_code(self._real[name])


def _cell_in_compiled_code(cell: CellType) -> CellType:
    try:
        return CellType(_REPLACEMENTS[id(cell.cell_contents)])
    except (KeyError, ValueError):  # Another value, or none yet.
        return cell


class Compiler:
    """Nothing is compiled here, so the settings are only remembered and functions stay Python."""

    is_enabled = True
    num_threads = 1

    @classmethod
    def set_enabled(cls, b: bool) -> None:
        cls.is_enabled = b

    @classmethod
    def set_num_threads(cls, n: int) -> None:
        cls.num_threads = n

    @classmethod
    def compile(cls, code: Any, signature: Any = None) -> Any:
        """`code`, with `np.random` and `random` standing for the generators of the thread that calls it."""
        if not isinstance(code, FunctionType):
            return code
        cells = tuple(map(_cell_in_compiled_code, code.__closure__ or ()))
        function = FunctionType(code.__code__, _Globals(code.__globals__), None, code.__defaults__, cells)
        function.__kwdefaults__ = code.__kwdefaults__
        return functools.update_wrapper(function, code)

    @classmethod
    def get_iterator(cls) -> type[range]:
        """`range`. Batches run in parallel, and so the samples of one need not."""
        return range
