"""A signal to one rank stops all at one step."""

import gc
import itertools
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tensoryard as ty
from tensoryard.checkpoint._preemption import Preemption
from tests.launch import run_ranks
from tests.namespace import require_isolation


@pytest.fixture
def earlier_calls():
    calls = []
    earlier = signal.signal(signal.SIGUSR1, lambda *_: calls.append(1))
    yield calls
    signal.signal(signal.SIGUSR1, earlier)


def test_one_process_stops_at_once_and_other_handlers_still_run(tmp_path, earlier_calls):
    assert not ty.Checkpoints(tmp_path).stop_requested(1)
    ty.Checkpoints(tmp_path, signals=[signal.SIGUSR1])  # Dropped, so its handler must not get in the way.
    checkpoints = ty.Checkpoints(tmp_path, signals=[signal.SIGUSR1])
    assert not checkpoints.stop_requested(1)
    signal.raise_signal(signal.SIGUSR1)
    assert checkpoints.stop_requested(2) and checkpoints.stop_requested(3) and earlier_calls == [1]
    del checkpoints
    gc.collect()
    signal.raise_signal(signal.SIGUSR1)
    assert earlier_calls == [1, 1]


def preempted(rank, folder):
    stops = []
    for victim, in_step in ((0, True), (2, True), (1, False)):
        checkpoints = ty.Checkpoints(folder, signals=[signal.SIGTERM])
        with mock.patch.object(Preemption, "_agree", side_effect=AssertionError):
            assert not any(checkpoints.stop_requested(0) for _ in range(100))
        dist.barrier()
        for step in itertools.count(1):
            # Ranks that run no collectives drift apart.
            dist.all_reduce(torch.ones(1)) if in_step else time.sleep(0.002 * (1 + rank))
            if (rank, step) == (victim, 5):
                os.kill(os.getpid(), signal.SIGTERM)
            if checkpoints.stop_requested(step):
                break
        stops.append(step)
        dist.barrier()
    if (child := os.fork()) == 0:  # A worker of a data loader, say, which must stay killable.
        signal.raise_signal(signal.SIGTERM)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
    return stops


def test_all_ranks_stop_at_the_same_step(tmp_path):
    first, *others = run_ranks(preempted, 3, tmp_path)
    assert others == [first, first] and all(5 <= step <= 6 for step in first[:2]) and first[2] >= 5


JOB = """
import itertools, pathlib, signal, time, torch.distributed as dist, tensoryard as ty
dist.init_process_group("gloo")
checkpoints = ty.Checkpoints("run", signals=[signal.SIGUSR1])
dist.barrier()
pathlib.Path("started").touch()
step = next(step for step in itertools.count() if time.sleep(0.01) or checkpoints.stop_requested(step))
checkpoints.save(step, {"step": step})
checkpoints.wait()
"""


def test_the_guides_command_for_slurm_saves_after_the_early_signal(tmp_path):
    require_isolation()
    guide = (Path(__file__).parents[2] / "docs" / "guides" / "cluster.md").read_text()
    early, options = re.search(r"--signal=(\w+)@\d+\nsrun torchrun (.*) \\\n", guide).groups()
    (tmp_path / "job.py").write_text(JOB)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, *options.split(), "--nproc-per-node=2", "job.py"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as job:
        while not (tmp_path / "started").exists() and job.poll() is None:
            time.sleep(0.05)
        job.send_signal(signal.Signals["SIG" + early])
        log = job.communicate()[1]
    state = {"step": None}
    assert ty.Checkpoints(tmp_path / "run").restore(state) == state["step"] is not None, log
