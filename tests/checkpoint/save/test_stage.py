"""Saves with a stage, or with a cap on the memory that they hold."""

import errno
import os
import signal
import threading
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import tensoryard as ty
from tensoryard.checkpoint._run import Run
from tensoryard.checkpoint.save import ChunkWriter, _chunk_writer, _save, _stage
from tensoryard.storage import LocalFolder
from tensoryard.transfer import _staging
from tests.checkpoint.support import assert_same, data_parts, full, leftovers, state_at
from tests.format.support import files_in
from tests.format.test_clean import mount_a_small_disk
from tests.launch import Died, processes, run_alone, run_ranks
from tests.support import flip_bit, memory_mb, reset_peak_memory


@pytest.fixture
def stage(tmp_path):
    return tmp_path / "stage"


def staged_files(stage):
    """They have no names, but this process's descriptors lead to them."""
    paths = Path("/proc/self/fd").iterdir()
    return [path for path in paths if os.path.realpath(path).startswith(f"{stage}/")]


def staged_bytes(stage):
    return sum(path.stat().st_size for path in staged_files(stage))


@contextmanager
def held_up(owner, name):
    """Inside, that method waits wherever the background calls it."""
    real, may_go_on, caller = getattr(owner, name), threading.Event(), threading.current_thread()

    def method(*arguments):
        assert threading.current_thread() is caller or may_go_on.wait(60)
        return real(*arguments)

    with mock.patch.object(owner, name, method):
        try:
            yield
        finally:
            may_go_on.set()


def mixed(step):
    values = torch.arange(60_000.0) + step
    return {
        "step": step,
        "frozen": torch.arange(30_000),
        "turned": values.clone().view(200, 300).T,
        "odd": values[:1001].to(torch.uint8),
        "empty": torch.empty(0, 3),
        "text": str(step) * 2000,
        **{f"layer{n}": values[n::7].double() for n in range(7)},
    }


def scramble(state):
    for value in state.values():
        if isinstance(value, torch.Tensor):
            value.fill_(7)


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize(
    "is_staged, cap", [(True, None), (True, 200_000), (False, 0), (False, 200_000), (True, 1 << 30)]
)
def test_the_state_may_change_once_save_returns(tmp_path, stage, monkeypatch, is_staged, cap, incremental):
    monkeypatch.setattr(_save, "CHUNK_BYTES", 50_000)
    monkeypatch.setattr(_chunk_writer, "PART_BYTES", 250_000)
    monkeypatch.setattr(_stage, "_LEAST_FILE_BYTES", 100_000)
    monkeypatch.setattr(_stage, "_READ_BYTES", 16_384)
    options = {"stage": stage if is_staged else None, "host_memory": cap, "incremental": incremental}
    checkpoints = ty.Checkpoints(tmp_path, keep=1, **options)
    for step in 1, 2:
        with held_up(Run, "begin_save"), held_up(ChunkWriter, "write"):
            checkpoints.save(step, state := mixed(step))
            scramble(state)
        assert checkpoints.steps() == [step]  # Which waits.
        assert_same(ty.load(path := tmp_path / f"step-{step:08d}"), mixed(step))
        assert leftovers(path) == [] and staged_files(stage) == []
    checkpoints.wait()
    assert any(part["name"].count("-") == 3 for part in data_parts(path)) == incremental  # A linked one.


@pytest.mark.parametrize("cap, expected", [(None, 160_000), (100_000, 80_000), (200_000, 0)])
def test_a_staged_save_returns_before_it_begins_in_the_folder(location, stage, cap, expected):
    checkpoints = ty.Checkpoints(location, stage=stage, host_memory=cap)
    checkpoints.save(1, state_at(1))
    checkpoints.wait()
    before = files_in(location)
    with held_up(Run, "begin_save"):
        checkpoints.save(2, state_at(2))
        assert staged_bytes(stage) == expected and files_in(location) == before
    checkpoints.restore(state := state_at(0))
    assert_same(state, state_at(2))


def test_the_stage_holds_one_save_however_fast_they_come(tmp_path, stage):
    checkpoints, sizes, real = ty.Checkpoints(tmp_path, keep=None, stage=stage), [], _stage.Stage.put

    def put(*arguments):
        real(*arguments)
        sizes.append(staged_bytes(stage))

    with mock.patch.object(_stage.Stage, "put", put):
        for step in range(5):
            checkpoints.save(step, state_at(step))
    assert checkpoints.steps() == [0, 1, 2, 3, 4] and sizes == [160_000] * 5


