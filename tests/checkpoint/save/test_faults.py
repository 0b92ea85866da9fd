"""Failures and kills at any moment of a save, and what a save costs in memory."""

import gc
import itertools
import os
import random
import signal
import tempfile
import threading
import time
from contextlib import suppress
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tensoryard as ty
from tensoryard.checkpoint._folders import listed_steps
from tensoryard.checkpoint.save import Draft, _draft
from tensoryard.storage import LocalFolder, open_storage
from tests.checkpoint.support import assert_same, data_parts, leftovers, state_at
from tests.cli.test_cli import run
from tests.format.support import faulty, files_in
from tests.launch import Died, run_alone, run_ranks
from tests.support import memory_mb, reset_peak_memory

FROZEN = torch.arange(50_000)


class OnePath:
    def __init__(self, path, **_):
        self.path = path

    def save(self, step):
        ty.save(state_at(step), self.path)

    def load(self):
        return ty.load(self.path)

    def assert_tidy(self, step):
        assert leftovers(self.path) == []


class Steps(OnePath):
    def __init__(self, path, timeout=120):
        self.path, self.timeout = path, timeout

    def save(self, step):
        checkpoints = ty.Checkpoints(self.path, keep=1, timeout=self.timeout)
        checkpoints.save(step, state_at(step))
        checkpoints.wait()

    def load(self):
        step = ty.Checkpoints(self.path).restore(state := state_at(-1))
        assert step == state["step"]
        return state

    def assert_tidy(self, step):
        if open_storage(self.path).is_local:  # A server may list a prefix for a while after its last key.
            assert os.listdir(self.path) == [f"step-{step:08d}"]
        assert {name.partition("/")[0] for name, _ in files_in(self.path)} == {f"step-{step:08d}"}
        assert leftovers(f"{self.path}/step-{step:08d}") == []


class Linked(Steps):
    """Links a part at every save, and has rules of retention that must read metrics."""

    def limits(self):
        return {}

    def save(self, step):
        checkpoints = ty.Checkpoints(
            self.path,
            1,
            timeout=self.timeout,
            keep_best=("step", "max", 1),
            incremental=True,
            **self.limits(),
        )
        checkpoints.save(step, {**state_at(step), "frozen": FROZEN}, metrics={"step": step})
        checkpoints.wait()

    def load(self):
        step = ty.Checkpoints(self.path).restore(state := {**state_at(-1), "frozen": None})
        assert step == state["step"] and torch.equal(state.pop("frozen"), FROZEN)
        return state

    def assert_tidy(self, step):
        super().assert_tidy(step)
        assert step == 0 or any(
            part["name"].count("-") == 3 for part in data_parts(f"{self.path}/step-{step:08d}")
        )


class Capped(Steps):
    """Writes some of its chunks before `save` returns, and some after."""

    def save(self, step):
        checkpoints = ty.Checkpoints(self.path, keep=1, timeout=self.timeout, host_memory=50_000)
        checkpoints.save(step, state_at(step))
        checkpoints.wait()


class Staged(Linked):
    def limits(self):
        return {"stage": tempfile.gettempdir()}


def fail_every_call(rank, path, kind, mode, victim):
    saver, together = kind(path), dist.barrier if dist.is_initialized() else lambda: None
    with mock.patch("os.fsync"):
        for at in itertools.count():
            old, new = 2 * at, 2 * at + 1
            saver.save(old)
            saver.assert_tidy(old)
            together()
            raised = False
            with faulty(at if rank == victim else 1 << 30, mode) as failed:
                try:
                    saver.save(new)
                except (OSError, ty.PeerError) as error:
                    raised = True
                    assert "No space" in str(error) and isinstance(error, OSError) == (rank == victim)
            counts = torch.tensor([bool(failed), raised], dtype=torch.int64)
            if dist.is_initialized():
                dist.all_reduce(counts)
                assert counts[1] in (0, dist.get_world_size())
            found = saver.load()
            assert_same(found, state_at(found["step"]))
            assert found["step"] in ((old, new) if raised else (new,))
            together()
            if not counts[0]:
                return at


