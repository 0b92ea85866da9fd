"""The names that FFCV has in `fields.base`."""

from tensoryard.compat.ffcv.fields._types import Field

__all__ = ["Field"]
