"""Which steps stay, and a reader beside a job that saves."""

import errno
import gc
import math
import os
from unittest import mock

import pytest
import torch

import tensoryard as ty
from tensoryard.checkpoint import _background, _folders
from tensoryard.checkpoint.load import Reads
from tensoryard.storage import LocalFolder, _local, open_storage
from tests.checkpoint.support import assert_same, flipped, rewrite, state_at
from tests.cli.test_cli import facts
from tests.format.support import files_in
from tests.launch import run_ranks


def saved(location, losses, **options):
    """Each step by a job of its own, as after a restart."""
    for step, loss in losses.items():
        checkpoints = ty.Checkpoints(location, **options)
        checkpoints.save(step, state_at(step), metrics={"loss": loss})
        checkpoints.wait()
    return checkpoints


def test_keep_every(location):
    assert saved(location, dict.fromkeys(range(1, 9)), keep=2, keep_every=3).steps() == [3, 6, 7, 8]


@pytest.mark.parametrize(("mode", "kept", "best"), [("min", [2, 4, 8], 2), ("max", [3, 6, 8], 6)])
def test_the_best_steps_stay_and_nan_is_never_best(location, mode, kept, best):
    losses = {1: math.nan, 2: torch.tensor(1.0), 3: 3, 4: 1.0, 5: 1.0, 6: math.inf, 7: None, 8: math.nan}
    checkpoints = saved(location, losses, keep=1, keep_best=("loss", mode, 2))
    assert (checkpoints.steps(), checkpoints.best()) == (kept, best)
    info = facts("info", location)
    assert info["best"]["step"] == best and info["metrics"]["8"] == {"loss": "nan"}


def test_a_step_that_is_saved_again_has_its_new_metrics(location):
    checkpoints = ty.Checkpoints(location, keep=1, keep_best=("loss", "min", 1))
    assert checkpoints.best() is None
    for step, loss in ((1, 5), (1, 1), (2, 3), (3, 4)):
        checkpoints.save(step, state_at(step), metrics={"loss": loss})
    assert checkpoints.steps() == [1, 3]


def test_the_best_step_stays_best_when_it_is_saved_again_without_its_metric(location):
    rules = {"keep": 1, "keep_best": ("loss", "min", 1)}
    saved(location, {1: 1}, **rules)
    checkpoints = ty.Checkpoints(location, **rules)
    for metrics in None, {"bleu": 3}:
        checkpoints.save(checkpoints.restore(state_at(0)), state_at(1), metrics=metrics)
    checkpoints.save(2, state_at(2), metrics={"loss": 2})
    assert (checkpoints.steps(), checkpoints.best()) == ([1, 2], 1)


def test_a_damaged_step_that_is_saved_again_has_its_new_metrics(tmp_path):
    checkpoints = saved(tmp_path, {1: 2, 2: 9}, keep=1, keep_best=("loss", "min", 1))
    max((tmp_path / "step-00000002").glob("manifest-*")).write_text("{")
    for step, loss in ((2, 1), (3, 5)):
        checkpoints.save(step, state_at(step), metrics={"loss": loss})
    assert checkpoints.steps() == [2, 3]


def test_bad_rules_and_metrics(location):
    for options in (
        {"keep_every": 0},
        {"signals": 15},
        {"signals": ["SIGTERM"]},
        {"signals": [9]},
        {"keep_best": "loss"},
        {"keep_best": ("loss", "low", 1)},
        {"keep_best": ("loss", "min", 0)},
    ):
        with pytest.raises(ValueError, match=next(iter(options))):
            ty.Checkpoints(location, **options)
    with pytest.raises(ValueError, match="keep_best"):
        ty.Checkpoints(location).best()
    checkpoints = ty.Checkpoints(location, keep_best=("loss", "min", 1))
    with pytest.raises(TypeError, match="'loss' to a Tensor"):
        checkpoints.save(1, {}, metrics={"loss": torch.ones(2)})
    for metrics in None, {"val_loss": 1}:
        with pytest.raises(ty.MismatchError, match="goes by 'loss', but the metrics are.*'loss': None"):
            checkpoints.save(1, {}, metrics=metrics)
    assert checkpoints.steps() == []


def test_the_rules_are_stored_and_each_holds_until_another_is_given(location):
    losses = {step: abs(step - 3) for step in range(1, 12)}
    assert saved(location, losses, keep=2, keep_every=5, keep_best=("loss", "min", 1)).steps() == [
        3,
        5,
        10,
        11,
    ]
    other = ty.Checkpoints(location)
    other.save(other.restore(state_at(0)) + 1, state_at(12))
    assert (other.steps(), other.best()) == ([3, 5, 10, 11, 12], 3)
    with pytest.raises(ty.MismatchError, match="goes by 'loss'"):
        other.save(13, state_at(13), metrics={"los": 0})
    assert saved(location, {13: 9}, keep=1).steps() == [3, 5, 10, 13]
    assert saved(location, {14: 9}, keep_every=None).steps() == [3, 14]
    assert saved(location, {15: 9, 16: 9}, keep=None, keep_best=None).steps() == [3, 14, 15, 16]
    assert saved(location, {17: 9}).steps() == [3, 14, 15, 16, 17]


