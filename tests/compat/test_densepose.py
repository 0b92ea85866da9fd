import errno
import io
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import tensoryard as ty
from tensoryard.compat.densepose import (
    MultiProcessFileTensorStorage,
    MultiProcessRamTensorStorage,
    SingleProcessFileTensorStorage,
    SingleProcessRamTensorStorage,
    SingleProcessTensorStorage,
    SizeData,
    storage_gather,
)
from tests.launch import run_ranks
from tests.samples import same
from tests.support import flip_bit

SCHEMA = {"u": SizeData("float32", (2, 3)), "parts": SizeData(dtype="uint8", shape=(3,))}


def record(number):
    return {"parts": torch.arange(3, dtype=torch.uint8) + number, "u": torch.arange(6.0).view(2, 3) * number}


def layout(*numbers):
    """The bytes that DensePose writes for these records."""
    return b"".join(record(n)[name].numpy().tobytes() for n in numbers for name in ("parts", "u"))


@pytest.fixture(params=["ram", "file"])
def storage(request, tmp_path):
    if request.param == "ram":
        return SingleProcessRamTensorStorage(SCHEMA, io.BytesIO())
    return SingleProcessFileTensorStorage(SCHEMA, str(tmp_path / "records.bin"), "wb")


def content(storage):
    return Path(storage.fpath).read_bytes() if hasattr(storage, "fpath") else storage.storage_impl.getvalue()


def test_puts_and_gets_in_any_order_keep_denseposes_layout(storage):
    for number in range(3):
        assert storage.put({**record(number), "extra": None}) == number
        storage.get(0)["u"] += 1
    assert all(same(storage.get(np.int64(number)), record(number)) for number in range(3))
    assert content(storage) == layout(0, 1, 2)
    assert (storage.record_size_b, storage.record_field_sizes_b) == (27, {"parts": 3, "u": 24})
    assert storage.next_record_id == 3 and storage.data_schema is SCHEMA


@pytest.mark.parametrize(
    ("value", "message"),
    [({}, "missing"), ({"u": torch.ones(6)}, r"\(6,\)"), ({"u": torch.ones(2, 3).int()}, "torch.int32")],
)
def test_a_bad_record_is_named_and_leaves_nothing(storage, value, message):
    with pytest.raises(AssertionError, match=f"record 0, field 'u': .*{message}") as raised:
        storage.put({"parts": record(0)["parts"], **value})
    assert isinstance(raised.value, ty.SchemaError)
    assert storage.put(record(1)) == 0 and content(storage) == layout(1)


@pytest.mark.parametrize("record_id", [-1, 1, 2**70])
def test_an_id_out_of_range(storage, record_id):
    storage.put(record(0))
    with pytest.raises(AssertionError, match="out of range for 1 records") as raised:
        storage.get(record_id)
    assert isinstance(raised.value, IndexError)


def test_a_full_disk_leaves_whole_records():
    class Small(io.BytesIO):
        def write(self, data):
            if self.tell() >= 40:
                raise OSError(errno.ENOSPC, "full")
            return super().write(data[:10])

    storage = SingleProcessTensorStorage(SCHEMA, Small())
    storage.put(record(0))
    with pytest.raises(OSError, match="full"):
        storage.put(record(1))
    assert storage.next_record_id == 1 and content(storage) == layout(0)


def test_scalars_bfloat16_and_gradients():
    schema = {"a": SizeData("float32", ()), "b": SizeData("bfloat16", (2,)), "c": SizeData("int64", (0, 4))}
    values = {"a": torch.tensor(1.5, requires_grad=True), "b": torch.randn(4).bfloat16()[::2]}
    values["c"] = torch.zeros(0, 4, dtype=torch.int64)
    storage = SingleProcessRamTensorStorage(schema, io.BytesIO())
    torch.testing.assert_close(storage.get(storage.put(values)), values, rtol=0, atol=0)


def test_files_are_read_while_open_and_continued_later(tmp_path):
    (path := tmp_path / "records.bin").write_bytes(b"replaced")
    writer, reader = (SingleProcessFileTensorStorage(SCHEMA, str(path), mode) for mode in ("wb", "rb"))
    assert same(reader.get(writer.put(record(5))), record(5))
    several = MultiProcessFileTensorStorage(SCHEMA, {3: str(path)}, "r+b")
    assert several.put(3, record(6)) == 1 and path.read_bytes() == layout(5, 6)
    assert same(MultiProcessRamTensorStorage(SCHEMA, {2: io.BytesIO(layout(5, 6))}).get(2, 1), record(6))


