import threading
from collections import deque
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

import tensoryard as ty
from tensoryard.transfer import _copy, _stream
from tensoryard.transfer._queues import CpuQueue


class LateQueue(CpuQueue):
    """Takes a GPU's path on the CPU, at its worst: a copy runs only once a later event is waited for."""

    def __init__(self):
        self.queued, self.issued, self.ran = deque(), 0, 0

    def kernels_reach(self, tensor):
        return False

    def copies_reach(self, host):
        return host.is_contiguous()

    def copy(self, target, source):
        self.queued.append((target, source))
        self.issued += 1

    def record(self):
        return SimpleNamespace(synchronize=lambda issued=self.issued: self.run_until(issued))

    def run_until(self, issued):
        while self.ran < issued:
            super().copy(*self.queued.popleft())
            self.ran += 1


@pytest.fixture(params=["cpu", "late", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Each back end. Staging comes in small pieces, so that small tests go round its slots."""
    monkeypatch.setattr(_copy, "MIN_PIECE_BYTES", 16)
    monkeypatch.setattr(_copy, "MIN_DIRECT_BYTES", 64)
    monkeypatch.setattr(_stream, "_default_streams", {})
    if request.param == "late":
        monkeypatch.setattr(_stream, "CpuQueue", LateQueue)
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture
def stream(device):
    return ty.Stream(device)


@pytest.fixture
def host(device):
    """Makes a host tensor fit for the back end."""
    return lambda tensor: tensor.pin_memory() if device == "cuda" else tensor


@contextmanager
def held(stream):
    """Nothing that is put on the stream inside starts before the end."""
    release = threading.Event()
    stream._worker.submit(release.wait)
    try:
        yield
    finally:
        release.set()
