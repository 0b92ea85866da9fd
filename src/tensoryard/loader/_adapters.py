"""Adapters that a framework cannot load by itself. They are entry points, since they lie above the loader."""

from __future__ import annotations

import sys
from functools import cache
from importlib.metadata import EntryPoints, distributions


def load_adapters() -> None:
    """Import the adapter of each framework that the program has imported."""
    for adapter in _adapters():
        if adapter.name in sys.modules:
            adapter.load()


@cache
def _adapters() -> EntryPoints:
    # Only our own: reading the entry points of every installed package takes far longer.
    ours = (point for each in distributions(name="tensoryard") for point in each.entry_points)
    return EntryPoints(ours).select(group="tensoryard.adapters")
