import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensoryard as ty
from tensoryard.storage import open_storage
from tests.launch import run_alone, run_ranks
from tests.samples import numbers, same
from tests.support import memory_mb, reset_peak_memory

NUMBERS = {"x": ty.Array("int64")}
MIXED = {"x": ty.Array("int64"), "blob": ty.Bytes(), "row": ty.Array("int16", (100,))}


def column(table):
    return table.take(range(len(table)))["x"].tolist()


def mixed(i, size=10):
    return {
        "x": torch.tensor(i),
        "blob": bytes([i % 256]) * size,
        "row": torch.full((100,), i, dtype=torch.int16),
    }


@given(st.lists(st.lists(st.sampled_from([0, 1, 5_000, 19_000, 50_000]), max_size=5), max_size=6))
def test_puts_batches_and_gets_interleave_across_parts(small_parts, batches):
    writer, records = ty.TableWriter(None, MIXED), []
    for number, sizes in enumerate(batches):
        new = [mixed(len(records) + i, size) for i, size in enumerate(sizes)]
        if number % 2:
            ids = [writer.put(record) for record in new]
        else:
            ids = writer.put_batch({name: [record[name] for record in new] for name in reversed(MIXED)})
        assert list(ids) == list(range(len(records), len(records) + len(new)))
        records += new
        assert same([writer.get(i) for i in range(len(records))], records)
    table = writer.close()
    assert same(list(table), records)
    assert table.take(range(len(records))[::-1])["blob"] == [record["blob"] for record in records[::-1]]
    table.verify()


def test_nothing_shows_before_a_flush_and_a_snapshot_stays(location):
    writer = ty.TableWriter(location, NUMBERS)
    writer.put([0])
    with pytest.raises(FileNotFoundError):
        ty.open(location)
    writer.flush()
    snapshot = ty.open(location)
    writer.put([1])
    assert column(writer.close()) == column(ty.open(location)) == [0, 1]
    assert column(snapshot) == column(pickle.loads(pickle.dumps(snapshot))) == [0]
    with pytest.raises(ValueError, match="closed"):
        writer.put([2])


def test_an_empty_table_is_a_table(location):
    ty.TableWriter(location, MIXED, metadata={"note": "é"}).close()
    table = ty.open(location)
    assert (len(table), table.schema, table.metadata) == (0, MIXED, {"note": "é"})
    assert same(table.take([]), {"x": torch.zeros(0).long(), "blob": [], "row": torch.zeros(0, 100).short()})


def test_the_three_modes(location):
    old = numbers(3, location)
    with pytest.raises(FileExistsError, match="append"):
        ty.TableWriter(location, NUMBERS)
    with pytest.raises(ty.MismatchError, match="int64.*int32"):
        ty.TableWriter(location, {"x": ty.Array("int32")}, mode="append")
    with pytest.raises(ValueError, match="mode"):
        ty.TableWriter(location, NUMBERS, mode="w")
    with ty.TableWriter(location, NUMBERS, mode="append") as writer:
        assert writer.put([7]) == 3
        assert (writer.get(1)["x"], writer.get(-1)["x"]) == (1, 7)
    assert column(ty.open(location)) == [0, 1, 2, 7]
    with ty.TableWriter(location, {"name": ty.Text()}, mode="overwrite") as writer:
        writer.put(["a"])
        assert len(ty.open(location)) == 4
        writer.flush()
        writer.put(["b"])
    assert list(ty.open(location)) == [{"name": "a"}, {"name": "b"}]
    assert column(old) == [0, 1, 2]