def test_a_step_whose_metrics_cannot_be_read_stays(location):
    saved(location, {1: 0, 2: 5}, keep=1, keep_best=("loss", "min", 1))
    rewrite(f"{location}/step-00000001", "manifest-00000001.json", flipped(-30))
    checkpoints = saved(location, {3: 4, 4: 6})
    assert checkpoints.steps() == [1, 3, 4]
    with pytest.raises(ty.CorruptError, match="Step 1 may be the best"):
        checkpoints.best()
    rewrite(f"{location}/step-00000001", "manifest-00000001.json", flipped(-30))
    assert checkpoints.best() == 1


def with_metrics_of_their_own(rank, folder):
    checkpoints = ty.Checkpoints(folder, keep=1, keep_best=("loss", "min", 1))
    for step, losses in enumerate([(2, 2), (1, 9), (3, None)]):
        checkpoints.save(step, {}, metrics={"loss": losses[rank]} if losses[rank] else None)
    with pytest.raises(ty.MismatchError, match="goes by 'loss'"):
        checkpoints.save(3, {})
    return checkpoints.best()


def test_metrics_are_averaged_over_the_ranks_that_pass_them(tmp_path):
    assert run_ranks(with_metrics_of_their_own, 2, tmp_path) == [0, 0]
    assert facts("info", tmp_path)["metrics"] == {"0": {"loss": 2}, "2": {"loss": 3}}


@pytest.mark.parametrize("step", [20, 21, 30, 45])
def test_going_back_sets_every_later_step_aside(location, step):
    checkpoints = saved(location, dict.fromkeys((20, 30, 40)))
    checkpoints.restore(state_at(0), step=20)
    checkpoints.save(step, state_at(-1))
    assert checkpoints.steps() == sorted({20, step})
    names = sorted(open_storage(location).names("rewound"))
    assert_same([ty.load(f"{location}/{name}") for name in names], [state_at(30), state_at(40)])


def test_only_a_job_that_has_the_run_to_itself_and_restored_a_whole_step_goes_back(location):
    trainer, evaluator, borrower = saved(location, {100: 1, 200: 1}), *map(ty.Checkpoints, [location] * 2)
    evaluator.restore(state_at(0), step=100)
    trainer.save(300, state_at(300))
    trainer.wait()
    borrower.restore(torch.zeros(5000, dtype=torch.int64), step=100, key="a")
    before = files_in(location)
    for job, cause in (evaluator, "another job saves there"), (borrower, "restore the whole"):
        with pytest.raises(ty.MismatchError, match=cause):
            job.save(101, state_at(101))
    assert files_in(location) == before


def test_a_step_is_replaced_only_by_the_object_that_saved_or_restored_it(location):
    first, second = (saved(location, {99: 1}), ty.Checkpoints(location))
    second.save(second.restore(state_at(0)), state_at(99))
    second.wait()
    first.save(100, state_at(100))
    first.wait()
    for late in second, second, ty.Checkpoints(location):
        with pytest.raises(ty.MismatchError, match="neither saved nor restored"):
            late.save(100, state_at(-1))
            late.wait()
    assert_same(ty.load(f"{location}/step-00000100"), state_at(100))


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("options", [{"strict": False}, {"rename": dict.fromkeys("abcd")}])
def test_a_step_that_was_restored_in_part_is_neither_replaced_nor_gone_back_to(tmp_path, step, options):
    saved(tmp_path, {1: 1, 2: 1})
    evaluator, part = ty.Checkpoints(tmp_path), {"step": None}
    evaluator.restore(part, step, **options)
    with pytest.raises(ty.MismatchError, match="restore the whole|nor restored whole"):
        evaluator.save(step, part)
    evaluator.save(3, part)
    assert evaluator.steps() == [1, 2, 3]


def test_going_back_twice_sets_aside_both_steps_of_one_number(location):
    checkpoints = saved(location, dict.fromkeys((1, 2)), keep=None)
    for value in (3, 4):
        checkpoints.restore(state_at(0), step=1)
        checkpoints.save(2, state_at(value))
        checkpoints.wait()
    names = ("rewound-step-00000002", "rewound-step-00000002-2", "step-00000002")
    assert_same([ty.load(f"{location}/{name}") for name in names], [state_at(n) for n in (2, 3, 4)])


