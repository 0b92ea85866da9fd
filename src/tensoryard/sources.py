"""Sources for `ty.pack` that need more than a path to be understood."""

from tensoryard.packing import Coco, List, Tokens

__all__ = ["Coco", "List", "Tokens"]
