"""Hugging Face's transformers, and TRL's trainers on top of it. See docs/guides/frameworks.md."""

from typing import TYPE_CHECKING, Any

from tensoryard.compat.transformers._convert import convert

if TYPE_CHECKING:
    from tensoryard.compat.transformers._trainer import Trainer

__all__ = ["Trainer", "convert"]


def __getattr__(name: str) -> Any:
    """The Trainer needs Accelerate, and seconds to import, which `convert` does not."""
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tensoryard.compat.transformers._trainer import Trainer

    return Trainer