@pytest.mark.parametrize("mode", ["before", "after", "killed"])
@pytest.mark.parametrize("kind", [OnePath, Steps, Linked])
def test_a_failure_at_any_storage_call_leaves_the_old_or_the_new(tmp_path, kind, mode):
    assert fail_every_call(0, tmp_path, kind, mode, 0) > 15


@pytest.mark.parametrize("kind", [Capped, Staged])
def test_so_does_a_kill_at_any_call_with_a_cap_or_a_stage(tmp_path, kind):
    assert fail_every_call(0, tmp_path, kind, "killed", 0) > 15


def fail_on_each_rank(rank, folder):
    cases = [(OnePath, "killed", 0), (Steps, "before", 1), (Linked, "after", 1), (Capped, "before", 1)]
    return [fail_every_call(rank, f"{folder}/{number}", *case) for number, case in enumerate(cases)]


def test_a_failure_on_one_rank_reaches_all(tmp_path):
    assert min(run_ranks(fail_on_each_rank, 2, tmp_path)[0]) >= 2


@pytest.mark.parametrize("kind", [OnePath, Steps])
def test_a_job_that_dies_in_every_save_leaves_no_pile(tmp_path, kind):
    kind(tmp_path).save(0)
    for step in range(1, 6):
        with mock.patch.object(Draft, "commit", side_effect=KeyboardInterrupt), suppress(KeyboardInterrupt):
            kind(tmp_path).save(step)
    assert (
        len(list(tmp_path.rglob("*.safetensors"))) == 3
    )  # A part and an index, and the last attempt's part.


@pytest.mark.parametrize("new", [2, 6])
def test_a_kill_while_going_back_leaves_the_old_latest_or_the_new(tmp_path, new):
    for at in itertools.count():
        checkpoints = ty.Checkpoints(tmp_path / str(at), keep=None)
        with mock.patch("os.fsync"):
            for step in (1, 5, 6):
                checkpoints.save(step, state_at(step))
            checkpoints.restore(state := state_at(0), step=1)
        with faulty(at, "killed") as failed, suppress(OSError):
            checkpoints.save(new, state_at(new))
            checkpoints.wait()
        assert checkpoints.restore(state) == state["step"] in (new, 6)
        with mock.patch("os.fsync"):
            run("clean", tmp_path / str(at))
        aside = [ty.load(path)["step"] for path in (tmp_path / str(at)).glob("rewound-*")]  # Whole or gone.
        assert {5, 6} <= {*aside, *checkpoints.steps()}
        if not failed:
            break
    assert listed_steps(open_storage(tmp_path / str(at))) == [1, new] and sorted(aside) == [5, 6]


def save_until_killed(rank, folder, victims, seed):
    """Saves in turns to one path and to a folder of steps. Returns the last step that was acknowledged.

    The second rank has a stage.
    """
    savers, step = (OnePath(f"{folder}/one"), (Linked, Staged)[rank](f"{folder}/steps")), 10_000 * seed
    start = time.monotonic()
    for saver in savers:
        saver.save(step)
    dist.barrier()  # Or the kill could come while the other rank still ends those saves.
    if rank in victims:
        delay = random.Random(seed).uniform(0, 2 * (time.monotonic() - start))
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
    savers[1].timeout = 1
    dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout = timedelta(seconds=1)
    with pytest.raises(ty.PeerError):
        while True:
            for saver in savers:
                saver.save(step + 1)
            step += 1
    time.sleep(600 if rank in victims else 0)  # On a very slow machine the timeout may come before the kill.
    return step


def test_kill_9_at_random_moments(tmp_path):
    kill_at_random_moments(tmp_path, rounds=3)


def kill_at_random_moments(folder, rounds):
    for seed, victims in enumerate([(0, 1), (0,), (1,), (0, 1)] * rounds):
        results = run_ranks(save_until_killed, 2, folder, victims, seed, may_die=True)
        assert [isinstance(result, Died) for result in results] == [rank in victims for rank in range(2)]
        acknowledged = max([10_000 * seed, *(result for result in results if isinstance(result, int))])
        for saver in (OnePath(f"{folder}/one"), Linked(f"{folder}/steps")):
            found = saver.load()
            assert_same(found, state_at(found["step"]))
            assert found["step"] >= acknowledged
    for saver in (OnePath(f"{folder}/one"), Linked(f"{folder}/steps")):
        saver.save(10**6 - 1)  # One rank cuts other chunks than two, so this one links nothing.
        saver.save(10**6)
        saver.assert_tidy(10**6)