def test_a_forked_child_does_not_keep_the_room(tmp_path, stage):
    checkpoints = ty.Checkpoints(tmp_path, stage=stage)
    with held_up(Run, "begin_save"):
        checkpoints.save(1, state_at(1))
        inherited = os.dup(int(staged_files(stage)[0].name))
    checkpoints.wait()
    with open(inherited, "rb"):
        assert os.fstat(inherited).st_blocks == 0


@pytest.mark.parametrize("elements", [1000, 3 << 20])  # S3 takes the larger in several requests.
@pytest.mark.parametrize("damage", [lambda path: flip_bit(path, 3000), lambda path: os.truncate(path, 3000)])
def test_damage_in_the_stage_is_never_committed(location, stage, damage, elements):
    checkpoints = ty.Checkpoints(location, keep=1, stage=stage)
    checkpoints.save(1, state_at(1))
    checkpoints.wait()
    before = files_in(location)
    with held_up(Run, "begin_save"):
        checkpoints.save(2, {"w": torch.ones(elements)})
        damage(staged_files(stage)[0])
    with pytest.raises(ty.CorruptError, match=f"the stage {stage}"):
        checkpoints.wait()
    assert files_in(location) == before and staged_files(stage) == []


def test_a_failed_copy_is_raised_and_frees_the_stage(tmp_path, stage):
    checkpoints = ty.Checkpoints(tmp_path, stage=stage)
    with mock.patch.object(LocalFolder, "write", side_effect=OSError("disk full")):
        checkpoints.save(1, state_at(1))
        assert checkpoints.latest() is None and staged_files(stage) == []
    with pytest.raises(OSError, match="disk full"):
        checkpoints.save(2, state_at(2))
    assert checkpoints.latest() == 2


@pytest.mark.parametrize("cap", [None, 100_000])
@pytest.mark.parametrize("call", ["write", "create"])
def test_a_failure_that_is_not_raised_yet_keeps_no_copy(tmp_path, stage, cap, call):
    _staging._snapshot_pool.cache_clear()
    checkpoints = ty.Checkpoints(tmp_path, stage=cap and stage, host_memory=cap)

    def fail(*_):  # A mock would keep its arguments.
        raise OSError("disk full")

    with mock.patch.object(LocalFolder, call, fail):
        checkpoints.save(1, state_at(1))
        assert checkpoints.latest() is None
    idle_blocks = len(_staging._snapshot_pool(torch.device("cpu"))._idle)
    with pytest.raises(OSError, match="disk full"):
        checkpoints.wait()
    assert idle_blocks == 1


def test_a_save_inside_one_that_writes_is_refused(tmp_path):
    checkpoints, real = ty.Checkpoints(tmp_path, host_memory=0), LocalFolder.write

    def interrupted(*arguments):
        with pytest.raises(RuntimeError, match="signals="):
            checkpoints.save(2, state_at(2))
        real(*arguments)

    with held_up(ChunkWriter, "write"), mock.patch.object(LocalFolder, "write", interrupted):
        checkpoints.save(1, state_at(1))
        LocalFolder.write = real  # For the index, which is written in the background.
    assert checkpoints.steps() == [1]


def overfill_a_stage(folder, stage):
    if not mount_a_small_disk(stage):
        return False
    checkpoints = ty.Checkpoints(folder, stage=stage)
    with pytest.raises(OSError, match="the stage needs room") as raised:
        checkpoints.save(1, {"w": torch.ones(1 << 20)})
    assert (raised.value.errno, raised.value.filename) == (errno.ENOSPC, str(stage))
    checkpoints.save(2, {"w": torch.ones(200_000)})  # Most of the disk.
    assert checkpoints.steps() == [2]
    return True


def test_a_full_stage_is_an_error_and_gets_its_room_back(tmp_path, stage):
    stage.mkdir()
    if not run_alone(overfill_a_stage, tmp_path / "run", stage):
        pytest.skip("needs the right to mount a small disk")


def die_during_the_copy(folder, stage):
    checkpoints = ty.Checkpoints(folder, keep=1, stage=stage)
    checkpoints.save(1, state_at(1))
    checkpoints.wait()
    _stage._Staged._read = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    checkpoints.save(2, state_at(2))
    checkpoints.wait()


