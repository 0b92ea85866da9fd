"""Clean-ups and commits on real disks: full ones, mounts without links, and races."""

import ctypes
import errno
import json
import os
import shutil
import sys
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import tensoryard as ty
from tensoryard.format import _clean, _commit, _manifest, clean, erase, read_manifest
from tensoryard.storage import LocalFolder, _local, open_storage
from tests.cli.test_cli import facts, run
from tests.format.support import killed_writer
from tests.launch import run_alone
from tests.samples import numbers
from tests.table.test_writer import NUMBERS, column

CONTENT_IN = Path(__file__).parent / "fixtures" / "table-v1-content-in"


def stalled_writer(path):
    """One that has written a part and not committed it."""
    writer = ty.TableWriter(path, NUMBERS, mode="append")
    writer.put_batch([np.arange(5_000)])
    writer._parts.spill()
    return writer


def mount_a_small_disk(path):
    """In a mount namespace of this process's own."""
    libc, new_namespace, private_throughout = ctypes.CDLL(None), 0x20000, (1 << 18) | (1 << 14)
    return (
        libc.unshare(new_namespace) == 0
        and libc.mount(None, b"/", None, private_throughout, None) == 0
        and libc.mount(b"tmpfs", bytes(path), b"tmpfs", 0, b"size=1m") == 0
    )


def fill(path):
    with suppress(OSError), open(path / "filler", "ab", buffering=0) as file:
        while True:
            file.write(bytes(512))
    assert os.statvfs(path).f_bavail == 0


def clean_and_save_on_a_full_disk(path):
    if not mount_a_small_disk(path):
        return False
    numbers(3, path / "table")
    stalled = stalled_writer(path / "table")
    fill(path)
    assert sum(clean(open_storage(path / "table")).values()) > 40_000
    assert sorted(p.suffix for p in (path / "table").iterdir()) == [".json", ".json", ".safetensors"]
    with pytest.raises(ty.Error, match="was cleaned"), stalled:
        pass
    assert column(ty.open(path / "table")) == [0, 1, 2]

    (path / "filler").unlink()
    ty.save({"x": torch.zeros(9)}, path / "state")
    killed_writer(path / "state", 100_000)
    fill(path)
    ty.save({"x": torch.ones(9)}, path / "state")
    assert ty.load(path / "state")["x"].all()
    return True


def test_a_disk_with_no_free_byte_is_cleaned(tmp_path):
    if not run_alone(clean_and_save_on_a_full_disk, tmp_path):
        pytest.skip("needs the right to mount a small disk")


