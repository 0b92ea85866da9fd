import os
import pickle
import resource
import signal
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

import tensoryard as ty
from tensoryard.transfer import _host_rows
from tests.launch import run_alone
from tests.support import memory_mb
from tests.transfer.conftest import held

HEADER = b'{"rows":{"dtype":"I16","shape":[2,2],"data_offsets":[0,8]}}'.ljust(120)
STORED = b"x\0\0\0\0\0\0\0" + HEADER + b"\0\0\0\0\1\0\2\0"


@pytest.fixture(params=["memory", "file"])
def path(request, tmp_path):
    return tmp_path / "new" / "rows.safetensors" if request.param == "file" else None


def test_a_pull_sees_earlier_pushes_as_they_were_at_the_call(device, path):
    rows = ty.HostRows((8, 2), torch.float32, device, path)
    values, index = torch.arange(6.0, device=device).view(2, 3).T.requires_grad_(), torch.tensor([7])
    with held(rows._stream):
        before = rows.pull([7, 1])
        rows.push(values, index, offset=[1], count=[2])
        after = rows.pull([7, 1])
        values.detach().zero_(), index.zero_()
        rows.push(torch.ones(1, 2), [7])
    assert before.wait().tolist() == [[0, 0], [0, 0]]
    assert after.wait().tolist() == [[2, 5], [0, 3]] and after.wait().device == rows.device
    assert rows.pull(offset=6, count=2).wait().tolist() == [[0, 0], [1, 1]]
    assert rows.pull().wait().shape == (0, 2)


@pytest.mark.parametrize("shape", [(3,), (3, 0), (0, 4), (3, 2, 5)])
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.complex128])
def test_any_shape_and_dtype(path, shape, dtype):
    rows, values = ty.HostRows(shape, dtype, path=path), torch.rand(shape).round().to(dtype)
    rows.push(values, range(len(rows)))
    assert torch.equal(rows.pull(offset=0, count=len(rows)).wait(), values)
    assert path is None or torch.equal(ty.HostRows(shape, dtype, path=path).state_dict()["rows"], values)


def test_state_is_the_table_itself(device, path):
    rows, other = ty.HostRows((4, 2), "int64", device, path), ty.HostRows((4, 2), "int64", device)
    rows.push(torch.tensor([[1, 2]], device=device), [3])
    state = rows.state_dict()
    assert state["rows"][3].tolist() == [1, 2]
    state["rows"][0] = 5
    rows.load_state_dict(state)
    other.push(torch.tensor([[9, 9]], device=device), [0])
    other.load_state_dict(state)
    assert rows.pull([0, 3]).wait().tolist() == other.pull([0, 3]).wait().tolist() == [[5, 5], [1, 2]]


