"""The names that FFCV has in `transforms.common`."""

from tensoryard.compat.ffcv.transforms._batches import Squeeze

__all__ = ["Squeeze"]
