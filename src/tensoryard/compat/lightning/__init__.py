"""A ty.Loader under Lightning, which calls these by itself as entry points. See docs/guides/frameworks.md.

That happens in every program that makes a Trainer, so nothing else of tensoryard is imported before a loader
turns up.
"""

from __future__ import annotations

from typing import Any


def callbacks() -> list[Any]:
    from tensoryard.compat.lightning._unified import Loaders

    return [Loaders()]


def standalone_callbacks() -> list[Any]:
    """For the package `pytorch_lightning`, which has classes of its own."""
    from tensoryard.compat.lightning._standalone import Loaders

    return [Loaders()]
