"""Checkpoints that survive any kill and resume on any number of ranks."""

from tensoryard.checkpoint._load import load
from tensoryard.checkpoint._save import save, save_async
from tensoryard.checkpoint._steps import Checkpoints

__all__ = ["Checkpoints", "load", "save", "save_async"]
