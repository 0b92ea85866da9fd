import errno
import os
import random
import shutil
import signal
import time

import pytest
import torch
from click.testing import CliRunner

import tensoryard as ty
from tensoryard.cli import main
from tensoryard.format._clean import clean
from tensoryard.format._manifest import read_manifest
from tensoryard.packing import PackOptions, _pack, pack_with
from tensoryard.packing._journal import Journal
from tensoryard.storage import LocalFolder, open_storage
from tests.launch import Died, run_alone, run_ranks
from tests.packing.support import tar, write
from tests.samples import encoded, image_folder, picture
from tests.support import flip_bit

SCHEMA = {"data": ty.Array("int64")}
ALL = list(range(96))  # Six pieces.


class Numbers:
    def __init__(self, at=None, action=None, first=0, length=96):
        self.at, self.action, self.first, self.length, self.read = at, action, first, length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read.append(index)
        if index == self.at:
            self.action()
        return self.first + index


def values(table):
    return table.take(range(len(table)))["data"].tolist()


def interrupt():
    raise KeyboardInterrupt


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def pack(source, location, mode="resume", schema=SCHEMA, **options):
    return ty.pack(source, location, schema, **{"workers": 0, "mode": mode, "version": 1, **options})


def interrupted(location, mode="create", at=70, **options):
    with pytest.raises(KeyboardInterrupt) as raised:
        pack(Numbers(at, interrupt), location, mode, **options)
    assert "resume" in raised.value.__notes__[-1]


def stop_after(inputs):
    return lambda done, total: done >= inputs and interrupt()


def parts_in(location):
    return sorted(name for name in open_storage(location).names() if name.endswith(".safetensors"))


def assert_tidy(location):
    storage = open_storage(location)
    names = {name for name in storage.names() if not name.startswith("manifest-")}
    assert names == {part["name"] for part in read_manifest(storage).parts}
    ty.open(location).verify()


def pack_and_die(location):
    pack(Numbers(70, die), location, "create")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_killed_pack_keeps_its_finished_parts(location, workers):
    assert isinstance(run_alone(pack_and_die, location, may_die=True), Died)
    with pytest.raises(FileNotFoundError):
        ty.open(location)
    finished = parts_in(location)
    assert values(pack(Numbers(), location, workers=workers)) == ALL
    assert len(finished) == 4 and parts_in(location)[:4] == finished
    assert read_manifest(open_storage(location)).number == 1
    assert_tidy(location)


def test_no_finished_item_is_read_again(location):
    interrupted(location, at=40)
    interrupted(location, "resume", at=70)
    pack(source := Numbers(), location)
    assert source.read == list(range(64, 96))


def test_a_folder_resumes_to_the_same_table_unless_it_changed(tmp_path, location):
    root = image_folder(tmp_path / "photos", [f"{i % 2}/{i}.jpg" for i in range(50)])
    (root / "0/0.jpg").write_bytes(b"bad")
    with pytest.raises(KeyboardInterrupt):
        pack_with(root, location, PackOptions(None, 2, "create", "skip", progress=stop_after(16)))
    with pytest.raises(ty.MismatchError, match="its options were .*'skip'"):
        ty.pack(root, location, mode="resume")
    (root / "1/new.jpg").write_bytes(encoded(picture()))
    with pytest.raises(ty.MismatchError, match=r"was .*photos \(50 inputs\).*51 inputs.*mode 'create'"):
        ty.pack(root, location, mode="resume", on_error="skip")
    (root / "1/new.jpg").unlink()
    with pytest.raises(ty.MismatchError, match="this is .*twin"):
        ty.pack(shutil.copytree(root, tmp_path / "twin"), location, mode="resume", on_error="skip")
    first = parts_in(location)[0]
    result = CliRunner().invoke(main, ["pack", str(root), location, "--mode", "resume", "--on-error", "skip"])
    assert result.exit_code == 0 and first in parts_in(location)
    with pytest.warns(UserWarning, match="0.jpg"):
        tables = ty.open(location), ty.pack(root, None, on_error="skip")
    resumed, unbroken = ((t.take(range(49), ["path", "image"], False), t.schema, t.metadata) for t in tables)
    assert resumed == unbroken


@pytest.mark.parametrize(
    ("source", "schema", "cause"),
    [
        (Numbers(length=97), SCHEMA, "96 inputs.*97 inputs"),
        (ALL, SCHEMA, "a Numbers.*a list"),
        (Numbers(), {"data": ty.Array("int32")}, "int64.*int32"),
        (Numbers(), None, "given a schema"),
    ],
)
def test_another_request_is_refused_and_harms_nothing(location, source, schema, cause):
    interrupted(location)
    names = sorted(open_storage(location).names())
    with pytest.raises(ty.MismatchError, match=cause):
        pack(source, location, schema=schema, workers=2)
    assert sorted(open_storage(location).names()) == names