def die_at_the_first_link(rank, folder):
    def link_and_die(*paths, real=os.link):
        real(*paths)
        os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch("os.link", link_and_die):
        Steps(folder).save(1)


def test_the_next_job_removes_what_a_killed_probe_for_hard_links_left(tmp_path):
    Steps(tmp_path).save(0)
    assert isinstance(run_ranks(die_at_the_first_link, 1, tmp_path, may_die=True)[0], Died)
    assert len(list(tmp_path.glob("manifest-*.tmp"))) == 2
    (tmp_path / "manifest-of-mine.tmp").write_text("mine")
    Steps(tmp_path).save(1)
    assert sorted(os.listdir(tmp_path)) == ["manifest-of-mine.tmp", "step-00000001"]


def test_of_two_jobs_that_save_to_one_path_the_overtaken_one_fails(location, monkeypatch):
    def commit(*arguments, real=Draft.commit):
        monkeypatch.setattr(Draft, "commit", real)
        ty.save(state_at(2), location)
        real(*arguments)

    monkeypatch.setattr(Draft, "commit", commit)
    monkeypatch.setattr(_draft, "LATE_FILE_SECONDS", 0)
    with pytest.raises(FileNotFoundError, match="no other job"):
        ty.save(state_at(1), location)
    assert_same(ty.load(location), state_at(2))
    assert leftovers(location) == []


def test_a_failed_save_is_raised_by_the_next_call(tmp_path):
    checkpoints = ty.Checkpoints(tmp_path)
    with mock.patch.object(LocalFolder, "write", side_effect=OSError("disk full")):
        checkpoints.save(1, state_at(1))
        assert checkpoints.latest() is None
    with pytest.raises(OSError, match="disk full"):
        checkpoints.save(2, state_at(2))
    checkpoints.wait()
    assert checkpoints.latest() == 2


def repeated_saves(folder):
    checkpoints, state, sizes = ty.Checkpoints(folder, keep=1), {"w": torch.ones(2 << 20)}, []
    for step in range(50):
        checkpoints.save(step, state)
        if step in (9, 49):
            checkpoints.wait()
            gc.collect()
            sizes.append((memory_mb("RssAnon"), len(os.listdir("/proc/self/fd"))))
    return sizes


def test_fifty_background_saves_keep_memory_flat(tmp_path):
    (early_mb, early_files), (late_mb, late_files) = run_alone(repeated_saves, tmp_path)
    assert late_mb < early_mb + 8 and late_files == early_files


def test_a_replaced_checkpoint_gives_its_room_back(tmp_path):
    for value in range(2):
        ty.save({"w": torch.full((3 << 20,), float(value))}, tmp_path)
    assert leftovers(tmp_path) == []
    _draft.wait_for_freeing()
    assert not [
        fd for fd in os.listdir("/proc/self/fd") if str(tmp_path) in os.path.realpath(f"/proc/self/fd/{fd}")
    ]


def peak_beyond_the_state(path):
    state = {"plain": torch.ones(80 << 20), "turned": torch.ones(8 << 10, 10 << 10).T}  # 320 MB each.
    reset_peak_memory()
    before = memory_mb("VmRSS")
    ty.save(state, path)
    ty.load(path, into=state)
    with mock.patch.object(LocalFolder, "map", return_value=None):
        ty.load(path, into=state)
    ty.export(path, path / "hub", dtype="bfloat16", max_shard_size="200MB")
    ty.load(path / "hub", into=state, cast=True)
    return memory_mb("VmHWM") - before


def test_saving_and_loading_need_little_memory(big_folder):
    assert run_alone(peak_beyond_the_state, big_folder) < 256


def left_by_a_load(path):
    gc.disable()
    state = {"plain": torch.ones(32 << 20)}
    ty.save(state, path)
    before = memory_mb("RssAnon")
    with mock.patch.object(LocalFolder, "map", return_value=None):
        ty.load(path, into=state)
    return memory_mb("RssAnon") - before


def test_a_load_frees_its_buffers_without_the_collector(big_folder):
    assert run_alone(left_by_a_load, big_folder) < 8
