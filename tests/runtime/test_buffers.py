import copy
import gc
import os
import threading
from collections import deque

import numpy as np
import pytest
import torch

from tensoryard.runtime._buffers import SPARE_BYTES, BufferPool, Claim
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


def counting_pool(sizes, **options):
    return BufferPool(lambda size: sizes.append(size) or np.empty(size, np.uint8), **options)


def run_jobs(claim, jobs, at_once):
    """Each job is a list of sizes."""
    held = deque(maxlen=at_once - 1)
    for sizes in jobs:
        held.append([claim.take(size) for size in sizes])
        claim.count_jobs(1, at_once)


def test_a_claim_keeps_what_its_jobs_need_at_once_until_it_dies():
    made = []
    pool = counting_pool(made)
    claim = Claim(pool)
    for _ in range(3):
        run_jobs(claim, [[70 * MB, 70 * MB, 50 * MB, 100]] * 60, at_once=40)
        assert len(made) == 4 * 40
    del claim
    pool.take(100)
    assert idle_bytes(pool) <= SPARE_BYTES + 4 * 70 * MB


def test_results_that_were_kept_do_not_enlarge_a_claim():
    pool, kept = counting_pool([]), []
    claim = Claim(pool)
    for _ in range(200):
        kept.append(claim.take(50 * MB))
        claim.count_jobs(1, at_once=3)
    kept.clear()
    assert idle_bytes(pool) <= SPARE_BYTES + (4 + 2 * 3) * 50 * MB


def test_jobs_of_varying_sizes_seldom_need_a_new_block():
    made, sizes = [], np.random.default_rng(0).lognormal(np.log(80 * MB), 0.4, (2, 1000, 1)).astype(int)
    pool = counting_pool(made)
    claim = Claim(pool)
    run_jobs(claim, sizes[0].tolist(), at_once=10)
    made.clear()
    run_jobs(claim, sizes[1].tolist(), at_once=10)
    assert len(made) < 20 and idle_bytes(pool) < 4 * 10 * sizes.mean()


def test_a_copy_of_a_pool_has_its_own_memory():
    claim = Claim(BufferPool())
    claim.take(1000)
    assert copy.deepcopy(claim).take(1000).ctypes.data != claim.take(1000).ctypes.data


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
    pool = counting_pool(sizes, growing=True)
    for size in (1000, 10, 1040, 2000, 2001, 5):
        assert len(pool.take(size)) == size
    assert sizes == [2000, 4002] and idle_bytes(pool) == 4002
