"""The key-value store through which processes find each other and share small values."""

from tensoryard.store._store import Store, connect

__all__ = ["Store", "connect"]