def test_a_save_looks_at_few_steps_however_many_are_kept(tmp_path):
    checkpoints, looks = ty.Checkpoints(tmp_path, keep_every=1, keep_best=("loss", "min", 1)), []
    for step in range(12):
        with mock.patch.object(_folders, "read_manifest", wraps=_folders.read_manifest) as read:
            checkpoints.save(step, {}, metrics={"loss": step})
            checkpoints.wait()
        looks.append(read.call_count)
    assert looks[-1] == looks[4]


@pytest.mark.parametrize("moment", [(_folders, "step_kind"), (Reads, "run")])
def test_a_step_that_is_retired_under_a_reader_means_look_again(location, monkeypatch, moment):
    def overtaken(*arguments):
        monkeypatch.setattr(*moment, real)
        saved(location, {next(steps): None}, keep=1)
        return real(*arguments)

    saved(location, {1: None})
    steps, real, state = iter((2, 3)), getattr(*moment), state_at(0)
    monkeypatch.setattr(*moment, overtaken)
    assert ty.Checkpoints(location).restore(state) == 2
    assert_same(state, state_at(2))
    if moment[1] == "step_kind":
        monkeypatch.setattr(*moment, overtaken)
        assert facts("info", location)["steps"] == [3]


@pytest.mark.parametrize("module, call", [(os, "listdir"), (_local, "open"), (os, "fstat")])
def test_a_stale_file_handle_means_look_again(tmp_path, monkeypatch, module, call):
    def retired_by_another_host(*arguments, **keywords):
        if "step-00000001" not in str(arguments) and call != "fstat":
            return real(*arguments, **keywords)
        monkeypatch.undo()
        saved(tmp_path, {2: None}, keep=1)
        raise OSError(errno.ESTALE, "Stale file handle")

    saved(tmp_path, {1: None})
    real, state = getattr(module, call, open), state_at(0)
    monkeypatch.setattr(module, call, retired_by_another_host, raising=False)
    assert ty.Checkpoints(tmp_path).restore(state) == state["step"] in (1, 2)
    assert ty.Checkpoints(tmp_path).steps() == [2]
    monkeypatch.setattr(os, "listdir", mock.Mock(side_effect=OSError(errno.ESTALE, "Stale file handle")))
    with pytest.raises(OSError, match="Stale"):  # A mount that is gone is no empty folder.
        ty.Checkpoints(tmp_path).restore(state)


@pytest.mark.parametrize(
    ("file", "remedy"),
    [
        ("step-100/.metadata", "dcp.convert"),
        ("checkpoint-5/model.safetensors", "into=model"),
        ("./model.safetensors.index.json", "into=model"),
        ("./last.ckpt", "last.ckpt.*tensoryard.load"),
        ("./epoch_9.pt", "epoch_9.pt.*tensoryard.load"),
        ("checkpoints/best.pth", "best.pth"),
    ],
)
def test_another_tools_checkpoints_are_not_taken_for_an_empty_folder(location, file, remedy):
    folder, name = file.split("/")
    open_storage(location).write("log-1.txt", [b"x"], 1)
    open_storage(location).write("tokens.pt", [b"x"], 1)
    assert ty.Checkpoints(location).restore({}) is None
    open_storage(f"{location}/{folder}".removesuffix("/.")).write(name, [b"x"], 1)
    with pytest.raises(ty.MismatchError, match=remedy):
        ty.Checkpoints(location).restore({})


@pytest.mark.parametrize("thread_starts", [False, True])
def test_a_save_after_an_interrupt_waits_for_the_interrupted_one(tmp_path, thread_starts):
    def interrupted(job, name, real=_background.start_thread):
        if thread_starts:
            real(job, name)
        raise KeyboardInterrupt

    def write(storage, *arguments, real=LocalFolder.write):
        order.append(storage.where()[-1])
        real(storage, *arguments)

    checkpoints, order = ty.Checkpoints(tmp_path), []
    with mock.patch.object(LocalFolder, "write", write):
        with mock.patch.object(_background, "start_thread", interrupted), pytest.raises(KeyboardInterrupt):
            checkpoints.save(1, state_at(1))
        checkpoints.save(2, state_at(2))
        checkpoints.wait()
    assert order == ["1", "1", "2", "2"] and checkpoints.steps() == [1, 2]


def test_the_collector_runs_while_a_save_or_a_load_waits(tmp_path):
    def noting(real):
        return lambda *arguments: (enabled.append(gc.isenabled()), real(*arguments))[1]

    enabled = []
    with mock.patch.multiple(
        LocalFolder,
        **{name: noting(getattr(LocalFolder, name)) for name in ("write", "create", "read_ranges")},
    ):
        ty.save(state_at(1), tmp_path)
        ty.load(tmp_path, into=state_at(0))
    assert enabled and all(enabled)
