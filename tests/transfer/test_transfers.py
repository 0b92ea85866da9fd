import gc
import math
import threading
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensoryard as ty
from tensoryard.transfer import _copy
from tests.transfer.conftest import LateQueue, held

EMPTY = torch.tensor([], dtype=torch.int64)
ODD = torch.tensor([1, 3, 5, 7, 9])
DTYPES = [torch.uint8, torch.int16, torch.bfloat16, torch.float8_e4m3fn, torch.float32, torch.complex128]


def test_paddle_read_cases(device, host):
    src, buffer = host(torch.rand(100, 50, 50)), host(torch.empty(50, 50, 50))
    dst = torch.zeros(100, 50, 50, device=device)
    assert ty.async_read(src, dst, ODD, buffer, EMPTY, EMPTY).wait() is dst
    assert torch.equal(dst[:5].cpu(), src[ODD]) and not dst[5:].any()

    ty.async_read(src, dst, ODD, buffer, torch.tensor([10, 20]), torch.tensor([5, 10])).wait()
    assert torch.equal(dst[:20].cpu(), torch.cat([src[10:15], src[20:30], src[ODD]])) and not dst[20:].any()

    src, dst = host(torch.rand(40)), torch.zeros(40, device=device)
    ty.async_read(src, dst, ODD, host(torch.empty(20)), EMPTY, EMPTY).wait()
    assert torch.equal(dst[:5].cpu(), src[ODD])


def test_paddle_write_case(device, host):
    src, dst = torch.rand(100, 50, 50, 5, device=device), host(torch.zeros(200, 50, 50, 5))
    assert ty.async_write(src, dst, torch.tensor([0, 60]), torch.tensor([40, 60])).wait() is None
    assert torch.equal(torch.cat([dst[:40], dst[60:120]]), src.cpu())
    assert not dst[40:60].any() and not dst[120:].any()


def noise(shape, dtype):
    data = torch.randint(0, 60, (math.prod(shape) * dtype.itemsize + 16,), dtype=torch.uint8)
    return data.view(dtype)[: math.prod(shape)].view(shape)


def same(left, right):
    return left.shape == right.shape and torch.equal(left.cpu().to(torch.cdouble), right.to(torch.cdouble))


@st.composite
def selections(draw, size):
    index = draw(st.lists(st.integers(0, size - 1), max_size=30))
    offset, count = [], []
    for _ in range(draw(st.integers(0, 5))):
        follows = offset and draw(st.booleans())
        offset.append(offset[-1] + count[-1] if follows else draw(st.integers(0, size)))
        count.append(draw(st.integers(0, size - offset[-1])))
    chosen = [row for start, rows in zip(offset, count) for row in range(start, start + rows)] + index
    return {"index": index, "offset": offset, "count": count}, chosen


@settings(max_examples=150)
@given(st.data())
def test_transfers_match_plain_indexing(device, host, data):
    torch.manual_seed(0)
    size, dtype = data.draw(st.integers(1, 25)), data.draw(st.sampled_from(DTYPES))
    row = data.draw(st.sampled_from([(), (1,), (3,), (0,), (2, 5), (33,), (2, 1, 4)]))
    selection, chosen = data.draw(selections(size))
    table_step, local_step = data.draw(st.tuples(st.integers(1, 2), st.integers(1, 2)))
    table = noise((size * table_step, *row), dtype)
    table = (host(table) if data.draw(st.booleans()) else table)[::table_step]
    buffer = data.draw(st.none() | st.integers(1, 9).map(lambda rows: host(noise((rows, *row), dtype))))

    def new_local():
        return noise((len(chosen) + 2, *row, local_step), dtype).to(device)[..., 0]

    local = new_local()
    expected = local.cpu().clone()
    for position, at in enumerate(chosen):
        expected[position] = table[at]
    assert same(ty.async_read(table, local, buffer=buffer, **selection).wait(), expected)

    local, expected = new_local(), table.clone()
    for position, at in enumerate(chosen):
        expected[at] = local[position]
    ty.async_write(local, table, **selection).wait()
    assert same(table, expected)


