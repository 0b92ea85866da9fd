"""Adapters that a framework cannot load by itself. They are entry points, since they lie above the loader."""

from __future__ import annotations

import sys
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.metadata import EntryPoints, distributions
from types import ModuleType
from typing import Any


def load_adapters() -> None:
    """Import the adapter of each framework that the program has imported, or imports later."""
    for adapter in _adapters():
        if adapter.name in sys.modules:
            adapter.load()
        elif _LaterImports not in sys.meta_path:
            sys.meta_path.insert(0, _LaterImports)


class _LaterImports:
    """Finds a framework as Python would, and has its adapter imported right after it."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _adapters().names:
            return None
        finders = (finder for finder in sys.meta_path if finder is not _LaterImports)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            load_adapters()

        loader.exec_module = exec_module
        return spec


@cache
def _adapters() -> EntryPoints:
    # Only our own: reading the entry points of every installed package takes far longer.
    ours = (point for each in distributions(name="tensoryard") for point in each.entry_points)
    return EntryPoints(ours).select(group="tensoryard.adapters")
