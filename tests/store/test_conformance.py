"""What every back end must do alike."""

import math
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist

import tensoryard as ty
from tensoryard.ranks import Agreement
from tensoryard.runtime import for_each, polls
from tensoryard.store._as_torch import TorchAdapter
from tests.launch import run_ranks

on_each_backend = pytest.mark.parametrize("place", ["folder", "redis", "TCPStore"], indirect=True)


def test_values_keep_their_types(store):
    values = [None, b"", "", 0, {1: (2.5, [b"x"])}, np.arange(3), torch.ones(2, 2, dtype=torch.bfloat16)]
    for index, value in enumerate(values):
        store.set(str(index), value)
    assert repr([store.get(str(index)) for index in range(len(values))]) == repr(values)
    with pytest.raises(ty.SchemaError, match="'a/0'"):
        store.set("bad", {"a": [object()]})
    assert len(store) == len(values)


def test_keys_and_prefixes_are_any_text(place):
    texts = ["", "a", "A", "a/b", "../..", "*", "\0\n", "\udc80", "é", "x" * 5000, "x" * 5001]
    store = place.connect()
    for text in texts:
        store.set(text, text)
    assert [store.get(text) for text in texts] == texts and len(store) == len(texts)
    assert [len(place.connect(prefix)) for prefix in texts[1:]] == [0] * (len(texts) - 1)
    with pytest.raises(TypeError, match="must be a str"):
        store.set(1, 1)


def test_a_key_is_set_once(store):
    store.set("k", {"a": 1, "b": math.nan})
    store.set("k", {"b": math.nan, "a": 1})
    with pytest.raises(ty.KeyExistsError, match="'k'.*overwrite=True"):
        store.set("k", 2)
    store.set("k", 2, overwrite=True)
    assert (store.get("k"), len(store), store.check(["k"]), store.check(["k", "l"])) == (2, 1, True, False)
    assert (store.delete("k"), store.delete("k"), store.check("k"), len(store)) == (True, False, False, 0)
    store.set("k", 3)
    assert (store.get("k"), len(store)) == (3, 1)


def test_add_and_compare_set(store):
    assert [store.add("n", 0), store.add("n", 2**70), store.add("n", -(2**70) - 1)] == [0, 2**70, -1]
    assert store.get("n") == -1
    assert store.compare_set("k", "old", "new") is None and not store.check("k")
    assert store.compare_set("k", None, b"") == b""
    assert store.compare_set("k", None, "other") == store.compare_set("k", "", "other") == b""
    assert store.compare_set("k", b"", [1]) == [1]
    with pytest.raises(ty.MismatchError, match="'k' holds a list"):
        store.add("k", 1)


def test_timeouts_name_what_is_missing(store):
    store.set("there", 1)
    start = time.monotonic()
    with pytest.raises(ty.StoreTimeout, match="'absent'"):
        store.get("absent", timeout=0.1)
    assert time.monotonic() - start >= 0.1
    with pytest.raises(TimeoutError, match="set 'a', 'b' in"):
        store.wait(["a", "there", "b"], timeout=0)
    for _ in range(2):
        with pytest.raises(ty.StoreTimeout, match="1 of 2 ranks reached barrier 'start'"):
            store.barrier("start", 2, timeout=0.01)
    assert len(store) == 1


def test_a_blocked_thread_does_not_block_the_others(store):
    with ThreadPoolExecutor() as threads:
        value = threads.submit(store.get, "k", math.inf)
        barrier = threads.submit(store.barrier, "b", 2)
        while not store._backend.count("barriers"):
            time.sleep(0.01)
        store.set("k", 1)
        with pytest.raises(ty.MismatchError, match="world_size=3 here and 2"):
            store.barrier("b", 3)
        store.barrier("b", 2)
        assert (value.result(), barrier.result()) == (1, None)


def work_together(rank, place):
    store, array = place.connect(), np.arange(12, dtype=np.float32)
    if rank == 3:
        time.sleep(0.1)
        store.set("array", array)
    assert repr(store.get("array")) == repr(array)
    sums = [store.add("count", 1) for _ in range(250)]
    for turn in range(10):
        store.add(f"arrived {turn}", 1)
        store.barrier("turn", 4)
        assert store.get(f"arrived {turn}") == 4
    return sums, store.compare_set("leader", None, rank), store.delete("array")