def test_bad_arguments():
    rows = ty.HostRows((4, 2))
    for message, call in {
        "values has 2 rows, but index and count select 1": lambda: rows.push(torch.ones(2, 2), [1]),
        "values has 4 rows, but index and count select 0": lambda: rows.push(torch.ones(4, 2)),
        "values is torch.float64": lambda: rows.push(torch.ones(1, 2).double(), [1]),
        r"\(1, 2\), but this one .* \(4, 2\)": lambda: rows.load_state_dict({"rows": torch.ones(1, 2)}),
        "not .'weight'": lambda: rows.load_state_dict({"weight": torch.ones(4, 2)}),
        "no negative size": lambda: ty.HostRows((-1, 2)),
        "needs a local path": lambda: ty.HostRows((4, 2), path="s3://bucket/rows"),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(IndexError, match="is 4, out of range"):
        rows.pull([4])
    with pytest.raises(TypeError, match="use its state_dict"):
        pickle.dumps(rows)
    assert not rows.state_dict()["rows"].any()


def test_the_file_is_plain_safetensors(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    ty.HostRows((2, 2), "int16", path=ours).push(torch.tensor([[1, 2]], dtype=torch.int16), [1]).wait()
    assert ours.read_bytes() == STORED and os.listdir(tmp_path) == ["ours"]
    assert load_file(ours)["rows"].tolist() == [[0, 0], [1, 2]]
    save_file({"weight": torch.arange(3.0)}, theirs, metadata={"made": "elsewhere"})
    assert ty.HostRows((3,), path=theirs).pull([2]).wait().item() == 2


@pytest.mark.parametrize(
    "content, shape, dtype, error, message",
    [
        (STORED, (4,), "int16", ty.MismatchError, r"shape \(2, 2\), not 'I16' of shape \(4,\)"),
        (STORED, (2, 2), "float16", ty.MismatchError, "holds 'I16' .* not 'F16'"),
        (STORED[:-1], (2, 2), "int16", ty.CorruptError, "has 135 bytes, but its header calls for 136"),
        (b"", (2, 2), "int16", ty.CorruptError, "not a safetensors file"),
        (b"somebody's notes", (2, 2), "int16", ty.CorruptError, "not a safetensors file"),
    ],
)
def test_another_file_is_refused_and_left_alone(tmp_path, content, shape, dtype, error, message):
    (path := tmp_path / "rows").write_bytes(content)
    with pytest.raises(error, match=message):
        ty.HostRows(shape, dtype, path=path)
    assert path.read_bytes() == content


def create_without_room(path):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    with pytest.raises(OSError, match="table of 4,000,000 bytes.*rows"):
        ty.HostRows((1000, 1000), path=path)


def test_a_file_that_does_not_fit_leaves_nothing(tmp_path):
    run_alone(create_without_room, tmp_path / "rows")
    assert os.listdir(tmp_path) == []


def test_rows_come_back_from_the_disk(tmp_path):
    path, values, index = tmp_path / "rows", torch.rand(5000, 300), torch.randperm(5000)[:200]
    ty.HostRows(values.shape, path=path).load_state_dict({"rows": values})
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert torch.equal(ty.HostRows(values.shape, path=path).pull(index).wait(), values[index])


@pytest.mark.parametrize("shape", [(2**32 + 5,), (2**22 + 5, 1024)])
def test_tables_beyond_32_bits(shape):
    rows, last = ty.HostRows(shape, "uint8"), shape[0] - 1
    rows.push(torch.ones(2, *shape[1:], dtype=torch.uint8), [last], offset=last - 1, count=1)
    pulled = rows.pull([last, 4, last - 1], offset=last - 2, count=3).wait()
    assert pulled.reshape(6, -1)[:, -1].tolist() == [0, 1, 1, 1, 0, 1]
    assert rows.state_dict()["rows"][-2:].all()


def memory_of_a_table(device):
    ty.HostRows((4,), device=device).pull([1]).wait()
    before = memory_mb("VmRSS")
    rows = ty.HostRows((259 << 19,), "uint8", device)
    rows.state_dict()["rows"].fill_(1)
    assert rows.pull([5]).wait().item() == 1
    assert device == "cpu" or rows.state_dict()["rows"].is_pinned()
    rows.synchronize()
    used = memory_mb("VmRSS") - before
    del rows
    return used, memory_mb("VmRSS") - before


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_table_takes_its_own_size_and_gives_it_back(device):
    used, left = run_alone(memory_of_a_table, device)
    assert 125 < used < 145 and left < 15


def test_pushes_cannot_run_far_ahead(monkeypatch):
    monkeypatch.setattr(_host_rows, "BACKLOG_BYTES", 40_000)
    rows, pushed = ty.HostRows((1, 1000)), []
    pusher = threading.Thread(
        target=lambda: pushed.extend(rows.push(torch.ones(1, 1000), [0]) for _ in range(99))
    )
    with held(rows._stream):
        pusher.start()
        pusher.join(0.3)
        assert len(pushed) <= 10
    pusher.join()
    assert len(pushed) == 99
