"""Our copies come after the work that is queued on a GPU, and before the work that uses them."""

import threading

import pytest
import torch

import tensoryard as ty
from tensoryard.transfer import _upload, pool_for, upload
from tests.cuda.support import keep_busy, late_clone, late_copy
from tests.launch import run_alone
from tests.samples import table_of

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["default stream", "own stream"])
def on_a_stream(request):
    with torch.cuda.stream(torch.cuda.Stream() if request.param == "own stream" else None):
        yield
    torch.cuda.synchronize()


def counting_table(count=400, width=50_000):
    values = torch.arange(count, dtype=torch.int32)[:, None].expand(count, width).contiguous()
    return table_of({"x": ty.Array("int32", (width,))}, {"x": values})


def test_batches_stay_whole_while_the_consumer_lags(on_a_stream):
    # With one worker, few batches are ahead, and so their memory is soon used again.
    loader = ty.Loader(counting_table(), 8, "random", device="cuda", workers=1)
    kept = [(late_clone(batch["x"]), late_clone(batch.ids)) for batch in loader]
    assert len(kept) == 50 and all((x == ids[:, None]).all() for x, ids in kept)
    assert sorted(torch.cat([ids for _, ids in kept]).tolist()) == list(range(400))


def test_an_upload_is_used_after_it_has_arrived_and_keeps_its_source_until_then(on_a_stream):
    gpu = torch.device("cuda", torch.cuda.current_device())
    pool, (queue, worker) = pool_for(gpu), _upload._upload_queue(gpu)
    for holds_the_worker in True, False:
        release = threading.Event()
        if holds_the_worker:
            worker.submit(release.wait)
        with queue.entered():
            keep_busy(200_000_000)
        source = pool.take_tensor((1 << 20,), torch.int32).fill_(7 + holds_the_worker)
        uploading = upload([source], gpu)
        del source
        try:
            if not holds_the_worker:
                worker.drain()
            pool.take_tensor((1 << 20,), torch.int32).fill_(-1)
            assert (uploading.wait()[0] == 7 + holds_the_worker).all()
        finally:
            release.set()
        worker.drain()


def test_an_uploads_memory_is_not_used_again_while_queued_work_reads_it(on_a_stream):
    gpu = torch.device("cuda", torch.cuda.current_device())
    (_, worker), kept = _upload._upload_queue(gpu), []
    for value in range(4):
        uploading = upload([torch.full((1000,), value).pin_memory()], gpu)
        worker.drain()
        kept.append(late_clone(uploading.wait()[0]))
        del uploading
    assert [tensor.unique().item() for tensor in kept] == [0, 1, 2, 3]


def test_transfers_wait_for_queued_work_and_queued_work_for_them(on_a_stream):
    rows, index = ty.HostRows((5000, 1024), device="cuda"), torch.randperm(5000)[:3000]
    spoilt = torch.full((3000, 1024), -1.0, device="cuda")
    for _ in range(10):
        updated = late_clone(rows.pull(index).wait() + 1)
        rows.push(updated, index)
        updated.copy_(spoilt)
    expected = torch.zeros(5000, 1024).index_fill_(0, index, 10)
    assert torch.equal(rows.state_dict()["rows"], expected)


def test_a_range_that_is_copied_directly_waits_for_queued_work(on_a_stream):
    table, values = torch.zeros(100, 1024).pin_memory(), torch.zeros(100, 1024, device="cuda")
    late_copy(values, torch.ones_like(values))
    ty.async_write(values, table, offset=0, count=100).wait()
    assert table.all()


def test_a_read_is_used_after_it_has_arrived(on_a_stream, monkeypatch):
    table, stream = torch.ones(100, 1024).pin_memory(), ty.Stream("cuda")
    result, release = torch.zeros(100, 1024, device="cuda"), threading.Event()
    # The stream's thread waits for the copy too, which on the stand-in would carry it out.
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: release.wait())
    with stream._queue.entered():
        keep_busy(200_000_000)
    try:
        assert ty.async_read(table, result, offset=0, count=100, stream=stream).wait().all()
    finally:
        release.set()
        torch.cuda.synchronize()