@pytest.mark.parametrize("moment", ["before its draft", "before its link", "before the markers"])
def test_the_fence_holds_without_room_for_a_manifest(tmp_path, monkeypatch, moment):
    numbers(3, tmp_path)
    stalled, create, link, touch = (
        stalled_writer(tmp_path),
        LocalFolder.create,
        _local.link,
        LocalFolder.touch,
    )

    def clean_without_room():
        def no_room(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setattr(LocalFolder, "create", no_room)
            return clean(open_storage(tmp_path))

    def commit_first(*arguments):
        monkeypatch.setattr(LocalFolder, "touch", touch)
        with monkeypatch.context() as patch:
            patch.setattr(LocalFolder, "create", create)
            stalled.flush()
        touch(*arguments)

    if moment == "before the markers":
        monkeypatch.setattr(LocalFolder, "touch", commit_first)
        assert clean_without_room() == {} and len(stalled.close()) == 5_003
    else:
        if moment == "before its draft":
            assert clean_without_room()
        else:
            monkeypatch.setattr(_local, "link", lambda *paths: clean_without_room() and link(*paths))
        with pytest.raises(ty.Error, match="was cleaned"), stalled:
            pass
        assert len(ty.open(tmp_path)) == 3
    monkeypatch.undo()
    ty.open(tmp_path).verify()
    clean(open_storage(tmp_path))
    assert not list(tmp_path.glob("*-fenced"))


def test_a_writer_whose_draft_is_cleaned_gets_the_fences_error(tmp_path, monkeypatch):
    numbers(3, tmp_path)
    fsync = os.fsync

    def clean_meanwhile(descriptor):
        monkeypatch.setattr(os, "fsync", fsync)
        clean(open_storage(tmp_path))

    monkeypatch.setattr(os, "fsync", clean_meanwhile)
    with (
        pytest.raises(ty.Error, match="was cleaned.*new writer"),
        ty.TableWriter(tmp_path, NUMBERS, "append") as w,
    ):
        w.put([3])
    assert len(ty.open(tmp_path)) == 3


def test_a_commit_that_only_loses_its_draft_is_made_again(tmp_path, monkeypatch):
    link, lost = _local.link, []

    def lose_the_first(draft, path):
        if not lost:
            lost.append(os.unlink(draft))
        link(draft, path)

    writer = stalled_writer(tmp_path)
    monkeypatch.setattr(_local, "link", lose_the_first)
    assert len(writer.close()) == 5_000 and lost


def test_a_damaged_newest_manifest_names_the_way_back(tmp_path):
    numbers(3, tmp_path)
    stalled_writer(tmp_path).close()
    (newest := tmp_path / "manifest-00000002.json").write_bytes(b"")
    with pytest.raises(ty.CorruptError, match="Moving only that file away"):
        ty.open(tmp_path)
    newest.unlink()
    run("clean", tmp_path, "--force")
    assert len(ty.open(tmp_path)) == 3


@pytest.fixture
def short_memory(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    for module in _clean, _commit:
        monkeypatch.setattr(module, "MANIFESTS_KEPT", 8)
        monkeypatch.setattr(module, "FENCED_KEPT", 1)


def test_repeated_saves_to_one_path_leave_a_bounded_history(tmp_path, short_memory):
    for step in range(12):
        ty.save({"step": step}, tmp_path)
    assert len(list(tmp_path.glob("manifest-*"))) == 8
    assert len(read_manifest(open_storage(tmp_path)).fenced) == 2 and ty.load(tmp_path) == {"step": 11}
    assert facts("verify", tmp_path)["ok"]


@pytest.mark.parametrize("saves, number_is_free", [(3, False), (6, True)])
def test_a_save_that_stalls_until_it_is_forgotten_fails(
    tmp_path, monkeypatch, short_memory, saves, number_is_free
):
    create = LocalFolder.create

    def stall(storage, name, *arguments):
        monkeypatch.setattr(LocalFolder, "create", create)
        stalled = {path.name[:32] for path in tmp_path.glob("*.safetensors")}
        for step in range(saves):
            ty.save({"step": step}, tmp_path)
        assert stalled.isdisjoint(read_manifest(storage).fenced)
        assert (tmp_path / name).exists() != number_is_free
        create(storage, name, *arguments)

    ty.save({"step": "first"}, tmp_path)
    monkeypatch.setattr(LocalFolder, "create", stall)
    with pytest.raises(ty.Error, match="was cleaned"):
        ty.save({"step": "stalled"}, tmp_path)
    assert ty.load(tmp_path) == {"step": saves - 1}


def test_overwritten_parts_are_not_taken_for_lost_ones(tmp_path):
    numbers(5, tmp_path)
    ty.TableWriter(tmp_path, NUMBERS, "overwrite").close()
    assert run("verify", tmp_path).stderr == ""
    cleaned = facts("clean", tmp_path)
    assert (len(cleaned["deleted"]), cleaned["records"], cleaned["emptied_manifests"]) == (1, 0, 1)


def manifest_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("manifest-*"))


def test_large_metadata_is_stored_once_and_clean_frees_old_manifests(tmp_path):
    metadata = {"words": list(range(20_000)), "flag": 1}
    with ty.TableWriter(tmp_path, NUMBERS, metadata=metadata) as writer:
        for number in range(10):
            writer.put([number])
            writer.flush()
    ty.TableWriter(tmp_path, NUMBERS, "append", metadata=metadata).close()
    once = len(json.dumps(metadata))
    assert manifest_bytes(tmp_path) < 1.2 * once and ty.open(tmp_path).metadata == metadata
    assert (
        ty.TableWriter(tmp_path, NUMBERS, "append", metadata={"flag": True}).close().metadata["flag"] is True
    )
    assert sum(clean(open_storage(tmp_path)).values()) > once / 2 and manifest_bytes(tmp_path) < once
    table = ty.open(tmp_path)
    assert column(table) == list(range(10)) and table.metadata["words"] == metadata["words"]
    assert clean(open_storage(tmp_path)) == {}


def test_a_stored_table_whose_content_is_in_an_earlier_manifest_opens(tmp_path):
    table = ty.open(CONTENT_IN)
    assert (column(table), table.metadata) == ([0, 1, 2], {"classes": ["a", "b"]})
    shutil.copytree(CONTENT_IN, tmp_path / "copy")
    (tmp_path / "copy" / "manifest-00000001.json").unlink()
    with pytest.raises(ty.CorruptError, match="manifest-00000001.json is missing"):
        ty.open(tmp_path / "copy")


def test_reading_on_from_a_known_state_gives_what_reading_afresh_does(tmp_path, monkeypatch):
    monkeypatch.setattr(_manifest, "REPEATED_CONTENT_BYTES", 0)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    storage, rng = open_storage(tmp_path), np.random.default_rng(0)
    states = [read_manifest(storage)]
    for step in range(60):
        action = rng.choice(["append", "overwrite", clean, erase], p=[0.85, 0.05, 0.05, 0.05])
        if callable(action):
            action(storage)
        else:
            with ty.TableWriter(tmp_path, NUMBERS, action, metadata={"n": step // 20}) as writer:
                writer.put([step])
        states.append(read_manifest(storage))
        assert all(read_manifest(storage, known) == states[-1] for known in states[-12:])


def test_a_mount_without_hard_links_is_refused_at_the_start(tmp_path, monkeypatch):
    def link(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "link", link)
    for begin in (
        lambda: ty.TableWriter(tmp_path / "a" / "b", NUMBERS),
        lambda: ty.RankWriter(tmp_path, NUMBERS),
        lambda: ty.pack([{"x": 1}], tmp_path, workers=0),
        lambda: ty.Checkpoints(tmp_path).save(1, {"x": 1}),
    ):
        with pytest.raises(OSError, match="no hard links.*s3://"):
            begin()
    assert not list(tmp_path.iterdir())


def exit_while_a_thread_maps(path):
    """A part is mapped at each line of weakref's exit hook, as a worker thread may do at any moment."""
    storage, ran, kept = open_storage(path), [], []
    storage.write("file", [b"x"], 1)
    for _ in range(20):
        weakref.finalize(storage, ran.append, 1)

    def map_meanwhile(frame, event, argument):
        if frame.f_code.co_filename == weakref.__file__:
            kept.append(storage.map("file"))
            return map_meanwhile

    sys.settrace(map_meanwhile)
    weakref.finalize._exitfunc()
    sys.settrace(None)
    return len(ran) if kept else None


def test_the_users_finalizers_run_at_exit_while_threads_map_parts(tmp_path):
    assert run_alone(exit_while_a_thread_maps, tmp_path) == 20


@pytest.mark.parametrize("save", ["replace", "retire"])
def test_verify_looks_again_when_a_job_moves_on(tmp_path, monkeypatch, save):
    checkpoints, steps, size = ty.Checkpoints(tmp_path, keep=1), iter(range(9)), LocalFolder.size

    def step():
        if save == "replace":
            return ty.save({"x": torch.ones(9)}, tmp_path)
        checkpoints.save(next(steps), {"x": torch.ones(9)})
        checkpoints.wait()

    def step_meanwhile(storage, name):
        if name.endswith(".safetensors"):
            monkeypatch.setattr(LocalFolder, "size", size)
            step()
        return size(storage, name)

    step()
    monkeypatch.setattr(LocalFolder, "size", step_meanwhile)
    found = facts("verify", tmp_path)
    assert found["ok"] and found["parts"] > 0 and LocalFolder.size is size
