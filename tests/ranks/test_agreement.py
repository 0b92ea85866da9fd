import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from tensoryard.errors import MismatchError, PeerError
from tensoryard.ranks import Agreement, SharedError
from tests.launch import run_ranks
from tests.store.tcp_server import tcp_server


def over_tcp(rank):
    """Replace the tests' group over a FileStore with one over a TCPStore that rank 0 hosts."""
    size = dist.get_world_size()
    store = tcp_server() if rank == 0 else None
    port = [store and store.port]
    dist.broadcast_object_list(port)
    dist.barrier()
    dist.destroy_process_group()
    store = store or dist.TCPStore("localhost", port[0])
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    return store


def every_step(rank):
    large = bytes(range(256)) * 40_000
    with Agreement("test") as ranks:
        assert ranks.gather({rank: rank}, root=1) == ([{0: 0}, {1: 1}, {2: 2}] if rank == 1 else None)
        assert ranks.decide(rank, lambda _: rank, root=2) == 2
        assert ranks.decide(rank, list) == [0, 1, 2]
        assert ranks.deal(rank, lambda values: values[::-1]) == 2 - rank
        assert ranks.decide(large if rank else b"", lambda values: values[1]) == large


def failures(rank):
    def fail_if(place):
        if (rank, place) == fault:
            raise OSError("disk full")

    for fault in [(0, "first"), (2, "first"), (1, "last"), (0, "deciding")]:
        culprit = fault[0]
        expected = (OSError, "^disk full") if rank == culprit else (PeerError, f"rank {culprit}.*disk full")
        with pytest.raises(expected[0], match=expected[1]), Agreement("test") as ranks:
            fail_if("first")
            ranks.deal(rank, lambda values: fail_if("deciding") or values)
            fail_if("last")
    with pytest.raises((MismatchError, PeerError), match="rank 1 is in load while rank 0 is in save"):  # noqa: SIM117
        with Agreement("load" if rank == 1 else "save"):
            pass


def steps_and_failures(rank, tcp):
    store = over_tcp(rank) if tcp else dist.distributed_c10d._get_default_store()

    def keys():
        dist.barrier()
        count = store.num_keys()
        dist.barrier()
        return count

    before = keys()
    every_step(rank)
    failures(rank)
    shared_faults(rank)
    for _ in range(20):
        with Agreement("test") as ranks:
            assert ranks.decide(rank, sum) == 3
    assert keys() == before
    pair = dist.new_group([1, 2])
    if rank == 0:
        with pytest.raises(ValueError, match="not in the group"):
            Agreement("test", pair)
    else:
        with Agreement("test", pair) as ranks:
            assert ranks.decide(rank, list) == [1, 2] and ranks.name(0) == "rank 1"


@pytest.mark.parametrize("tcp", [False, True])
def test_steps_and_failures_reach_every_rank_and_leave_no_keys(tcp):
    run_ranks(steps_and_failures, 3, tcp)


def in_background(rank):
    store = over_tcp(rank)

    def work(ranks):
        with ranks:
            return [ranks.decide(step, sum) for step in range(20)]

    result = ThreadPoolExecutor().submit(work, Agreement("test"))
    for _ in range(20):
        dist.all_reduce(torch.ones(1))
    if rank == 1 and hasattr(store, "clone"):
        store.wait(["done"])  # Holds this client's lock.
    assert result.result() == list(range(0, 40, 2))
    store.set("done", "")


def test_a_background_thread_agrees_while_the_main_one_is_busy():
    run_ranks(in_background, 2)


def with_a_death(rank, victim, tcp):
    if tcp:
        over_tcp(rank)
    ranks = Agreement("test", timeout=3)
    dist.barrier()
    if rank == victim:
        time.sleep(0.2)
        os._exit(1)
    with pytest.raises(PeerError, match=f"rank {victim}"), ranks:
        ranks.barrier()


@pytest.mark.parametrize(("victim", "tcp"), [(1, False), (0, True)])
def test_a_dead_rank_is_named(victim, tcp):
    assert run_ranks(with_a_death, 3, victim, tcp, may_die=True).count(None) == 2


def test_a_single_process_needs_no_group():
    with Agreement("test") as ranks:
        assert (ranks.decide(5, list), ranks.deal(5, list), ranks.name(0)) == ([5], 5, "rank 0")


def attempt(rank, port, number):
    """Like torchrun's restarts: a new group, whose store still has the keys of the last."""
    kept = dist.TCPStore("localhost", port)
    dist.distributed_c10d._get_process_group_store = lambda group: kept
    if number == 0:
        if rank == 2:
            Agreement("test")
        else:
            with pytest.raises(PeerError, match="no answer"), Agreement("test", timeout=0.5) as ranks:
                ranks.decide("stale", list)
        return None
    time.sleep(0.2 * (rank == 2))
    with Agreement("test") as ranks:
        return ranks.decide(rank, list)


def test_a_restarted_job_ignores_the_messages_of_the_last_attempt():
    server = tcp_server()
    run_ranks(attempt, 3, server.port, 0)
    assert run_ranks(attempt, 3, server.port, 1) == [[0, 1, 2]] * 3


def first_failure(rank):
    time.sleep(0.3 * rank)
    with pytest.raises(PeerError if rank else OSError, match="disk full"), Agreement("test", timeout=1000):
        if rank == 0:
            raise OSError("disk full")


def test_a_failure_before_the_first_step_reaches_a_late_rank():
    run_ranks(first_failure, 2)


def shared_faults(rank):
    def missing_on(culprit):
        if rank == culprit:
            raise FileNotFoundError("no such part")

    def differ(values):
        raise MismatchError(f"{values} differ")

    with pytest.raises(MismatchError, match=r"\[0, 1, 2\] differ"), Agreement("test") as ranks:
        with pytest.raises(SharedError) as shared:
            ranks.together(lambda: missing_on(2))
        assert isinstance(shared.value.error, FileNotFoundError) and "no such part" in str(shared.value.error)
        assert ranks.together(lambda: rank, sum) == 3
        ranks.together(lambda: rank, differ, root=1)