@pytest.mark.parametrize("destination", ["cuda", "cpu"])
@pytest.mark.parametrize("rows", [{"index": range(100)}, {"offset": 0, "count": 100}], ids=["index", "range"])
def test_a_read_waits_for_queued_work_that_fills_the_table(on_a_stream, destination, rows):
    table, stream = torch.zeros(100, 1024).pin_memory(), ty.Stream("cuda")
    result, ones = torch.zeros(100, 1024, device=destination), torch.ones(100, 1024, device="cuda")
    ty.async_read(table, result, stream=stream, **rows).wait()  # Pinning the staging may wait for the GPU.
    late_copy(table, ones)
    assert ty.async_read(table, result, stream=stream, **rows).wait().all()


@pytest.mark.parametrize("save", [ty.save, ty.save_async])
@pytest.mark.parametrize("side", [False, True], ids=["current stream", "side stream"])
def test_a_save_sees_queued_work_and_nothing_later(save, side, location):
    weights, one, two = (torch.full((5_000_000,), value, device="cuda") for value in (0.0, 1.0, 2.0))
    ty.save_async({"weights": two}, location).wait()  # Pinning may wait for the GPU.
    with torch.cuda.stream(torch.cuda.Stream() if side else None):
        keep_busy(200_000_000)
        weights.copy_(one)
    save({"weights": weights}, location)
    weights.copy_(two)
    assert (ty.load(location)["weights"] == 1).all()


@pytest.mark.parametrize("is_staged", [False, True])
def test_so_does_a_save_that_may_copy_only_some_of_the_state(is_staged, tmp_path):
    weights, one, two = (torch.full((5_000_000,), value, device="cuda") for value in (0.0, 1.0, 2.0))
    checkpoints = ty.Checkpoints(tmp_path, stage=tmp_path if is_staged else None, host_memory=0)
    capped = ty.Checkpoints(tmp_path, stage=tmp_path if is_staged else None, host_memory=17 << 20)
    for step, saver in enumerate([checkpoints, checkpoints, capped]):  # Pinning may wait for the GPU.
        with torch.cuda.stream(torch.cuda.Stream()):
            keep_busy(200_000_000)
            weights.copy_(one)
        saver.save(step, {"weights": weights})
        weights.copy_(two)
        torch.cuda.synchronize()
        saver.wait()
        assert (ty.load(tmp_path / f"step-{step:08d}")["weights"] == 1).all()


def test_a_load_comes_after_queued_work_and_has_ended_when_it_returns(location):
    weights, two = torch.zeros(5_000_000, device="cuda"), torch.full((5_000_000,), 2.0, device="cuda")
    ty.save({"weights": torch.ones(5_000_000)}, location)
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy(200_000_000)
        weights.copy_(two)
    ty.load(location, into={"weights": weights})
    with torch.cuda.stream(torch.cuda.Stream()):
        assert (weights == 1).all()
    torch.cuda.synchronize()
    assert (weights == 1).all()


def capture_beside_our_threads():
    source, target = torch.ones(1000, device="cuda"), torch.zeros(1000, device="cuda")
    rows, graph = ty.HostRows((1000, 1024), device="cuda"), torch.cuda.CUDAGraph()
    batches = iter(ty.Loader(counting_table(64), 8, device="cuda", workers=1))
    next(batches)
    release = threading.Event()
    rows._stream._worker.submit(release.wait)
    push = rows.push(torch.ones(1000, 1024, device="cuda"), range(1000))
    with torch.cuda.graph(graph):
        target.copy_(source)
        release.set()
        push.wait()  # It pins its staging, copies and waits, all during the capture.
    graph.replay()
    return bool(target.all()), bool(rows.state_dict()["rows"].all()), int(next(batches)["x"][0, 0])


def test_a_graph_can_be_captured_while_our_threads_work():
    assert run_alone(capture_beside_our_threads) == (True, True, 8)
