"""The names that FFCV has in `traversal_order`."""

from tensoryard.compat.ffcv.traversal_order.base import TraversalOrder

__all__ = ["TraversalOrder"]
