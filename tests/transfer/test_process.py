"""Exit, Ctrl-C and fork with transfers in flight."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch

import tensoryard as ty
from tests.launch import run_alone
from tests.transfer.conftest import held

START = """
import signal, sys, threading, time, traceback, torch, tensoryard as ty
signal.signal(signal.SIGINT, signal.default_int_handler)
rows = ty.HostRows((4096, 256), path=sys.argv[1])
"""


def run_script(script, path):
    command = [sys.executable, "-c", START + script, path]
    return subprocess.run(command, capture_output=True, text=True, timeout=180)


def test_exit_finishes_pushes_and_reports_a_failure_that_nobody_saw(tmp_path):
    script = """
rows._stream._worker.submit(lambda: time.sleep(0.3))
rows.push(torch.ones(4096, 256), torch.arange(4096))
broken = ty.HostRows((1,))
broken._stream._queue.entered = lambda event: time.sleep(0.3) or 1 / 0
broken.pull([0])

def gather_for_ever(table=torch.ones(64, 256), dst=torch.empty(64, 256), index=torch.arange(64).numpy()):
    gather, arguments = ty._native.rows.gather, (table.data_ptr(), 1024, index, 1024, dst.data_ptr(), 1)
    while True:
        gather(*arguments)
threading.Thread(target=gather_for_ever, daemon=True).start()
"""
    ended = run_script(script, tmp_path / "rows")
    assert ended.returncode == 0 and "nothing waited for it: ZeroDivisionError" in ended.stderr
    table = ty.HostRows((4096, 256), path=tmp_path / "rows").state_dict()["rows"]
    assert table.all()


def test_ctrl_c_cuts_the_wait_at_exit_short_without_a_crash(tmp_path):
    script = """
def interrupt_the_wait():
    main = threading.main_thread().ident
    while "_finish_at_exit" not in "".join(traceback.format_stack(sys._current_frames()[main])):
        time.sleep(0.01)
    time.sleep(0.1)
    signal.raise_signal(signal.SIGINT)
dst, index = torch.empty(4096, 256), torch.arange(4096)
table = rows.state_dict()["rows"]
rows._stream._worker.submit(interrupt_the_wait)
for _ in range(1000):
    rows._stream._worker.submit(lambda: time.sleep(0.01))
    ty.async_read(table, dst, index, stream=rows._stream)
rows.push(torch.ones(1, 256), [0])
"""
    ended = run_script(script, tmp_path / "rows")
    assert ended.returncode in (0, -signal.SIGINT) and "KeyboardInterrupt" in ended.stderr
    assert not ty.HostRows((4096, 256), path=tmp_path / "rows").pull([0]).wait().any()


def interrupt_often():
    rows, index = ty.HostRows((64, 16)), torch.arange(64)
    rows.pull(index).wait()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for turn in range(300):
        with pytest.raises(KeyboardInterrupt):  # One that got lost would leave the loop running.
            signal.setitimer(signal.ITIMER_REAL, 1e-5 * (turn + 1))
            for _ in range(100_000):
                rows.push(torch.full((64, 16), float(turn)), index)
                rows.pull(index).wait()
                rows.synchronize()
        assert len(rows.pull(index).wait().unique()) == 1

    with held(rows._stream), pytest.raises(KeyboardInterrupt):
        pull = rows.pull(index)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        pull.wait()
    return pull.wait().shape


def test_ctrl_c_at_any_moment_is_raised_and_leaves_the_table_usable():
    assert run_alone(interrupt_often) == (64, 16)


def fork_in_flight():
    rows = ty.HostRows((2,))
    rows._stream._worker.submit(lambda: time.sleep(0.1))
    push = rows.push(torch.ones(1), [0])
    if (child := os.fork()) == 0:
        try:
            push.wait()
            rows.push(torch.full((1,), 2.0), [1])
            os._exit(int(rows.pull([0, 1]).wait().sum()))
        finally:
            os._exit(99)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), rows.pull([0, 1]).wait().tolist()


def test_a_forked_child_has_the_whole_table_and_its_own_thread():
    assert run_alone(fork_in_flight) == (3, [1, 0])