def test_bad_modes_and_schemas_leave_the_file(tmp_path):
    (path := tmp_path / "records.bin").write_bytes(layout(1))
    varying = {"u": SizeData("float32", (None,))}
    for schema, mode, error in [
        (SCHEMA, "w", AssertionError),
        (SCHEMA, "ab", ValueError),
        (varying, "wb", ty.SchemaError),
    ]:
        with pytest.raises(error):
            SingleProcessFileTensorStorage(schema, str(path), mode)
    assert path.read_bytes() == layout(1)


def test_damage_is_noticed(tmp_path):
    storage = SingleProcessFileTensorStorage(SCHEMA, path := str(tmp_path / "records.bin"), "wb")
    for number in range(3):
        storage.put(record(number))
    flip_bit(path, 30)
    os.truncate(path, 80)
    for number in (1, 2):
        with pytest.raises(ty.CorruptError, match=rf"record {number} of .*records\.bin"):
            storage.get(number)
    with pytest.warns(UserWarning, match="26 bytes after its last whole record"):
        assert same(SingleProcessFileTensorStorage(SCHEMA, path, "rb").get(0), record(0))


def test_gather_without_a_process_group(storage):
    storage.put(record(4))
    assert same(storage_gather(storage).get(0, 0), record(4))


COUNTS = [3, 2, 0, 2]


def filled(storage, rank):
    for number in range(COUNTS[rank]):
        storage.put(record(10 * rank + number))
    return storage


def check_gather(storage, rank, kind):
    gathered = storage_gather(storage, dst_rank=1)
    assert isinstance(gathered, kind) if rank == 1 else gathered is None
    for other, count in enumerate(COUNTS if gathered else ()):
        assert gathered.rank_to_storage[other].next_record_id == count
        assert all(same(gathered.get(other, n), record(10 * other + n)) for n in range(count))
    return gathered


def gather_in_every_way(rank, folder):
    ram = filled(SingleProcessRamTensorStorage(SCHEMA, io.BytesIO()), rank)
    check_gather(ram, rank, MultiProcessRamTensorStorage)

    os.chdir(folder)
    shared = filled(SingleProcessFileTensorStorage(SCHEMA, f"{rank}.bin", "wb"), rank)
    if gathered := check_gather(shared, rank, MultiProcessFileTensorStorage):
        flip_bit("0.bin", 0)  # So the file is read where it is, and with its writer's checksums.
        with pytest.raises(ty.CorruptError, match=r"0\.bin"):
            gathered.get(0, 0)

    # As on separate disks: under rank 0's path dst finds nothing, and under rank 3's other records.
    own = filled(SingleProcessFileTensorStorage(SCHEMA, f"own{rank}.bin", "wb"), rank)
    if rank in (0, 3):
        os.unlink(own.fpath)
    if rank == 3:
        Path(own.fpath).write_bytes(layout(7, 8))
    check_gather(own, rank, MultiProcessFileTensorStorage)

    large = SingleProcessRamTensorStorage({"x": SizeData("int32", (1_200_000,))}, io.BytesIO())
    large.put({"x": torch.arange(1_200_000, dtype=torch.int32) + rank})
    if gathered := storage_gather(large):
        assert torch.equal(gathered.get(3, 0)["x"], large.get(0)["x"] + 3)

    with pytest.raises(ty.MismatchError, match=r"rank 0 has .*uint8.* but rank 2 has .*int32"):
        storage_gather(large if rank == 2 else ram)
    with pytest.raises(ty.MismatchError, match="rank 1 has dst_rank=1"):
        storage_gather(ram, rank)
    if rank == 3:
        ram.storage_impl.truncate(30)
    with pytest.raises(
        ty.CorruptError if rank == 3 else ty.PeerError, match="record 1 of the buffer was cut"
    ):
        storage_gather(ram)


def test_gather_on_four_ranks(tmp_path):
    run_ranks(gather_in_every_way, len(COUNTS), tmp_path)
    assert len(os.listdir(tmp_path)) == 7
