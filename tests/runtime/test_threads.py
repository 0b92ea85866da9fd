import gc
import os
import threading
import time
import weakref
from concurrent.futures import CancelledError
from itertools import count

import pytest
import torch

from tensoryard.runtime import Threads, Worker, for_each, local_ranks, start_thread, while_wanted
from tests.launch import run_alone


def test_for_each_overlaps_its_calls_and_keeps_their_order():
    all_begun = threading.Barrier(4, timeout=60)
    assert for_each(lambda n: [all_begun.wait(), n * n][1], range(8), 4) == [n * n for n in range(8)]


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failure_drops_the_rest_and_its_frames_go_without_the_collector(failing):
    both_begun, begun = threading.Barrier(2, timeout=60), []

    def work(number):
        begun.append(weakref.ref(held := threading.Event()))
        if number < 2:
            both_begun.wait()
        if number == failing:
            raise KeyError(held)
        time.sleep(0.01)

    gc.disable()
    try:
        with pytest.raises(KeyError):
            for_each(work, range(10_000), 2)
        assert len(begun) < 10_000 and not any(reference() for reference in begun)
    finally:
        gc.enable()


def test_closing_threads_ends_the_running_job_and_cancels_the_others():
    begun = threading.Event()
    with Threads(1) as threads:
        assert threads.submit(lambda: 5).result() == 5
        endless = threads.submit(lambda: [begun.set() for _ in while_wanted(count())])
        queued = threads.submit(lambda: 6)
        assert begun.wait(60) and not queued.wait(0.01)
    for task in endless, queued, threads.submit(lambda: 7):
        with pytest.raises(CancelledError):
            task.result()


def test_without_threads_a_job_runs_at_once_and_ctrl_c_is_not_put_off():
    def interrupted():
        raise KeyboardInterrupt

    threads = Threads(0)
    assert threads.submit(threading.current_thread).result() is threading.current_thread()
    assert threads.submit(lambda: 1 / 0).done()
    with pytest.raises(KeyboardInterrupt):
        threads.submit(interrupted)


def test_a_dropped_worker_finishes_its_jobs_in_order():
    worker, order, go = Worker(), [], threading.Event()
    worker.submit(go.wait)
    tasks = [worker.submit(lambda n=n: order.append(n)) for n in range(100)]
    del worker
    go.set()
    assert tasks[-1].wait(60) and order == list(range(100))


def test_a_thread_hands_over_its_exception():
    with pytest.raises(ZeroDivisionError):
        start_thread(lambda: 1 / 0, "test").result()


def _failed_forks(in_a_pool):
    torch.set_num_threads(1)  # From now on, torch sets up each thread that uses it.
    values, all_begun = torch.ones(100_000), threading.Barrier(4, timeout=60)

    def job():
        all_begun.wait()
        return values.sum()

    failed = 0
    for _ in range(30):
        if not (child := os.fork()):
            try:
                threads = Threads(4)
                tasks = [threads.submit(job) if in_a_pool else start_thread(job, "test") for _ in range(4)]
                os._exit(sum(task.result() != len(values) for task in tasks).item())
            finally:
                os._exit(1)
        failed += os.waitpid(child, 0)[1] != 0
    return failed


@pytest.mark.parametrize("in_a_pool", [False, True])
def test_threads_of_a_forked_process_may_first_use_torch_at_the_same_time(in_a_pool):
    assert run_alone(_failed_forks, in_a_pool) == 0


def test_the_ranks_of_a_machine_are_read_from_the_launcher(monkeypatch):
    for text, expected in ("", 1), ("8", 8), (" 2\n", 2):
        monkeypatch.setenv("LOCAL_WORLD_SIZE", text)
        assert local_ranks() == expected
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "0")
    with pytest.raises(ValueError, match="LOCAL_WORLD_SIZE is '0'"):
        local_ranks()
