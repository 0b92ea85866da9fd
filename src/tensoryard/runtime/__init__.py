"""Threads, buffers, cores and memory: what every package needs of the machine. Internal."""

from tensoryard.runtime._buffers import (
    ALIGNMENT,
    HUGE_PAGE,
    BufferPool,
    as_tensor,
    resolve_device,
    zeroed_pages,
)
from tensoryard.runtime._cores import usable_cores
from tensoryard.runtime._prefetch import Prefetcher, Threads, stop_check, while_wanted
from tensoryard.runtime._threads import for_each
from tensoryard.runtime._worker import Latch, Worker
