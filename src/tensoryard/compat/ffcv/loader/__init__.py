"""The names that FFCV has in `loader`."""

from tensoryard.compat.ffcv.loader.loader import Loader, OrderOption

__all__ = ["Loader", "OrderOption"]
