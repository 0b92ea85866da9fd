"""Asynchronous copies of rows between host memory and a device."""

from tensoryard.transfer._devices import resolve_device, using
from tensoryard.transfer._host_rows import HostRows
from tensoryard.transfer._pinning import pool_for
from tensoryard.transfer._queues import is_plain_memory
from tensoryard.transfer._staging import host_bytes, host_copies, snapshot, upload_buffer
from tensoryard.transfer._stream import Stream, async_read, async_write
from tensoryard.transfer._upload import Upload, upload
