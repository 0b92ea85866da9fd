import gc
import os
import threading

import numpy as np
import pytest
import torch

from tensoryard.runtime._buffers import SPARE_BYTES, BufferPool
from tests.support import memory_mb

MB = 1 << 20


@pytest.mark.parametrize("size", [1, 100, 5000, 3 * MB + 1])
def test_a_buffer_is_aligned_writable_and_recycled(size):
    pool = BufferPool()
    buffer = pool.take(size)
    assert (buffer.shape, buffer.dtype, buffer.ctypes.data % 64) == ((size,), np.uint8, 0)
    buffer[:] = 7
    del buffer
    assert (pool.take(size) == 7).all()
    assert pool.take(0).shape == (0,)


@pytest.mark.parametrize(
    "view_of",
    [
        lambda buffer: buffer[64:].view(np.int32).reshape(4, -1).T,
        lambda buffer: buffer.data[3:],
        lambda buffer: torch.from_numpy(buffer[64:]).view(torch.bfloat16)[5:].detach(),
        lambda buffer: torch.from_numpy(buffer).untyped_storage(),
        lambda buffer: torch.from_numpy(buffer)[1:].numpy(),
    ],
)
def test_memory_returns_with_its_last_view_and_not_before(view_of):
    pool = BufferPool()
    buffer = pool.take(1024)
    address, cycle = buffer.ctypes.data, [view_of(buffer)]
    cycle.append(cycle)
    del buffer
    other = pool.take(1024)
    assert other.ctypes.data != address
    del cycle
    gc.collect()
    assert pool.take(1024).ctypes.data == address


def test_a_return_during_an_exception_keeps_the_exception():
    pool = BufferPool()
    with pytest.raises(ZeroDivisionError):
        print(pool.take(10), 1 / 0)
    assert len(pool._idle) == 1


def test_threads_never_share_a_buffer():
    pool, clashes = BufferPool(), []

    def work(mark):
        for turn in range(1500):
            cycle = [pool.take(4000 + turn % 7)]
            cycle[0][:] = mark
            if turn % 2:
                cycle.append(cycle)
            os.sched_yield()
            clashes.append((cycle[0] != mark).any())

    threads = [threading.Thread(target=work, args=(mark,)) for mark in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert len(clashes) == 6000 and not any(clashes)


def idle_bytes(pool):
    return sum(map(len, pool._idle.values()))


def test_idle_memory_is_bounded():
    pool = BufferPool()
    for size in range(10 * MB, 900 * MB, 7 * MB):
        pool.take(size)
        assert size <= idle_bytes(pool) <= SPARE_BYTES + size
    pool = BufferPool()
    assert len([pool.take(20 * MB) for _ in range(100)]) == 100
    assert idle_bytes(pool) <= SPARE_BYTES + 80 * MB
    assert len([pool.take(100) for _ in range(1000)]) == 1000
    assert len(pool._idle) == 64


def test_a_dead_pool_releases_its_memory_but_not_what_is_in_use():
    pool = BufferPool()
    kept, idle = pool.take(50 * MB), pool.take(50 * MB)
    kept[:] = idle[:] = 1
    del idle
    before = memory_mb("RssAnon")
    del pool
    assert before - memory_mb("RssAnon") > 45 and kept.all()
    del kept
    assert before - memory_mb("RssAnon") > 90


def test_a_growing_pool_makes_few_blocks_and_frees_the_outgrown():
    sizes = []
    pool = BufferPool(lambda size: sizes.append(size) or np.empty(size, np.uint8), growing=True)
    for size in (1000, 10, 1040, 2000, 2001, 5):
        assert len(pool.take(size)) == size
    assert sizes == [2000, 4002] and idle_bytes(pool) == 4002
