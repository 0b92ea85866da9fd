import errno
import json
import os
import resource
import signal
import time

import numpy as np
import pytest
from xxhash import xxh3_64_hexdigest

import tensoryard as ty
from tensoryard.format._clean import clean
from tensoryard.format._part import write_part
from tensoryard.storage import LocalFolder, open_storage
from tests.launch import processes, run_alone, run_ranks
from tests.samples import encoded, numbers, picture, table_of
from tests.support import flip_bit
from tests.table.test_writer import NUMBERS, column


def read_all(path):
    table = ty.open(path)
    return table.take(range(len(table)))


def test_every_flipped_byte_is_noticed_and_the_file_named(tmp_path):
    table_of({"x": ty.Array("int16"), "name": ty.Text()}, [[1, 2], ["a", "bc"]], tmp_path)
    for path in tmp_path.iterdir():
        for position in range(path.stat().st_size):
            flip_bit(path, position)
            for use in (read_all, lambda folder: ty.open(folder)[1], lambda folder: ty.open(folder).verify()):
                with pytest.raises(ty.CorruptError, match=path.name):
                    use(tmp_path)
            flip_bit(path, position)
    assert read_all(tmp_path)["name"] == ["a", "bc"]


def test_damage_spoils_only_its_own_block(tmp_path):
    schema = {"image": ty.Image()}
    table = table_of(schema, [[encoded(picture(200, 200, seed), quality=98) for seed in range(9)]], tmp_path)
    list(table)
    (part,) = tmp_path.glob("*.safetensors")
    flip_bit(part, part.stat().st_size // 2)
    assert ty.open(tmp_path)[0]["image"].shape == (3, 200, 200)
    with pytest.raises(ty.CorruptError, match="block"):
        ty.open(tmp_path).take([4])
    with pytest.raises(ty.CorruptError, match="block"):
        table.verify()  # It reads afresh what this process had already checked.


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
@pytest.mark.parametrize("length", [0, 7, -1, +1_000_000])
def test_a_file_of_another_length_is_corrupt(tmp_path, pattern, length):
    numbers(5_000, tmp_path)
    (path,) = tmp_path.glob(pattern)
    os.truncate(path, length if length >= 0 else path.stat().st_size + length)
    with pytest.raises(ty.CorruptError, match=path.name):
        read_all(tmp_path)


def test_missing_and_swapped_parts_are_corrupt(location, small_parts):
    numbers(5_000, location)
    storage = open_storage(location)
    first, second = sorted(name for name in storage.names() if name.endswith(".safetensors"))
    storage.write(first, [storage.read(second)], storage.size(second))
    with pytest.raises(ty.CorruptError, match=first):
        ty.open(location)[0]
    storage.delete(second)
    with pytest.raises(ty.CorruptError, match=f"{second} is missing"):
        ty.open(location)[-1]


def test_a_damaged_newest_manifest_is_no_step_back(location):
    numbers(1, location)
    ty.TableWriter(location, NUMBERS, mode="append").close()
    open_storage(location).write("manifest-00000002.json", [], 0)
    with pytest.raises(ty.CorruptError, match="manifest-00000002"):
        ty.open(location)


def edit_manifest(folder, **changes):
    (path,) = folder.glob("*.json")
    document = {**json.loads(path.read_text()), **changes}
    del document["checksum"]
    rest = json.dumps(document)[1:]
    path.write_text(f'{{"checksum":"{xxh3_64_hexdigest(rest.encode())}",{rest}')


def test_newer_formats_are_refused_and_optional_keys_ignored(tmp_path):
    numbers(2, tmp_path)
    edit_manifest(tmp_path, novelty=1)
    assert column(ty.open(tmp_path)) == [0, 1]
    edit_manifest(tmp_path, requires=["zstd"])
    with pytest.raises(ty.Error, match="zstd.*upgrade"):
        ty.open(tmp_path)
    edit_manifest(tmp_path, version=2)
    with pytest.raises(ty.Error, match="version 2.*upgrade"):
        ty.open(tmp_path)


def test_a_manifest_cannot_point_outside_its_folder(tmp_path):
    numbers(2, tmp_path)
    (part,) = json.loads(next(tmp_path.glob("*.json")).read_text())["parts"]
    edit_manifest(tmp_path, parts=[{**part, "name": "../" + part["name"]}])
    with pytest.raises(ty.CorruptError, match="malformed"):
        ty.open(tmp_path)


@pytest.mark.parametrize("offsets", [[0, 9], [-1, 1], [2, 1], [0, 2**62]])
def test_wrong_offsets_under_right_checksums_never_reach_native_code(monkeypatch, offsets):
    def write_wrong(storage, name, tensors):
        return write_part(
            storage, name, [tensors[0], tensors[1]._replace(chunks=[np.array(offsets).tobytes()])]
        )

    monkeypatch.setattr("tensoryard.table._part_buffer.write_part", write_wrong)
    table = table_of({"x": ty.Bytes()}, [[b"abc"]])
    for read in (lambda: table[0], lambda: table.take([0])):
        with pytest.raises(ty.CorruptError, match="offsets"):
            read()


def test_a_reader_probes_past_a_stale_listing(tmp_path, monkeypatch):
    numbers(2, tmp_path)
    monkeypatch.setattr(LocalFolder, "names", lambda self, prefix="": [])
    assert len(ty.open(tmp_path)) == 2


@pytest.mark.parametrize("read_back_fails", [False, True])
def test_a_commit_whose_reply_is_lost_counts_once(tmp_path, monkeypatch, read_back_fails):
    create = LocalFolder.create

    def fail(*_):
        raise OSError(errno.EIO, "lost")

    writer = ty.TableWriter(tmp_path, NUMBERS)
    writer.put([0])
    with monkeypatch.context() as patch:
        patch.setattr(LocalFolder, "create", lambda *arguments: create(*arguments) or fail())
        if read_back_fails:
            patch.setattr(LocalFolder, "read", fail)
            with pytest.raises(OSError, match="lost"):
                writer.flush()
        else:
            writer.flush()
    writer.put([1])
    assert column(writer.close()) == [0, 1]


def write_until_the_disk_is_full(path):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    ty.table._part_writer.PART_BYTES = 20_000
    writer = ty.TableWriter(path, NUMBERS)
    writer.put([0])
    writer.flush()
    writer.put([1])
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    for limit, fails in [(10_000, lambda: writer.put_batch([np.arange(9_000)])), (100, writer.flush)]:
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, unlimited[1]))
        with pytest.raises(OSError, match="safetensors"):
            fails()
        assert column(ty.open(path)) == [0]
    resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
    writer.put([2])
    return column(writer.close())