def test_a_killed_job_leaves_nothing_in_the_stage(tmp_path, stage):
    stage.mkdir()
    (stage / "notes").write_text("the user's")
    assert isinstance(run_alone(die_during_the_copy, tmp_path / "run", stage, may_die=True), Died)
    assert os.listdir(stage) == ["notes"]
    ty.Checkpoints(tmp_path / "run").restore(state := state_at(0))
    assert_same(state, state_at(1))


def end_during_the_copy(folder, stage):
    real = Run.begin_save
    Run.begin_save = lambda *arguments: threading.main_thread().join() or real(*arguments)
    ty.Checkpoints(folder, stage=stage).save(1, state_at(1))


def test_the_exit_waits_for_the_copy(tmp_path, stage):
    job = processes.Process(target=end_during_the_copy, args=(tmp_path / "run", stage))
    job.start()
    job.join(60)
    assert job.exitcode == 0
    assert_same(ty.load(tmp_path / "run/step-00000001"), state_at(1))


def save_on_two_ranks(rank, folder, stage):
    mesh = init_device_mesh("cpu", (2,))

    def state_of(step):
        sharded = distribute_tensor(torch.arange(10_000) + step, mesh, [Shard(0)])
        return {**state_at(step), "sharded": sharded}

    with held_up(Run, "begin_save"):
        (checkpoints := ty.Checkpoints(folder, stage=stage)).save(0, state_of(0))
        share = staged_bytes(stage)
    checkpoints.wait()
    # Ranks need not have the same settings, nor the same need for them.
    settings = [{}, {"stage": stage}, {"host_memory": 50_000}, {"host_memory": 150_000}, {"host_memory": 0}]
    for step in range(1, 6):
        checkpoints = ty.Checkpoints(folder, incremental=step > 2, **settings[(step + rank) % 5])
        checkpoints.save(step, state := state_of(step))
        scramble(state)
        assert checkpoints.restore(state) == step
        assert_same(full(state), full(state_of(step)))

    checkpoints = ty.Checkpoints(folder, stage=stage)
    full_disk = mock.patch.object(_stage, "write_directly", side_effect=OSError(errno.ENOSPC, "Full"))
    with (
        full_disk if rank else nullcontext(),
        pytest.raises((ty.PeerError, OSError)[rank], match="needs room"),
    ):
        checkpoints.save(6, state_of(6))
        checkpoints.wait()
    assert checkpoints.latest() == 5 and staged_files(stage) == []
    dist.barrier()
    return share


def test_ranks_stage_only_their_shares_and_fail_together(location, stage):
    assert run_ranks(save_on_two_ranks, 2, location, stage) == [120_000, 120_000]


def peaks_beyond_the_state(folder):
    state, peaks = {"plain": torch.ones(48 << 20), "turned": torch.ones(4 << 10, 4 << 10).T}, []
    before = memory_mb("VmRSS")
    for number, (stage, cap) in enumerate([(folder, None), (None, 64 << 20), (folder, 64 << 20)]):
        reset_peak_memory()
        checkpoints = ty.Checkpoints(folder / str(number), stage=stage, host_memory=cap)
        checkpoints.save(1, state)
        checkpoints.wait()
        peaks.append(memory_mb("VmHWM") - before - ((cap or 0) >> 20))
    return peaks


def test_memory_keeps_its_cap(big_folder):
    peaks = run_alone(peaks_beyond_the_state, big_folder)
    assert max(peaks) < 80  # The writers' buffers. The state has 256 MB.


@pytest.mark.parametrize("cap", [-1, "8GB", True, float("nan")])
def test_a_cap_must_be_a_number_of_bytes(tmp_path, cap):
    with pytest.raises(ValueError, match="host_memory must be a number of bytes"):
        ty.Checkpoints(tmp_path, host_memory=cap)


def test_a_stage_that_cannot_serve_is_refused_at_once(tmp_path):
    for stage in "s3://bucket/stage", "", True:
        with pytest.raises(ValueError, match="stage must be the path of a folder"):
            ty.Checkpoints(tmp_path, stage=stage)
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="the stage must be a folder that this process can write to"):
        ty.Checkpoints(tmp_path, stage=tmp_path / "file/stage")
