"""A process that is stopped, not dead, closes no connection and keeps its locks."""

import fcntl
import os
import signal
import threading
import time

import pytest
import torch.distributed as dist

import tensoryard as ty
from tensoryard.ranks import Agreement
from tensoryard.store import _store_thread
from tests.launch import run_ranks
from tests.ranks.test_agreement import over_tcp

FAR_TOO_LONG = 60  # Without a limit of our own these waits last as long as the process is stopped.


def waits_on_a_frozen_host(rank):
    over_tcp(rank)
    with Agreement("test") as ranks:
        host = ranks.decide(None, lambda _: os.getpid())
    store = ty.connect(timeout=600)
    dist.barrier()
    if rank == 0:
        return
    _store_thread.LEAST_PATIENCE, start = 0.3, time.monotonic()
    os.kill(host, signal.SIGSTOP)
    try:
        with pytest.raises(ty.PeerError, match="rank 0.* frozen"), Agreement("test", timeout=0.5) as ranks:
            time.sleep(0.1)
            ranks.barrier()
        for wait in store.get, store.wait, lambda key, timeout: store.barrier(key, 2, timeout):
            with pytest.raises(ty.StoreTimeout, match="frozen"):
                wait("key", timeout=0.1)
        with pytest.raises(ty.StoreTimeout, match="frozen"):
            ty.connect(timeout=0.1).check("key")
    finally:
        os.kill(host, signal.SIGCONT)
    assert time.monotonic() - start < FAR_TOO_LONG
    assert store.add("goes on", 1) == 1


def test_every_wait_ends_when_the_stores_host_is_frozen():
    run_ranks(waits_on_a_frozen_host, 2)


def test_a_wait_ends_when_a_file_stores_lock_is_held_and_a_call_given_up_never_happens(tmp_path, monkeypatch):
    monkeypatch.setattr(_store_thread, "LEAST_PATIENCE", 0.2)
    store = ty.connect(dist.FileStore(str(tmp_path / "store")), timeout=600)
    store.set("key", 1)
    with open(tmp_path / "store") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        release = threading.Timer(FAR_TOO_LONG, file.close)
        release.start()
        with pytest.raises(ty.StoreTimeout, match="lock"):
            store.get("key", timeout=0)
        with pytest.raises(ty.StoreTimeout):
            store._backend.within(0).forget(store._place("key"))
        release.cancel()
    assert store.get("key") == 1
