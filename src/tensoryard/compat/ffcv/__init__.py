"""FFCV's interface on tensoryard: change `ffcv` to `tensoryard.compat.ffcv`. See docs/switching.md."""

from tensoryard.compat.ffcv.loader import Loader
from tensoryard.compat.ffcv.writer import DatasetWriter

__all__ = ["DatasetWriter", "Loader"]