class Noisy(Numbers):
    def __getitem__(self, index):
        return super().__getitem__(index), random.random(), time.perf_counter_ns()


def test_random_items_go_on_with_the_first_seed(location):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        unbroken = ty.pack(Noisy(), None, workers=0)
        with pytest.raises(KeyboardInterrupt):
            pack_with(
                Noisy(), location, PackOptions(None, 0, "create", "raise", progress=stop_after(32), version=1)
            )
        torch.manual_seed(2)
        for _ in range(2):
            assert (
                pack(Noisy(), location, schema=None).take(ALL)["field1"].equal(unbroken.take(ALL)["field1"])
            )


def test_an_iterable_reuses_only_pieces_with_the_same_items(location):
    def items(odd_one):
        return ((encoded(picture(4, 4)), -1 if i == odd_one else i) for i in range(200))

    schema = {"image": ty.Image(), "data": ty.Array("int64")}
    with pytest.raises(KeyboardInterrupt):
        pack_with(
            items(1), location, PackOptions(schema, 0, "create", "raise", progress=stop_after(150), version=1)
        )
    before = parts_in(location)
    assert values(pack(items(None), location, schema=schema)) == list(range(200))
    assert set(before) & set(parts_in(location)) == set(before[1:]) != set()


def test_damaged_work_is_done_again(tmp_path):
    interrupted(tmp_path, at=90)
    parts = sorted(tmp_path.glob("*.safetensors"))
    flip_bit(parts[0], parts[0].stat().st_size - 20)
    os.truncate(parts[1], 100)
    parts[2].unlink()
    flip_bit(next(tmp_path.glob("*piece-000003.json")), 200)
    assert values(pack(Numbers(), tmp_path)) == ALL
    assert [part.exists() for part in parts] == [False, False, False, False, True]
    assert_tidy(tmp_path)


def test_a_damaged_plan_means_a_fresh_start(tmp_path):
    interrupted(tmp_path)
    flip_bit(next(tmp_path.glob("*plan.json")), 100)
    with pytest.warns(UserWarning, match="plan.json is damaged"):
        assert values(pack(Numbers(first=1), tmp_path)) == [i + 1 for i in ALL]


def test_clean_removes_an_unfinished_pack(location):
    interrupted(location)
    interrupted(location, "resume")
    clean(open_storage(location))
    assert open_storage(location).names() == ["manifest-00000001.json"]
    assert values(pack(Numbers(), location)) == ALL


@pytest.mark.parametrize("at", [70, 95])
def test_a_clean_stops_a_resumed_pack(location, at):
    interrupted(location)
    with pytest.raises(ty.Error, match="was cleaned"):
        pack(Numbers(at, lambda: clean(open_storage(location))), location)
    assert open_storage(location).names() == ["manifest-00000001.json"]


@pytest.mark.parametrize(("mode", "kept"), [("append", [-1]), ("overwrite", [])])
def test_the_first_mode_holds_and_resuming_twice_changes_nothing(location, mode, kept):
    pack([-1], location, "create")
    interrupted(location, mode)
    assert values(ty.open(location)) == [-1]
    for _ in range(2):
        assert values(pack(Numbers(), location)) == kept + ALL
    assert read_manifest(open_storage(location)).number == 2


def test_an_append_that_was_redone_afresh_is_not_resumed(location):
    interrupted(location, "append")
    pack(Numbers(), location, "append")
    assert values(pack(Numbers(), location)) == ALL
    interrupted(location, "append")  # But one that began later is meant.
    assert values(pack(Numbers(), location)) == ALL + ALL


@pytest.mark.parametrize("wrap", [list, iter])
def test_a_finished_table_is_returned_only_for_its_own_source(location, wrap):
    for _ in range(2):
        assert values(pack(wrap([1, 2]), location)) == [1, 2]
    with pytest.raises(FileExistsError, match="no pack of this source"):
        pack(wrap([3, 4]), location, version=2)
    assert values(pack(wrap([3, 4]), None)) == [3, 4]


def test_opening_an_unfinished_pack_says_how_to_go_on(location):
    interrupted(location)
    with pytest.raises(FileNotFoundError, match="a writer has begun one.*'resume'"):
        ty.open(location)


def test_a_kill_just_after_the_commit(location, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "tidy", lambda _: interrupt())
        pack(Numbers(), location, "append")
    assert values(pack(Numbers(), location)) == ALL
    assert_tidy(location)


@pytest.mark.parametrize("mode", ["create", "append", "overwrite"])
@pytest.mark.parametrize("moment", ["packing", "committing"])
def test_two_live_packers_commit_once(location, mode, moment, monkeypatch):
    def rival():
        assert values(pack(Numbers(), location)) == ALL

    storage_type = type(open_storage(location))
    create = storage_type.create

    def create_late(*args):
        monkeypatch.setattr(storage_type, "create", create)
        rival()
        create(*args)

    if moment == "committing":
        monkeypatch.setattr(storage_type, "create", create_late)
    assert values(pack(Numbers(40 if moment == "packing" else None, rival), location, mode)) == ALL
    assert read_manifest(open_storage(location)).number == 1
    assert_tidy(location)


