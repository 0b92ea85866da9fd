"""How much is pinned, and what happens when the driver refuses."""

import os
import threading

import pytest
import torch

import tensoryard as ty
from tensoryard.loader import _loader, _plan
from tensoryard.runtime import _buffers
from tensoryard.transfer import (
    _pinning,
    _staging,
    _upload,
    host_bytes,
    host_copies,
    pool_for,
    upload,
    upload_buffer,
)
from tests.cuda.support import keep_busy, late_copy
from tests.launch import run_alone
from tests.samples import encoded, images, picture

pytestmark = pytest.mark.gpu


@pytest.fixture
def pins(monkeypatch):
    """The sizes pinned from now on, from empty pools. A pin of over `pins.limit` bytes is refused."""
    runtime = torch.cuda.cudart()
    register = runtime.cudaHostRegister

    class Pins(list):
        limit = 1 << 40

    def counted(address, nbytes, flags):
        if nbytes > sizes.limit:
            return register(0, nbytes, flags)  # A real refusal, which leaves CUDA's error set.
        sizes.append(nbytes)
        return register(address, nbytes, flags)

    sizes = Pins()
    monkeypatch.setattr(runtime, "cudaHostRegister", counted)
    for pool in _staging._snapshot_pool, _staging._piece_pool:
        pool.cache_clear()
    yield sizes
    for pool in _staging._snapshot_pool, _staging._piece_pool:
        pool.cache_clear()


def test_a_state_that_grows_a_little_is_pinned_once_and_without_its_cpu_tensors(pins, tmp_path):
    state = {"gpu": torch.rand(1 << 20, device="cuda"), "cpu": torch.rand(10 << 20)}
    for step in range(4):
        state["losses"] = torch.rand(10 * step, device="cuda")
        ty.save_async(state, tmp_path / str(step)).wait()
    assert 4 << 20 <= sum(pins) < 20 << 20
    assert torch.equal(ty.load(tmp_path / "3")["gpu"], state["gpu"].cpu())


def test_a_snapshot_is_pinned_in_segments_that_a_driver_accepts(pins, monkeypatch):
    monkeypatch.setattr(_pinning, "SEGMENT_BYTES", 1 << 20)
    pins.limit = 1 << 20
    tensors = [torch.rand(700_001, device="cuda"), torch.rand(900, 700, device="cuda").T > 0.5]
    tensors.append(torch.randn(300_000, dtype=torch.complex64, device="cuda").conj())
    for tensor, copy in zip(tensors, host_copies(tensors), strict=True):
        assert copy.is_pinned() and torch.equal(copy, tensor.cpu())


@pytest.mark.parametrize("save", [ty.save, ty.save_async])
def test_a_refused_pin_costs_only_a_warning(pins, save, tmp_path):
    pins.limit = 0
    weights, loaded = torch.rand(1 << 20, device="cuda"), torch.zeros(1 << 20, device="cuda")
    with pytest.warns(UserWarning, match="cannot pin .* slower"):
        save({"weights": weights}, tmp_path / "saved")
        ty.load(tmp_path / "saved", into={"weights": loaded})
    assert torch.equal(loaded, weights)


def test_a_table_that_the_driver_will_not_pin_still_works(pins):
    pins.limit = 1 << 20
    with pytest.warns(UserWarning, match="cannot pin 4,096,000 bytes"):
        rows = ty.HostRows((1000, 1024), device="cuda")
    rows.push(torch.ones(50, 1024, device="cuda"), offset=10, count=50)
    assert rows.pull(offset=0, count=100).wait().sum() == 50 * 1024


def test_save_and_load_go_through_a_little_pinned_memory(pins, tmp_path):
    weights, loaded = torch.rand(80 << 20, device="cuda"), torch.empty(80 << 20, device="cuda")
    ty.save({"weights": weights}, tmp_path / "saved")
    assert pins
    _staging._piece_pool.cache_clear()
    for_saving = len(pins)
    ty.load(tmp_path / "saved", into={"weights": loaded})
    assert len(pins) > for_saving and sum(pins) < 200 << 20
    assert torch.equal(loaded, weights)


def test_a_loader_with_many_workers_pins_its_buffers_once(pins, monkeypatch, tmp_path):
    monkeypatch.setattr(_buffers, "SPARE_BYTES", 0)
    monkeypatch.setattr(_loader, "_pools", {})
    monkeypatch.setattr(_plan, "_CHUNK_STEPS", 1)
    images([encoded(picture(16, 16))] * 160, tmp_path)
    loader = ty.Loader(tmp_path, 4, workers=16, device="cuda", transforms={"image": [ty.Resize((256, 256))]})
    for _ in range(5):
        assert sum(len(batch["image"].cpu()) for batch in loader) == 160
    assert 4 < pins.count(4 * 3 * 256 * 256) <= 16 + 8


def test_uploads_keep_only_the_sources_of_unfinished_copies_while_their_worker_lags(pins):
    gpu = torch.device("cuda", torch.cuda.current_device())
    pool, (queue, worker), release = pool_for(gpu), _upload._upload_queue(gpu), threading.Event()
    worker.submit(release.wait)
    try:
        for _ in range(10):
            with queue.entered():
                keep_busy(200_000_000)
            uploads = [upload([pool.take_tensor((1000,), torch.int32).fill_(n)], gpu) for n in range(3)]
            assert [each.wait()[0].cpu().unique().item() for each in uploads] == [0, 1, 2]
    finally:
        release.set()
    assert pins.count(4000) <= 4  # Three under way, and one that is filled before the next upload.


@pytest.mark.parametrize("count", [0, 1, 999, 1000, 3001])
def test_a_tensor_comes_down_in_pieces(count, monkeypatch):
    monkeypatch.setattr(_staging, "PIECE_BYTES", 4000)
    tensor = torch.rand(count, 2, device="cuda")[:, 0]
    assert b"".join(bytes(piece) for piece in host_bytes(tensor)) == tensor.cpu().numpy().tobytes()


def test_a_buffer_is_filled_again_only_after_its_upload():
    targets = torch.zeros(2, 1000, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    for value, target in enumerate(targets, 1):
        with upload_buffer(1000, targets.device) as buffer:
            buffer[:] = value
            late_copy(target, torch.from_numpy(buffer))
        del buffer
    torch.cuda.synchronize()
    assert targets[:, 0].tolist() == [1, 2]


def after_a_fork():
    table = ty.HostRows((10,), "uint8", "cuda").state_dict()["rows"].numpy()
    buffer = pool_for(torch.device("cuda")).take(4 << 20)
    table[:], buffer[:] = 1, 1
    if (child := os.fork()) == 0:
        table[0] = 2
        os._exit(int(buffer.any()))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), int(table[0]), bool(buffer.all())


def test_a_fork_shares_a_pinned_table_and_copies_no_pinned_buffer():
    assert run_alone(after_a_fork) == (0, 2, True)
