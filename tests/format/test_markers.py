"""A killed writer's leftovers are cleaned. A lost manifest is refused, and nothing is deleted."""

import itertools
import os
import shutil
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import torch

import tensoryard as ty
from tensoryard.format import clean, erase, read_manifest
from tensoryard.storage import LocalFolder, open_storage
from tests.checkpoint.support import state_at
from tests.checkpoint.test_steps import saved
from tests.cli.test_cli import facts, run
from tests.format.support import faulty, files_in, killed_writer, lose_newest_manifest
from tests.samples import numbers
from tests.table.test_writer import NUMBERS, column

FIXTURES = Path(__file__).parent / "fixtures"
LOST = "lacks a manifest.*clean --force"


def assert_refused(path, *calls):
    before = files_in(path)
    for call in calls:
        with pytest.raises(ty.CorruptError, match=LOST):
            call()
    for command in "info", "verify", "clean":
        assert "lacks a manifest" in run(command, path, code=1).stderr
    assert files_in(path) == before


def by_flushes(path):
    with ty.TableWriter(path, NUMBERS) as writer:
        writer.put([0])
        writer.flush()
        writer.put_batch([[1, 2]])


def by_a_job_that_was_killed_in_a_later_flush(path):
    writer = ty.RankWriter(path, NUMBERS, "resume")
    for ids in [0], [1, 2]:
        writer.put_batch([ids], ids=ids)
        writer.flush()
    writer.put([3], id=3)
    with faulty(0, "after"), pytest.raises(OSError):  # Its first call sets the marker.
        writer.flush()
    assert any("-writing-" in name for name in open_storage(path).names())


def by_gathers(path):
    for values in [0], [1, 2]:
        writer = ty.RankWriter(path, NUMBERS, "append")
        writer.put_batch([values])
        writer.gather()


def by_packs(path):
    for values in [0], [1, 2]:
        ty.pack([{"x": value} for value in values], path, NUMBERS, workers=0, mode="append")


@pytest.mark.parametrize(
    "write", [by_flushes, by_a_job_that_was_killed_in_a_later_flush, by_gathers, by_packs]
)
def test_a_table_without_its_newest_manifest(location, write):
    write(location)
    killed_writer(location, 0)
    table = ty.open(location)
    assert column(table) == [0, 1, 2]
    lose_newest_manifest(location)
    assert_refused(
        location,
        lambda: ty.open(location),
        table.verify,
        lambda: ty.TableWriter(location, NUMBERS, "overwrite"),
    )
    assert facts("clean", location, "--force")["records"] == 2
    assert column(ty.open(location)) == [0]


def test_a_run_without_its_newest_manifest(location):
    checkpoints = saved(location, 1, 2, keep=1)
    lose_newest_manifest(f"{location}/step-00000002")
    assert_refused(
        location,
        lambda: ty.load(f"{location}/step-00000002"),
        lambda: ty.Checkpoints(location).restore(state_at(0)),
        lambda: saved(location, 3),
        lambda: (checkpoints.save(3, {}), checkpoints.wait()),
    )
    run("clean", location, "--force")
    assert saved(location, 3).steps() == [3]


@pytest.mark.parametrize("older_saves", [1, 3])
def test_a_checkpoint_that_was_copied_over_an_older_one(tmp_path, older_saves):
    for step in range(older_saves):
        ty.save(state_at(step), tmp_path / "old")
    ty.save(state_at(9), tmp_path / "new")
    shutil.copytree(tmp_path / "new", path := tmp_path / "old", dirs_exist_ok=True)
    assert_refused(path, lambda: ty.load(path), lambda: ty.save({}, path))


