"""`processes=`, and `stats()`."""

import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import tensoryard as ty
from tensoryard.runtime import polls
from tests.format.test_clean import mount_a_small_disk
from tests.launch import run_alone
from tests.loader.test_batches import of_every_type
from tests.samples import numbers, same, table_of


def with_pid(record, rng):
    return {**record, "pid": os.getpid()}


def pids_of(batches):
    return {pid for batch in batches for pid in batch["pid"].tolist()}


def running(pids):
    def state(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        except OSError:
            return "Z"

    return [pid for pid in pids if state(pid) != "Z"]


def shared_memory():
    return Path("/proc/self/maps").read_text().count("memfd:tensoryard")


def test_batches_are_those_of_threads(location):
    table, offset = of_every_type(40, location), 3

    def extras(batch, rng):
        large = torch.full((300, 300), batch.ids[0]).T
        return {
            **batch,
            "extras": {"large": large, "wide": batch.ids.expand(2, -1), "none": torch.ones(0, 3)},
        }

    options = {
        "transforms": {"image": [ty.RandomCrop(4), lambda image: image + offset, ty.RandomHorizontalFlip()]},
        "map": lambda record, rng: {**record, "draw": rng.random()},
        "batch_transforms": [extras],
    }
    expected = list(ty.Loader(table, 7, "quasi_random", **options))
    for ours, theirs in zip(
        list(ty.Loader(table, 7, "quasi_random", processes=2, **options)), expected, strict=True
    ):
        assert same(dict(ours), dict(theirs)) and torch.equal(ours.ids, theirs.ids)
        assert ours["image"].stride() == theirs["image"].stride()


def test_mixtures_of_sequences_work_too():
    documents = table_of({"tokens": ty.Array("uint16", (None,))}, [[range(n % 9) for n in range(60)]])
    data = ty.mix({"a": (ty.sequences(documents, 8), 2), "b": (ty.sequences(documents, 8, eos=9), 1)})
    expected, batches = (list(ty.Loader(data, 4, "random", processes=n, id_columns=True)) for n in (0, 1))
    assert same([dict(batch) for batch in batches], [dict(batch) for batch in expected])


def test_global_generators_are_seeded_for_each_sample():
    def foreign(_):
        return [random.random(), np.random.rand(), torch.rand(()).item()]

    def draws(processes, batch_size):
        loader = ty.Loader(numbers(6), batch_size, processes=processes, transforms={"x": [foreign]})
        return [draw for _ in range(2) for batch in loader for sample in batch["x"] for draw in sample]

    assert len(set(first := draws(1, 6))) == 36 and first == draws(2, 2)


def test_processes_last_across_epochs_and_peeks_and_end_with_the_loader():
    before, loader = shared_memory(), ty.Loader(numbers(16), 1, processes=2, map=with_pid)
    pids = pids_of(loader)
    assert len(pids) == 2 and os.getpid() not in pids
    batches = iter(loader)
    peeked = pids_of([next(iter(loader))])
    assert pids_of(batches) == pids == pids_of(loader) and not running(peeked)
    del loader, batches
    assert not running(pids) and shared_memory() == before


def test_a_dropped_iterator_ends_its_processes_even_if_they_are_stuck(tmp_path):
    def stuck(record, rng):
        if record["x"] > 4:  # The first five are under way at once, and one may wait behind any other.
            (tmp_path / "stuck").touch()
            time.sleep(999)
        return with_pid(record, rng)

    before, loader = shared_memory(), ty.Loader(numbers(16), 1, processes=2, map=stuck)
    batches = iter(loader)
    pids = pids_of([next(batches)])
    assert any((tmp_path / "stuck").exists() for _ in polls(60))
    del batches
    assert not running(pids)
    assert any(shared_memory() == before for _ in polls(60))


def batches_beyond_the_room_in_dev_shm():
    def enlarge(x):
        return x.expand(5 << 20)

    if not mount_a_small_disk(Path("/dev/shm")):
        return None
    room = shutil.disk_usage("/dev/shm").total
    loader = ty.Loader(numbers(4), 2, processes=1, transforms={"x": [enlarge]})
    return [(batch["x"].nbytes > max(room, 64 << 20), batch["x"][:, -1].tolist()) for batch in loader]


def test_a_small_dev_shm_is_no_trouble():
    if (batches := run_alone(batches_beyond_the_room_in_dev_shm)) is None:
        pytest.skip("needs the right to make a mount namespace")
    assert batches == [(True, [0, 1]), (True, [2, 3])]


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("fault", "error", "cause"),
    [
        (lambda: fail(KeyError("mine")), KeyError, "mine"),
        (lambda: fail(NeedsTwo(1, 2)), RuntimeError, "NeedsTwo: 1 and 2"),
        (lambda: fail(StopIteration()), RuntimeError, "StopIteration"),
        (threading.Lock, TypeError, "must pickle"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), RuntimeError, "killed by SIGKILL"),
        (lambda: os._exit(7), RuntimeError, "exited with code 7 while it made a batch; to debug"),
    ],
)
def test_a_failure_reaches_the_loop_and_the_loader_can_go_on(fault, error, cause):
    loader, seen = (
        ty.Loader(numbers(6), 1, processes=1, transforms={"x": [lambda x: fault() if x == 3 else x]}),
        [],
    )
    with pytest.raises(error, match=cause) as raised:
        for batch in loader:
            seen += batch.ids.tolist()
    assert error is not KeyError or "in fail" in str(raised.value.__cause__)
    loader.transforms = None
    loader.load_state_dict(loader.state_dict())
    assert seen + [batch["x"].item() for batch in loader] == list(range(6))


STUCK = """
import os, signal, sys, time, tensoryard as ty
signal.signal(signal.SIGINT, signal.default_int_handler)
writer = ty.TableWriter(None, {"x": ty.Array("int64")})
writer.put_batch([range(9)])
def stuck(x):
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(999)
loader = ty.Loader(writer.close(), 1, processes=2, transforms={"x": [stuck]})
try:
    next(iter(loader))
except KeyboardInterrupt:
    os.write(1, b"interrupted\\n")
next(iter(loader))
"""


def test_ctrl_c_and_a_killed_parent_leave_no_process():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", STUCK], start_new_session=True, **pipes) as job:
        try:
            first = [int(job.stdout.readline()) for _ in range(2)]
            os.killpg(job.pid, signal.SIGINT)  # As a terminal does.
            assert job.stdout.readline() == b"interrupted\n" and not running(first)
            second = [int(job.stdout.readline()) for _ in range(2)]
        finally:
            job.kill()
        assert any(not running(second) for _ in polls(60))
        assert job.stderr.read() == b""


def slow(x):
    time.sleep(0.02)
    return x


@pytest.mark.parametrize("processes", [0, 1])
def test_stats_name_the_step_that_holds_the_loop_up(processes, monkeypatch, recwarn):
    monkeypatch.setattr("tensoryard.loader._stats._LEAST_WAIT_SECONDS", 0.1)
    loader = ty.Loader(numbers(10), 2, workers=0, processes=processes, transforms={"x": [slow]})
    assert len([*loader, *loader]) == 10
    stats = loader.stats()
    steps = [(step["column"], step["name"], step["native"]) for step in stats["steps"]]
    assert steps == [(None, "read", True), ("x", "decode", True), ("x", "slow", False)]
    assert stats["samples"] == 20 and stats["steps"][2]["seconds"] >= 0.4 and stats["wait_seconds"] > 0
    warned = [str(each.message) for each in recwarn if each.category is UserWarning]
    assert ["'slow' of 'x'" in text and "processes=" in text for text in warned] == [True] * (not processes)
