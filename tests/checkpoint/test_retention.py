"""Which steps stay, and a reader beside a job that saves."""

import gc
import math
from unittest import mock

import pytest
import torch

import tensoryard as ty
from tensoryard.checkpoint import _background, _folders
from tensoryard.checkpoint.load import Reads
from tensoryard.storage import LocalFolder, open_storage
from tests.checkpoint.support import assert_same, state_at
from tests.cli.test_cli import facts


def saved(location, losses, **options):
    """Each step by a job of its own, as after a restart."""
    for step, loss in losses.items():
        checkpoints = ty.Checkpoints(location, **options)
        checkpoints.save(step, state_at(step), metrics=None if loss is None else {"loss": loss})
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


def test_the_best_step_stays_best_when_it_is_saved_again_without_metrics(location):
    rules = {"keep": 1, "keep_best": ("loss", "min", 1)}
    for losses in ({1: 1}, {1: None}, {2: 2}):
        checkpoints = saved(location, losses, **rules)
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
    with pytest.warns(UserWarning, match=r"goes by 'loss', but the metrics are \['val_loss'\]"):
        checkpoints.save(1, {}, metrics={"val_loss": 1})
    checkpoints.wait()


@pytest.mark.parametrize(
    ("options", "step", "aside"),
    [({"keep": None}, 20, [30, 40]), ({"keep": None}, 30, [30, 40]), ({"keep_every": 40}, 25, [40])],
)
@pytest.mark.filterwarnings("ignore:.*the old step 30 is set aside")
def test_going_back_warns_and_sets_aside_what_was_meant_to_stay(location, options, step, aside):
    checkpoints = saved(location, dict.fromkeys((20, 30, 40)), **options)
    checkpoints.restore(state_at(0), step=20)
    with pytest.warns(
        UserWarning, match="went back to step 20.*step 40 is set aside as rewound-step-00000040"
    ):
        checkpoints.save(step, state_at(-1))
        assert checkpoints.steps() == sorted({20, step})
    names = sorted(open_storage(location).names("rewound"))
    assert_same([ty.load(f"{location}/{name}") for name in names], [state_at(old) for old in aside])


def test_going_back_warns_of_the_steps_between_that_it_deletes(location):
    checkpoints = saved(location, dict.fromkeys((10, 20, 30)))
    checkpoints.restore(state_at(0), step=10)
    with pytest.warns(UserWarning, match="went back to step 10: step 20 is deleted$"):
        checkpoints.save(35, state_at(35))
        assert checkpoints.steps() == [10, 30, 35]


def test_going_back_twice_sets_aside_both_steps_of_one_number(location):
    checkpoints = saved(location, dict.fromkeys((1, 2)), keep=None)
    for value in (3, 4):
        checkpoints.restore(state_at(0), step=1)
        with pytest.warns(UserWarning, match="the old step 2 is set aside"):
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


@pytest.mark.parametrize(
    ("file", "remedy"),
    [
        ("step-100/.metadata", "dcp.convert"),
        ("checkpoint-5/model.safetensors", "into=model"),
        ("./model.safetensors.index.json", "into=model"),
    ],
)
def test_another_tools_checkpoints_are_not_taken_for_an_empty_folder(location, file, remedy):
    folder, name = file.split("/")
    open_storage(location).write("log-1.txt", [b"x"], 1)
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
