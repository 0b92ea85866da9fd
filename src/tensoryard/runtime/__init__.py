"""What every other package needs from the process and the machine: threads, buffers, cores and polling."""

from tensoryard.runtime._buffers import (
    ALIGNMENT,
    HUGE_PAGE,
    PAGE,
    BufferPool,
    Claim,
    aligned,
    as_tensor,
    zeroed_pages,
)
from tensoryard.runtime._machine import local_ranks, rank_cores, usable_cores, usable_memory
from tensoryard.runtime._tasks import Latch, Task, polls
from tensoryard.runtime._threads import Threads, Worker, for_each, start_thread, stop_check, while_wanted
from tensoryard.runtime._warnings import warn_caller
