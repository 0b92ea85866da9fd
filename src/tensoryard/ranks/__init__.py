"""Agreement between ranks. Internal: nothing here is part of the public API."""

from tensoryard.ranks._agreement import TIMEOUT, Agreement

__all__ = ["TIMEOUT", "Agreement"]