def test_a_full_disk_keeps_the_last_commit_and_the_writer(tmp_path):
    assert run_alone(write_until_the_disk_is_full, tmp_path) == [0, 1, 2]
    assert len(list(tmp_path.iterdir())) == 4


def append_for_ever(path, started):
    writer = ty.TableWriter(path, NUMBERS, mode="append")
    first = len(ty.open(path))
    while True:
        first = writer.put_batch([np.arange(first, first + 1_000)]).stop
        writer.flush()
        started.set()


def test_a_kill_at_any_moment_leaves_whole_commits(tmp_path):
    numbers(0, tmp_path)
    for delay in np.random.default_rng(0).uniform(0, 0.02, 8):
        started = processes.Event()
        writer = processes.Process(target=append_for_ever, args=(tmp_path, started))
        writer.start()
        assert started.wait(60)
        time.sleep(delay)
        writer.kill()
        writer.join()
        table = ty.open(tmp_path)
        assert len(table) % 1_000 == 0 and column(table) == list(range(len(table)))
    clean(open_storage(tmp_path))
    ty.open(tmp_path).verify()
    assert len([path for path in tmp_path.iterdir() if path.suffix != ".json"]) == len(table) // 1_000


def test_clean_fences_a_live_writer_and_spares_other_files(location, small_parts):
    numbers(9, location)
    storage = open_storage(location)
    for name in ("notes.tmp", "model.safetensors", "1.json"):
        storage.write(name, [b"mine"], 4)
    with ty.TableWriter(location, NUMBERS, mode="overwrite") as writer:
        writer.put([5])
    idle = ty.TableWriter(location, NUMBERS, mode="append")
    with (
        pytest.raises(ty.Error, match="cleaned"),
        ty.TableWriter(location, NUMBERS, mode="append") as stalled,
    ):
        stalled.put_batch([np.arange(3_000)])
        assert clean(storage, dry_run=True) == clean(storage) != {}
    assert clean(storage) == {}
    idle.put([6])
    assert column(idle.close()) == [5, 6]
    assert {"notes.tmp", "model.safetensors", "1.json", "manifest-00000001.json"} < set(storage.names())
    ty.open(location).verify()


def read_with_few_descriptors_and_mappings(path):
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    ty.storage._local.MAX_MAPPINGS = 50
    table = ty.open(path)
    with pytest.warns(UserWarning, match="cannot map more"):
        assert table.take(range(200)[::-1])["x"] == [str(i) * i for i in range(200)[::-1]]
    assert [record["x"] for record in table] == [str(i) * i for i in range(200)]
    with open("/proc/self/maps") as maps:
        return maps.read().count(".safetensors")


def test_more_parts_than_a_process_may_open_or_map(tmp_path, monkeypatch):
    monkeypatch.setattr("tensoryard.table._part_writer.PART_BYTES", 1)
    table_of({"x": ty.Text()}, [[str(i) * i for i in range(200)]], tmp_path)
    assert run_alone(read_with_few_descriptors_and_mappings, tmp_path) == 50


def test_unmapped_blocks_are_checked_on_every_read(tmp_path, monkeypatch):
    monkeypatch.setattr(LocalFolder, "map", lambda self, name: None)
    table = numbers(5_000, tmp_path)
    assert column(table) == list(range(5_000))
    flip_bit(next(tmp_path.glob("*.safetensors")), 20_000)
    with pytest.raises(ty.CorruptError):
        column(table)


def read_and_perhaps_die(rank, path):
    total = sum(column(ty.open(path)))
    if rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return total


def test_readers_share_a_table_and_leave_nothing(tmp_path):
    numbers(100, tmp_path)
    tmp_path.chmod(0o555)
    before = tmp_path.stat().st_mtime_ns
    assert run_ranks(read_and_perhaps_die, 3, tmp_path, with_group=False, may_die=True)[1:] == [4950, 4950]
    assert tmp_path.stat().st_mtime_ns == before