def test_four_processes_work_together(place):
    sums, leaders, deleted = zip(*run_ranks(work_together, 4, place, with_group=False))
    assert sorted(np.concatenate(sums)) == list(range(1, 1001))
    assert len(set(leaders)) == 1 and sum(deleted) == 1
    assert len(place.connect()) == 12


@on_each_backend
def test_the_largest_value_fits(store):
    value = torch.arange(64 << 20, dtype=torch.int32)
    store.set("large", value)
    assert torch.equal(store.get("large"), value) and store.delete("large")
    with pytest.raises(ty.SchemaError, match="split it below 269,484,032"):
        store.set("larger", value[:1].expand(1 << 40))


def overwrite_or_read(rank, place):
    store = place.connect()
    for turn in range(8):
        if rank < 2:
            store.set("k", np.full(9 << 20, 2 * turn + rank, np.uint8), overwrite=True)
        value = store.get("k")
        assert len(value) == 9 << 20 and value.min() == value.max()


@on_each_backend
def test_a_reader_never_sees_half_a_value(place):
    run_ranks(overwrite_or_read, 3, place, with_group=False)


def add_until_killed(rank, place):
    store = place.connect()
    store.add("n", 1)
    threading.Timer(0.01 * (rank + 1), os.kill, (os.getpid(), signal.SIGKILL)).start()
    while True:
        store.add("n", 1)


@on_each_backend
def test_a_process_killed_inside_add_blocks_nobody(place, store):
    run_ranks(add_until_killed, 4, place, with_group=False, may_die=True)
    before = store.get("n")
    assert store.add("n", 1) == before + 1 > 4


def train(rank, place, attempt):
    time.sleep(0.2 * (rank == attempt))
    dist.init_process_group("gloo", store=place.connect().as_torch(attempt), rank=rank, world_size=2)
    total = torch.tensor(rank + 1)
    dist.all_reduce(total, group=dist.new_group([0, 1]))
    with Agreement("test") as ranks:
        assert ranks.decide(int(total), list) == [3, 3]
    own = ty.connect()
    own.set(str(rank), rank)
    return own.get(str(1 - rank))


@on_each_backend
def test_a_gloo_group_starts_again_after_it_was_killed(place):
    for attempt in range(2):
        assert run_ranks(train, 2, place, attempt, with_group=False) == [1, 0]
    assert len(place.connect()) == 0


def test_the_adapter_answers_as_a_torch_store_does(store):
    def answers(inner):
        outer = dist.PrefixStore("p", inner)
        outer.set("a", "1")
        outer.set("a", b"\xff")
        outer.wait(["a"], timedelta(seconds=1))
        outer.append("a", "z")
        return [
            *(outer.get("a"), outer.add("n", 2), outer.add("n", -5), outer.get("n"), outer.check(["a", "b"])),
            *(
                outer.compare_set("c", old, new)
                for old, new in [("x", "y"), ("", "y"), ("", "z"), ("y", "z")]
            ),
            *(outer.multi_get(["a", "c"]), outer.delete_key("a"), outer.delete_key("a"), outer.num_keys()),
            *(outer.has_extended_api(), outer.multi_set(["d", "e"], ["1", "2"]), outer.multi_get(["e", "d"])),
        ]

    assert answers(store.as_torch()) == answers(dist.HashStore())
    with pytest.raises(ValueError, match="a value for each key; got 1 for 2"):
        store.as_torch().multi_set(["u", "v"], ["1"])


def test_the_adapters_timeout_is_ours_and_torchs(store):
    with pytest.raises(dist.DistStoreError, match="nobody set.*timeout") as caught:
        dist.PrefixStore("p", store.as_torch()).wait(["absent"], timedelta(milliseconds=1))
    assert isinstance(caught.value, ty.StoreTimeout)


def test_torchs_barrier_waits_for_a_rank_that_is_later_than_its_first_slice(tmp_path, monkeypatch):
    slices = []  # Of 10 ms in place of torch's 10 s.
    monkeypatch.setattr(TorchAdapter, "_seconds", lambda self, timeout: slices.append(timeout) or 0.01)

    def arrive(rank):
        assert rank == 0 or any(len(slices) > 2 for _ in polls(30))
        store = dist.PrefixStore("p", ty.connect(tmp_path).as_torch())
        # What TORCH_DIST_INIT_BARRIER=1 runs.
        dist.distributed_c10d._store_based_barrier(rank, store, "group", 2, timedelta(seconds=60))
        return store.add("store_based_barrier_key:group", 0)

    assert for_each(arrive, range(2), 2) == [2, 2]
