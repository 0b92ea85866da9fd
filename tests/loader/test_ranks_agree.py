"""What a loader checks of the process group, on real ranks."""

import time
from datetime import timedelta
from itertools import chain, islice
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tensoryard as ty
from tensoryard.loader import _rank_check, assign_ranks
from tests.launch import run_ranks
from tests.loader.test_state import ids
from tests.samples import numbers


def differing_loaders(rank, odd):
    table, other = numbers(100), int(rank == odd)
    resumed, looked_at = ty.Loader(table, 5, "random", seed=7), ty.Loader(table, 5, "random", seed=8)
    if other:
        resumed.skip(2)
        next(iter(looked_at)), next(iter(looked_at))
    loaders = [
        ("seed=4[23]", lambda: ty.Loader(table, 5, "random", seed=42 + rank % 2)),
        ("seed=", lambda: ty.Loader(table, 100, "random", seed=other)),
        ("order=", lambda: ty.Loader(table, 5, ["random", "quasi_random"][other])),
        ("indices=", lambda: ty.Loader(table, 5, indices=range(other, 90 + other))),
        ("records=", lambda: ty.Loader(table.select(range(other, 90 + other)), 5)),
        ("batch_size=", lambda: ty.Loader(table, 5 + other)),
        ("weights=", lambda: ty.Loader(ty.mix({"a": (table, 1), "b": (table, 1 + other)}), 5)),
        ("segments=", lambda: resumed),
        ("epoch=", lambda: looked_at),
    ]
    for cause, make in loaders:
        with pytest.raises(ty.MismatchError, match=f"{cause}.*world_size=1"):
            list(make())
        dist.barrier()
    with pytest.raises(ty.MismatchError, match="seed="):  # A loop that counts its steps.
        list(islice(ty.Loader(table, 60 // dist.get_world_size(), "random", seed=rank), 2))
    dist.barrier()
    with pytest.raises(ty.MismatchError, match="seed="):  # An epoch that never ends.
        for _ in ty.Loader(ty.mix({"a": (table, 1)}, size=10**15), 5, "random", seed=rank):
            time.sleep(0.01)
    dist.barrier()
    return ids(ty.Loader(table, 5, "random", seed=42))


@pytest.mark.parametrize(("ranks", "odd"), [(2, 1), (4, 0)])
def test_every_rank_refuses_loaders_that_differ(ranks, odd):
    assert sorted(chain(*run_ranks(differing_loaders, ranks, odd))) == list(range(100))


def right_programs(rank):
    table = numbers(40)
    train, val = ty.Loader(table, 4, "random"), ty.Loader(table, 3, indices=range(11))
    other = ty.Loader(table, 4, "random", seed=1)
    if rank == 0:
        next(iter(train)), next(iter(val)), next(iter(val))
        assert len(ids(ty.Loader(table, 4, world_size=1))) == 40
    assert len(ids(ty.Loader(table, 4, "random", seed=rank, rank=rank, world_size=2))) == 20
    list(islice(val, 2))  # As Lightning's sanity check does.

    # The second rank begins only when the first has had all batches but its last, so those did not wait.
    batches = iter(train)
    if rank == 1:
        dist.barrier()
    seen = ids(islice(batches, len(train) - 1))
    if rank == 0:
        dist.barrier()
    seen += ids(batches)

    for _ in range(3):
        for _ in zip(*([train, other] if rank else [other, train]), strict=True):
            total = torch.tensor([[batch["x"].sum(), len(batch.ids)] for batch in val]).sum(0)
            dist.all_reduce(total)
            assert total.tolist() == [55, 11]

    shared = ty.Loader(table, 4, "random")
    shared.skip(1)
    assign_ranks(shared, 0, 1)  # As under tensor parallelism.
    assert ids(shared) == ids(ty.Loader(table, 4, "random", world_size=1))[8:]
    return seen


def test_ranks_that_agree_are_left_alone():
    assert sorted(chain(*run_ranks(right_programs, 2))) == list(range(40))


def one_rank_evaluates(rank, folder):
    early, alone = ty.Loader(numbers(8), 2), ty.Loader(numbers(8), 2, world_size=1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", timedelta(seconds=120), 2, rank)
    with pytest.raises(ValueError, match="before the process group.*world_size=1"):
        iter(early)
    assert ids(alone) == list(range(8))
    assign_ranks(early, rank, 2)
    assert len(ids(early)) == 4

    with mock.patch.object(_rank_check, "_QUIET_SECONDS", 0.2):
        for evaluator in 0, 1:
            loader = ty.Loader(numbers(8 + 2 * evaluator), 2)
            if rank == evaluator:
                with (
                    mock.patch.object(_rank_check._Group.of_process(), "timeout", 0.5),
                    pytest.warns(UserWarning, match="waits for all 2 ranks"),
                    pytest.raises(ty.PeerError, match="timeout of 0.5 s.*world_size=1"),
                ):
                    list(islice(loader, len(loader)) if evaluator else loader)
            dist.barrier()
    dist.destroy_process_group()
    with pytest.raises(ValueError, match="in another process group"):
        iter(loader)


def test_a_loader_from_before_the_group_or_on_one_rank_is_refused(tmp_path):
    run_ranks(one_rank_evaluates, 2, tmp_path, with_group=False)
