"""Hugging Face's transformers, and TRL's trainers on top of it. See docs/guides/frameworks.md."""

from tensoryard.compat.transformers._convert import convert
from tensoryard.compat.transformers._trainer import Trainer

__all__ = ["Trainer", "convert"]