def test_the_last_of_many_large_overlapping_ranges_wins(device, host, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    table = host(torch.zeros(128, 1024))
    values = torch.arange(40.0, device=device).repeat_interleave(128 * 1024).view(-1, 1024)
    ty.async_write(values, table, [0] * 40, [128] * 40).wait()
    assert (table == 39).all()


def test_neighbouring_ranges_are_one_copy_without_staging():
    stream, table = ty.Stream("cpu"), torch.rand(100, 3)
    stream._queue, stream._staging = LateQueue(), None
    read = ty.async_read(table, torch.empty(30, 3), offset=[5, 90, 15], count=[10, 0, 20], stream=stream)
    assert torch.equal(read.wait(), table[5:35]) and stream._queue.issued == 1


@pytest.mark.parametrize(
    "index",
    [
        [4, 2],
        (4, 2),
        range(4, 0, -2),
        np.array([2, 3, 4], ">u2")[::-2],
        torch.tensor([4, 2], dtype=torch.int32),
    ],
)
def test_indices_of_any_integer_kind(device, index):
    index = index.to(device) if isinstance(index, torch.Tensor) else index
    dst = torch.zeros(4, dtype=torch.int64, device=device)
    assert ty.async_read(torch.arange(9), dst, index, offset=7, count=2).wait().tolist() == [7, 8, 4, 2]


def test_calls_return_first_and_run_in_order_with_their_own_indices(device, host, stream):
    table, index = host(torch.zeros(10)), torch.tensor([2, 3])
    offset, count = np.array([5]), np.array([1])
    results = torch.ones(20, 3, device=device)
    with held(stream):
        for turn, result in enumerate(results):
            last = ty.async_read(table, result, index, None, offset, count, stream)
            ty.async_write(torch.full((3,), turn + 1.0, device=device), table, offset, count, index, stream)
        index[:], offset[:], count[:] = 10**9, -1, 10**9
        assert not last.done() and not table.any()
    stream.synchronize()
    assert last.done() and results.tolist() == [[turn] * 3 for turn in range(20)]


def test_a_transfer_keeps_its_tensors_alive_and_no_longer(device, stream):
    array, dst = np.arange(1000.0), torch.zeros(2, dtype=torch.float64, device=device)
    alive = weakref.ref(array)
    with held(stream):
        transfer = ty.async_read(torch.from_numpy(array), dst, [999, 1], stream=stream)
        del array
        gc.collect()
        assert alive() is not None
    stream.synchronize()
    assert alive() is None and transfer.wait().tolist() == [999, 1]


def test_a_dropped_stream_finishes_its_work_and_ends_its_thread(device):
    stream, table, before = ty.Stream(device), torch.zeros(3), set(threading.enumerate())
    with held(stream):
        (thread,) = set(threading.enumerate()) - before
        ty.async_write(torch.ones(1, device=device), table, index=[1], stream=stream)
    del stream
    thread.join(60)
    assert not thread.is_alive() and table.tolist() == [0, 1, 0]


def test_a_buffer_is_the_staging_and_streams_can_share_it(device, host):
    table, buffer = torch.arange(1.0, 501)[:, None].repeat(1, 64), host(torch.zeros(6, 64))
    indices = [torch.randperm(500) for _ in range(4)]
    reads = [
        ty.async_read(table, torch.empty(500, 64, device=device), index, buffer, stream=ty.Stream(device))
        for index in indices
    ]
    assert all(torch.equal(read.wait().cpu(), table[index]) for read, index in zip(reads, indices))
    assert buffer.all()


def test_tensors_in_any_grad_mode(device):
    table, weight = torch.nn.Parameter(torch.rand(4, 2)), torch.ones(1, 2, device=device, requires_grad=True)
    with torch.inference_mode():
        assert same(ty.async_read(table, torch.empty(2, 2, device=device).T, [3, 1]).wait(), table[[3, 1]])
    ty.async_write(weight * 2, table, index=[0]).wait()
    assert table[0].tolist() == [2, 2]

    saved = torch.ones(1, 2, device=device)
    loss = (saved * weight).sum()
    ty.async_read(table, saved, [0]).wait()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("call", [ty.async_read, ty.async_write])
@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"index": [0, -1]}, IndexError, r"index\[1\] is -1, out of range for a table of 10 rows"),
        ({"index": [0, 10]}, IndexError, r"index\[1\] is 10"),
        ({"index": np.array([2**64 - 1], np.uint64)}, IndexError, "is 18446744073709551615"),
        ({"index": [-(2**63)]}, IndexError, "is -9223372036854775808"),
        ({"table": torch.zeros(0, 2, 3), "index": [0]}, IndexError, "is 0, out of range for a table of 0"),
        ({"index": [0.0]}, ValueError, "index must hold integers.*float64"),
        ({"index": torch.tensor([True])}, ValueError, "index must hold integers.*bool"),
        ({"index": [[0], [1]]}, ValueError, r"one dimension.*\(2, 1\)"),
        ({"offset": [-1]}, IndexError, r"offset\[0\] is -1"),
        ({"count": [-1]}, IndexError, r"count\[0\] is -1"),
        ({"offset": [2**63 - 1], "count": [2]}, IndexError, r"offset\[0\] is 9223372036854775807"),
        ({"offset": [0, 9], "count": [1, 2]}, IndexError, r"range 1 \(offset 9, count 2\) .* 10 rows"),
        ({"offset": [0, 1]}, ValueError, "offset has 2 entries, but count has 1"),
        ({"count": None}, ValueError, "offset has 1 entries, but count has 0"),
        ({"count": [4]}, ValueError, "has 4 rows, but this transfer needs 5"),
        ({"local": torch.ones(4, 2, 3).double()}, ValueError, "float64, but the host table is torch.float32"),
        ({"local": torch.ones(4, 3, 2)}, ValueError, r"shape \(3, 2\), but .* \(2, 3\)"),
        ({"local": torch.ones(())}, ValueError, "no dimensions"),
        ({"table": torch.zeros(10, 3, 2).mT}, ValueError, "must be contiguous"),
        ({"table": torch.zeros(10, 2, 3).to_sparse()}, ValueError, "must be a dense tensor"),
        ({"table": np.zeros((10, 2, 3))}, TypeError, "must be a tensor, not ndarray"),
        ({"stream": "cpu"}, TypeError, "must be a tensoryard.Stream"),
    ],
)
def test_bad_input_raises_in_the_call_and_copies_nothing(device, stream, call, change, error, message):
    zeros = torch.zeros(10, 2, 3)
    arguments = {"index": [1], "offset": [0], "count": [1], "stream": stream, **change}
    table, local = arguments.pop("table", zeros), arguments.pop("local", torch.ones(4, 2, 3)).to(device)
    with pytest.raises(error, match=message):
        call(*((table, local) if call is ty.async_read else (local, table)), **arguments)
    stream.synchronize()
    assert local.all() and not zeros.any()


