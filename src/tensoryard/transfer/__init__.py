"""Asynchronous copies of rows between host memory and a device."""

from tensoryard.transfer._host_rows import HostRows
from tensoryard.transfer._stream import Stream, async_read, async_write
from tensoryard.transfer._upload import Upload, is_plain_memory, snapshot, upload
