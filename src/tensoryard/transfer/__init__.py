"""Asynchronous copies of rows between host memory and a device."""

from tensoryard.transfer._host_rows import HostRows
from tensoryard.transfer._stream import Stream, async_read, async_write

__all__ = ["HostRows", "Stream", "async_read", "async_write"]
