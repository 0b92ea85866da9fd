"""Sources for `ty.pack` that need more than a path to be understood."""

from tensoryard.packing import List, Tokens

__all__ = ["List", "Tokens"]