def test_unsafe_memory_is_refused():
    table, dst, freed = torch.zeros(10, 2), torch.zeros(2, 2), torch.zeros(10, 2)
    freed.untyped_storage().resize_(0)
    for message, call in {
        "src and dst overlap": lambda: ty.async_read(table, table[8:], [1]),
        "src and buffer overlap": lambda: ty.async_read(table, dst, [1], table[5:]),
        "elements of dst share memory": lambda: ty.async_write(dst, table[:1].expand(5, 2), index=[1]),
        "storage of src has been freed": lambda: ty.async_read(freed, dst, [1]),
        "buffer has 0 rows": lambda: ty.async_read(table, dst, [1], torch.zeros(0, 2)),
        "buffer must be a contiguous": lambda: ty.async_read(table, dst, [1], torch.zeros(2, 2).T),
        'not to "meta"': lambda: ty.Stream("meta"),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_a_background_failure_is_raised_and_the_stream_goes_on(device, stream, monkeypatch):
    table, dst = torch.arange(5.0), torch.zeros(1, device=device)

    def fail(_table, selection, *_):
        raise OSError(f"row {selection.index[0]}")

    with monkeypatch.context() as patch:
        patch.setattr(_copy, "move_rows", fail)
        ty.async_write(dst, table, index=[1], stream=stream)
        ty.async_read(table, dst, [2], stream=stream)
        waited = ty.async_read(table, dst, [3], stream=stream)
        for _ in range(2):
            with pytest.raises(OSError, match="row 3"):
                waited.wait()
    assert ty.async_read(table, dst, [4], stream=stream).wait().item() == 4
    for row in 1, 2:
        with pytest.raises(OSError, match=f"row {row}"):
            stream.synchronize()
    stream.synchronize()


@pytest.mark.gpu
def test_gpu_transfers_follow_the_callers_stream_and_do_not_wait_for_later_work():
    table, values = torch.zeros(1000, 256).pin_memory(), torch.zeros(1000, 256, device="cuda")
    for rows in 500, 1000:  # Pinning the staging may wait for the device, so it is done first.
        ty.async_write(values, table, index=torch.arange(rows)).wait()
    torch.cuda._sleep(200_000_000)
    values += 1
    ty.async_write(values, table, index=torch.arange(1000))
    read = ty.async_read(table, torch.zeros_like(values), torch.arange(500), offset=500, count=500)
    torch.cuda._sleep(4_000_000_000)
    result = read.wait()
    assert not torch.cuda.current_stream().query()
    assert result.all()


@pytest.mark.gpu
def test_gpu_arguments_are_checked():
    table, dst = torch.zeros(4), torch.zeros(4, device="cuda")
    with pytest.raises(ValueError, match="buffer must be pinned"):
        ty.async_read(table, dst, [1], torch.zeros(4))
    with pytest.raises(ValueError, match='the stream is for "cpu"'):
        ty.async_read(table, dst, [1], stream=ty.Stream("cpu"))
    with pytest.raises(ValueError, match="must be on the CPU"):
        ty.async_read(dst, table, [1])
