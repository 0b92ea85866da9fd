"""The names that FFCV has in `fields.json`."""

from tensoryard.compat.ffcv.fields._types import JSONField

__all__ = ["JSONField"]
