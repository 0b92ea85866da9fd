"""`processes=`, and `stats()`."""

import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import tensoryard as ty
from tensoryard.loader import Batch
from tensoryard.runtime import polls
from tests.format.test_clean import mount_a_small_disk
from tests.launch import run_alone
from tests.loader.test_batches import of_every_type
from tests.samples import images, numbers, picture, same, table_of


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
        "transforms": {
            "image": [ty.RandomCrop(4), lambda image: image + offset, ty.RandomHorizontalFlip()],
            "boxes": [],
        },
        "map": lambda record, rng: {**record, "draw": rng.random()},
        "batch_transforms": [extras],
    }
    expected = list(ty.Loader(table, 7, "quasi_random", processes=0, **options))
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

    def draws(batch_size, skipped=0, **options):
        loader = ty.Loader(numbers(6), batch_size, transforms={"x": [foreign]}, **options)
        loader.skip(skipped)
        return [draw for _ in range(2) for batch in loader for sample in batch["x"] for draw in sample]

    assert len(set(first := draws(6))) == 36 and first == draws(2, processes=2)
    assert draws(2, skipped=1, workers=2) == first[6:]

    def after_seeding(work):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        return work(), foreign(None)

    assert after_seeding(lambda: draws(3, workers=0)) == after_seeding(lambda: first)


def test_seeding_by_hand_keeps_an_image_and_its_mask_together():
    def both(record, rng):
        seed, draws = int(rng.integers(2**31)), []
        for _ in range(2):
            torch.manual_seed(seed)
            time.sleep(0.001)
            draws.append(torch.rand(()))
        return {"draws": torch.stack(draws)}

    draws = torch.cat([batch["draws"] for batch in ty.Loader(numbers(40), 2, map=both, workers=3)])
    assert draws[:, 0].equal(draws[:, 1]) and len(draws[:, 0].unique()) == 40


def test_only_python_steps_get_processes_by_default():
    loader = ty.Loader(images([picture(8, 8)] * 4), 1, transforms={"image": [ty.CenterCrop(4)]}, workers=2)
    assert loader.processes == 0
    loader.transforms = {"image": [lambda image: os.getpid()]}
    pids = {pid for batch in loader for pid in batch["image"]}
    assert loader.processes == len(pids) == 2 and os.getpid() not in pids and not running(pids)
    for options in {"processes": 0}, {"workers": 0}:
        assert pids_of(ty.Loader(numbers(4), 1, map=with_pid, **options)) == {os.getpid()}


def test_each_epoch_sees_what_the_program_has_changed_but_not_its_modes():
    def step(record, rng):
        return {"x": strength, "dtype": str((torch.ones(1, 1) @ torch.ones(1, 1)).dtype)}

    loader = ty.Loader(numbers(2), 2, map=step)
    for strength in range(3):
        with torch.autocast("cpu"):
            (batch,) = loader
        assert (batch["x"].tolist(), batch["dtype"]) == ([strength] * 2, ["torch.float32"] * 2)


def in_a_daemon_off_the_main_thread():
    multiprocessing.current_process().daemon = True  # It may then start no multiprocessing.Process.
    loader = ty.Loader(numbers(4), 2, map=lambda record, rng: {"x": -record["x"]})
    with ThreadPoolExecutor() as pool:
        return pool.submit(lambda: [batch["x"].tolist() for batch in loader]).result()


def test_a_daemonic_parent_and_any_thread_may_fork():
    assert run_alone(in_a_daemon_off_the_main_thread) == [[0, -1], [-2, -3]]


def test_a_fork_is_not_stuck_behind_another_threads_cached_property():
    class Slow(Batch):
        def _label(self, name):
            entered.set(), may_leave.wait()

    entered, may_leave = threading.Event(), threading.Event()
    threading.Thread(target=lambda: Slow().ids).start()
    try:
        entered.wait()
        (batch,) = ty.Loader(numbers(2), 2, batch_transforms=[lambda batch, rng: {"x": batch.ids + 1}])
    finally:
        may_leave.set()
    assert batch["x"].tolist() == [1, 2]


def test_a_step_that_reads_another_table(location):
    other = numbers(4, location)
    options = {"map": lambda record, rng: other[3 - int(record["x"])]}
    if str(location).startswith("s3://"):
        with pytest.raises(RuntimeError, match="forked worker process cannot; pass processes=0"):
            list(ty.Loader(numbers(4), 4, **options))
        options["processes"] = 0
    assert [batch["x"].tolist() for batch in ty.Loader(numbers(4), 4, **options)] == [[3, 2, 1, 0]]


def test_processes_last_across_epochs_and_peeks_and_end_with_the_loader():
    before, loader = shared_memory(), ty.Loader(numbers(16), 1, processes=2, map=with_pid)
    pids = pids_of(loader)
    assert len(pids) == 2 and os.getpid() not in pids
    batches = iter(loader)
    next(batches)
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
        (threading.Lock, TypeError, "must pickle.*processes=0"),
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


@pytest.mark.parametrize("processes", [None, 2])
def test_an_interrupt_while_the_work_starts_leaves_no_process(processes, monkeypatch):
    def interrupted(prefetcher, count):
        pids.extend(prefetcher._processes._pids)
        raise KeyboardInterrupt

    pids, loader = [], ty.Loader(numbers(4), 1, workers=2, processes=processes, map=with_pid)
    with monkeypatch.context() as patch:
        patch.setattr("tensoryard.loader._prefetch.Prefetcher._submit", interrupted)
        with pytest.raises(KeyboardInterrupt) as _held:
            iter(loader)
    assert len(pids) == 2 and not running(pids)
    assert len(list(loader)) == 4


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