def test_the_second_of_two_creators_is_refused(location):
    with pytest.raises(FileExistsError), ty.TableWriter(location, NUMBERS) as late:
        late.put([9])
        numbers(2, location)
    assert column(ty.open(location)) == [0, 1]
    assert len(open_storage(location).names()) == 2


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"x": 1, "blob": b""}, "'row' is missing"),
        ({**mixed(1), "y": 0}, "'y' is not in the schema"),
        ({**mixed(1), "row": [1]}, "field 'row'.*shape"),
        ((1, b""), "2 values"),
        (5, "dict or a tuple"),
    ],
)
def test_a_refused_record_leaves_nothing(record, cause):
    writer = ty.TableWriter(None, MIXED)
    writer.put(mixed(0))
    with pytest.raises(ty.SchemaError, match=f"record 1.*{cause}"):
        writer.put(record)
    writer.put(mixed(1))
    assert same(list(writer.close()), [mixed(0), mixed(1)])


@pytest.mark.parametrize("columns", [([1, 2], [b""]), ([1, 2], [b"", "x"]), ([1, 2], b"ab"), (1, [b""])])
def test_a_refused_batch_leaves_nothing(columns):
    writer = ty.TableWriter(None, {"x": ty.Array("int64"), "blob": ty.Bytes()})
    with pytest.raises(ty.SchemaError):
        writer.put_batch(columns)
    assert len(writer.close()) == 0


def test_values_are_copied_in_and_out():
    writer, value = ty.TableWriter(None, {"x": ty.Array("float32", (2,))}), torch.zeros(2)
    writer.put([value])
    value += 1
    writer.get(0)["x"] += 1
    table = writer.close()
    table[0]["x"].add_(1)
    table.take([0])["x"].add_(1)
    assert table[0]["x"].tolist() == [0, 0]


def test_an_exception_commits_nothing_beyond_the_last_flush(location, small_parts):
    with pytest.raises(KeyError), ty.TableWriter(location, NUMBERS) as writer:
        writer.put([0])
        writer.flush()
        writer.put_batch([np.arange(10_000)])
        raise KeyError
    assert column(ty.open(location)) == [0]
    assert len(open_storage(location).names()) == 2


def append_many(rank, location):
    with ty.TableWriter(location, NUMBERS, mode="append") as writer:
        for i in range(10):
            writer.put([10 * rank + i])
            writer.flush()


def test_writers_appending_at_once_lose_nothing(location):
    run_ranks(append_many, 3, location)
    assert sorted(column(ty.open(location))) == list(range(30))


def test_many_flushes_stay_cheap_to_write_and_to_open(tmp_path):
    with ty.TableWriter(tmp_path, NUMBERS) as writer:
        for i in range(256):
            writer.put([i])
            writer.flush()
    manifests = sorted(tmp_path.glob("*.json"))
    assert sum(path.read_text().count("safetensors") for path in manifests) < 256 * 8
    assert column(ty.open(tmp_path)) == list(range(256))
    storage, reads = open_storage(tmp_path), []
    read = storage.read
    storage.read = lambda name: reads.append(name) or read(name)
    ty.format._manifest.read_manifest(storage)
    assert len(reads) <= 10


def write_a_gigabyte(path):
    row = np.ones(1 << 20, np.uint8)
    reset_peak_memory()
    before = memory_mb("VmRSS")
    with ty.TableWriter(path, {"x": ty.Array("uint8", row.shape)}) as writer:
        for _ in range(1024):
            writer.put([row])
    return memory_mb("VmHWM") - before


def test_writing_holds_a_few_parts_in_memory(big_folder):
    assert run_alone(write_a_gigabyte, big_folder) < 3 * 64


def test_offsets_beyond_32_bits(big_folder):
    huge = np.zeros(2**32 + 4096, np.uint8)
    marks = [0, 2**31, 2**32, len(huge) - 1]
    huge[marks] = [1, 2, 3, 4]
    with ty.TableWriter(big_folder, {"huge": ty.Array("uint8", (None,)), "after": ty.Text()}) as writer:
        writer.put([huge, "beyond"])
        writer.put([[5], "next"])
    table = ty.open(big_folder)
    assert table.take([0, 1], fields=["after"]) == {"after": ["beyond", "next"]}
    assert table[0]["huge"][marks].tolist() == [1, 2, 3, 4]