def test_a_stalled_packer_cannot_commit_over_a_later_table(location):
    def rivals():
        pack(Numbers(), location)
        pack([-1], location, "overwrite")

    with pytest.raises(ty.Error, match="pack it again"):
        pack(Numbers(95, rivals), location, "overwrite")
    assert values(ty.open(location)) == [-1]


def test_a_failing_packer_spares_the_parts_that_a_rival_counts_on(location):
    def rival_then_fail():
        interrupted(location, "resume")
        raise KeyError("mine")

    with pytest.raises(KeyError):
        pack(Numbers(40, rival_then_fail), location, "create")
    assert len(parts_in(location)) == 4


@pytest.mark.parametrize("workers", [0, 2])
def test_a_full_disk_keeps_the_finished_pieces(tmp_path, monkeypatch, workers):
    write = LocalFolder.write

    def write_until_full(self, name, chunks, size):
        if "-000004-" in name:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, name, chunks, size)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(LocalFolder, "write", write_until_full)
        pack(Numbers(), tmp_path, "create", workers=workers)
    finished = parts_in(tmp_path)[:4]
    assert values(pack(Numbers(), tmp_path)) == ALL and parts_in(tmp_path)[:4] == finished


def test_a_part_that_vanishes_is_never_committed(tmp_path):
    with pytest.raises(ty.Error, match="it is not there"):
        pack(Numbers(95, lambda: next(tmp_path.glob("*.safetensors")).unlink()), tmp_path)
    assert not list(tmp_path.glob("manifest*"))


def test_a_resumed_pack_tells_what_its_finished_pieces_saw(tmp_path):
    source = tar(tmp_path / "a.tar", {"labels": b"1", "0.cls": b"1"})
    with pytest.raises(KeyboardInterrupt):
        pack(source, tmp_path / "table", schema=None, progress=stop_after(1))
    finished = parts_in(tmp_path / "table")
    with pytest.warns(UserWarning, match="1 tar member"):
        pack(source, tmp_path / "table", schema=None)
    assert parts_in(tmp_path / "table") == finished


def test_the_users_code_needs_a_version(tmp_path):
    path = write(tmp_path, {"a.jsonl": '{"text": "a"}'}) / "a.jsonl"
    for source, options, what in [
        (Numbers(), {}, "a dataset object"),
        (ALL, {}, "a dataset object"),
        (iter(ALL), {}, "an iterable"),
        (path, {"map": len}, "map"),
    ]:
        with pytest.raises(ValueError, match=f"whether {what} has changed; pass version="):
            ty.pack(source, tmp_path / "table", mode="resume", **options)
    assert len(ty.pack(path, tmp_path / "table", mode="resume", workers=0)) == 1


@pytest.mark.parametrize("change", [{"version": 2}, {"metadata": {"limit": 128}}, {"metadata": None}])
def test_another_version_or_other_metadata_is_another_pack(location, change):
    first = {"metadata": {"limit": 64}}
    interrupted(location, **first)
    with pytest.raises(ty.MismatchError, match="its options were .*64"):
        pack(Numbers(), location, **{**first, **change})
    assert values(pack(Numbers(), location, **first)) == ALL
    with pytest.raises(FileExistsError, match="metadata and version"):
        pack(Numbers(), location, **{**first, **change})


@pytest.mark.parametrize("moment", ["PackDestination", "_new_plan", "new_writer_id"])
def test_two_ranks_that_both_find_nothing_both_get_the_table(location, monkeypatch, moment):
    original = getattr(_pack, moment)

    def after_the_other_rank(*args):
        monkeypatch.setattr(_pack, moment, original)
        assert values(pack(Numbers(), location)) == ALL
        return original(*args)

    monkeypatch.setattr(_pack, moment, after_the_other_rank)
    assert values(pack(Numbers(), location)) == ALL
    assert read_manifest(open_storage(location)).number == 1
    assert_tidy(location)


def pack_after_a_barrier(_rank, source, location):
    torch.distributed.barrier()
    return len(ty.pack(source, location, mode="resume", workers=0))


def test_all_ranks_may_resume_at_once(tmp_path):
    root = image_folder(tmp_path / "photos", [f"{i % 2}/{i}.jpg" for i in range(50)])
    assert run_ranks(pack_after_a_barrier, 2, root, tmp_path / "table") == [50, 50]
    assert_tidy(tmp_path / "table")


def test_a_request_has_the_digest_that_released_tables_store(tmp_path):
    ty.pack(ty.pack([{"x": 1}], None, workers=0), tmp_path, workers=0)
    (part,) = read_manifest(open_storage(tmp_path)).parts
    assert part["pack"]["request"] == "c900ba80359ab6a996cc9ef81fa66706"