@pytest.mark.parametrize("release", ["b3f4abc", "eadea57", "markers"])
def test_what_a_release_stored_opens_beside_the_leftovers_of_its_killed_writers(tmp_path, release):
    shutil.copytree(FIXTURES / f"killed-{release}", tmp_path, dirs_exist_ok=True)
    table, steps, has_markers = tmp_path / "table", tmp_path / "run", release == "markers"
    assert column(ty.open(table)) == [0, 1, 2] and facts("verify", table)["in_no_manifest"]["records"] == 2
    assert not facts("verify", table, "--strict", code=1)["ok"]
    if not has_markers:  # Nothing tells them from a copy that lacks a manifest.
        before = files_in(tmp_path)
        assert all("--force" in run("clean", path, code=1).stderr for path in (table, steps))
        assert files_in(tmp_path) == before
    assert len(facts("clean", table, *["--force"] * (not has_markers))["deleted"]) == 2
    checkpoints, state = ty.Checkpoints(steps), {"x": torch.tensor([0])}
    assert checkpoints.restore(state) == state["x"] == 3
    for step in range(4, 9):
        checkpoints.save(step, state)
    assert checkpoints.steps() == ([*range(1, 9)] if has_markers else [1, 2, 3, 6, 7, 8])


def test_a_given_keep_takes_over_only_the_newest_steps_of_an_earlier_release(tmp_path):
    shutil.copytree(FIXTURES / "killed-eadea57" / "run", tmp_path, dirs_exist_ok=True)
    doubtful = files_in(tmp_path / "step-00000004")
    assert saved(tmp_path, 5, 6, 7, keep=2).steps() == [1, 6, 7]
    assert files_in(tmp_path / "step-00000004") == doubtful


@pytest.mark.parametrize("mode", ["before", "after", "killed"])
def test_no_failure_of_a_table_writer_looks_like_a_lost_manifest(location, mode):
    def write(path):
        with ty.TableWriter(path, NUMBERS, "overwrite") as writer:
            writer.put([1])
            with suppress(OSError):
                writer.flush()
            writer.put([2])
        clean(open_storage(path))

    for at in itertools.count():
        with mock.patch("os.fsync"):
            numbers(1, path := f"{location}/{at}")
        with faulty(at, mode) as failed, suppress(OSError):
            write(path)
        assert column(ty.open(path)) in ([[0], [1], [1, 2]] if failed else [[1, 2]])
        if not failed:
            break
    assert at > 15


def test_a_reader_beside_any_call_of_a_writer_sees_no_loss(tmp_path, monkeypatch):
    """Its first listing is the worst that a race can give: the parts of one moment, and no marker."""

    def look(real):
        def method(storage, *arguments):
            if not busy:
                busy.append([name for name in names(storage) if "-writing" not in name])
                real(storage, *arguments)
                with mock.patch.object(LocalFolder, "names_from", return_value=(busy[0], False)):
                    looks.append(read_manifest(storage).number)
                return busy.clear()
            return real(storage, *arguments)

        return method

    busy, looks, names = [], [], LocalFolder.names
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr("tensoryard.format._clean._FILES_AT_ONCE", 1)
    for name in "touch", "write", "create", "delete":
        monkeypatch.setattr(LocalFolder, name, look(getattr(LocalFolder, name)))
    by_flushes(tmp_path)
    ty.TableWriter(tmp_path, NUMBERS, "overwrite").close()
    clean(open_storage(tmp_path))
    by_gathers(tmp_path / "erased")
    erase(open_storage(tmp_path / "erased"))
    assert len(looks) > 25 and os.listdir(tmp_path / "erased") == []


def test_a_rank_that_writes_on_after_its_save_was_removed_leaves_nothing(tmp_path, monkeypatch):
    def removed_first(*arguments, write=LocalFolder.write):
        monkeypatch.undo()
        erase(open_storage(tmp_path))
        write(*arguments)

    monkeypatch.setattr(LocalFolder, "write", removed_first)
    with pytest.raises(ty.Error, match="cleaned during this save"):
        ty.save(state_at(1), tmp_path)
    assert os.listdir(tmp_path) == []
