"""RankWriter over real process groups."""

import errno
import os
import shutil
import time
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import tensoryard as ty
from tensoryard.ranks import Link
from tensoryard.storage import LocalFolder
from tensoryard.table import _part_writer
from tests.launch import run_ranks
from tests.support import flip_bit, memory_mb, reset_peak_memory

SCHEMA = {"x": ty.Array("int64")}


def path_of(disk, folder, rank):
    return {"ram": None, "shared": folder / "shared", "private": folder / f"private {rank}"}[disk]


def xs(table):
    return table.take(range(len(table)))["x"].tolist()


def detection(rank, number):
    generator = torch.Generator().manual_seed(100 * rank + number)
    return {
        "mask": torch.rand(112, 112, generator=generator),
        "labels": torch.randint(1 << 30, (4, 64, 64), generator=generator, dtype=torch.int32),
    }


def on_eight_ranks(rank, folder):
    schema = {"mask": ty.Array("float32", (112, 112)), "labels": ty.Array("int32", (4, 64, 64))}
    for disk, dst in [("ram", 0), ("shared", 0), ("private", 5)]:
        writer = ty.RankWriter(path_of(disk, folder, rank), schema)
        assert [writer.put(detection(rank, number)) for number in range(rank + 1)] == list(range(rank + 1))
        table = writer.gather(dst)
        assert (table is None) == (rank != dst)
        if rank == dst:
            places = [(source, number) for source in range(8) for number in range(source + 1)]
            table = table if disk == "ram" else ty.open(path_of(disk, folder, rank))
            assert len(table) == len(places) and table.ids is None
            for record, (source, number) in zip(table, places):
                for found in record, table.of_rank(source)[number]:
                    torch.testing.assert_close(found, detection(source, number), rtol=0, atol=0)


def test_eight_ranks_gather_from_ram_and_from_files(tmp_path):
    run_ranks(on_eight_ranks, 8, tmp_path)
    parts = {folder.name: len(list(folder.glob("*.safetensors"))) for folder in tmp_path.iterdir()}
    assert parts == {"shared": 8, **{f"private {rank}": 8 * (rank == 5) for rank in range(8)}}


def evaluate(rank):
    writer = ty.RankWriter(None, {"square": ty.Array("int64")})
    for start in range(0, 22, 8):
        places = torch.arange(start, min(start + 8, 22))[rank::2]
        writer.put_batch({"square": (places % 21) ** 2}, ids=places % 21, valid=places < 21)
    table = writer.gather()
    if rank == 0:
        inputs = ty.TableWriter(None, SCHEMA)
        inputs.put_batch({"x": range(21)})
        joined = inputs.close().with_columns(table)
        assert table.ids.tolist() == list(range(21))
        assert all(record["square"] == record["x"] ** 2 for record in joined)


def test_21_samples_on_2_ranks_gather_to_21_records():
    run_ranks(evaluate, 2)


def odd_groups(rank, folder):
    boxes = {"boxes": ty.Array("float32", (None, 4))}
    for disk in "ram", "private":
        writer = ty.RankWriter(path_of(disk, folder, rank), boxes)
        if rank == 2:
            writer.put({"boxes": torch.zeros(0, 4)}, id=3)
        if (table := writer.gather()) is not None:
            assert (table.ids.tolist(), table[0]["boxes"].shape, len(table.of_rank(1))) == ([3], (0, 4), 0)
    assert len(ty.RankWriter(None, boxes).gather() or ()) == 0

    # A back end that moves no CPU tensor, as NCCL moves none.
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    pair = dist.new_group([1, 2], backend="fake")
    if rank:
        fields = [("x", ty.Array("int64")), ("y", ty.Text())]
        writer = ty.RankWriter(None, dict(fields if rank == 1 else fields[::-1]), group=pair)
        writer.put({"x": rank, "y": "y"})
        table = writer.gather(dst=1)
        assert table is None if rank == 1 else (xs(table), xs(table.of_rank(0))) == ([1, 2], [1])


def test_empty_ranks_and_a_sub_group_without_gloo(tmp_path):
    run_ranks(odd_groups, 3, tmp_path)


def late_files(rank, folder):
    size, received = LocalFolder.size, []

    def lagging_size(self, name):
        return size(self, "not yet" if name.endswith("1.safetensors") and not received else name)

    _part_writer.PART_BYTES = 16
    for mode, lag, copies in [("create", size, 0), ("append", lagging_size, 1)]:
        received.clear()
        writer = ty.RankWriter(folder, SCHEMA, mode)
        ids = writer.put_batch({"x": torch.arange(6) + 10 * rank})
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(LocalFolder, "size", lag)
            patch.setattr(Link, "receive", noting(received))
            table = writer.gather()
        dist.barrier()
        assert len(received) == (copies if rank == 0 else 0)
        assert xs(ty.open(folder).of_rank(rank).select(ids)) == list(range(10 * rank, 10 * rank + 6))
    return table and table.verify()


def noting(sizes, receive=Link.receive):
    return lambda link, size: sizes.append(size) or receive(link, size)


def test_only_files_that_dst_cannot_see_are_copied(tmp_path):
    run_ranks(late_files, 2, tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) == 12


def disk_full(*_):
    raise OSError(errno.ENOSPC, "No space left")


def failures(rank, folder):
    store = dist.distributed_c10d._get_default_store()
    path = path_of("private", folder, rank)

    def fails_on(culprit, kind, cause):
        own = rank == culprit
        return pytest.raises(
            kind if own else ty.PeerError, match=cause if own else f"rank {culprit}.*{cause}"
        )

    def keys():
        return dist.barrier() or store.num_keys(), dist.barrier()

    before = keys()
    with fails_on(1, ValueError, "mode must be"):
        ty.RankWriter(path, SCHEMA, "typo" if rank == 1 else "create").gather()
    with fails_on(0, ty.SchemaError, "0.5"), ty.RankWriter(path, SCHEMA) as writer:
        writer.put({"x": 1 if rank else 0.5})
        writer.gather()
    assert not list(path.glob("*"))
    with pytest.raises(ty.MismatchError, match="rank 0 and rank 2 .* 'x' is Array.'int64'.*int32"):
        ty.RankWriter(None, {"x": ty.Array("int32" if rank == 2 else "int64")}).gather()
    writer = ty.RankWriter(None, SCHEMA)
    writer.put({"x": 0}, id=rank or None)
    with pytest.raises(ty.MismatchError, match="rank 1 put records with sample ids and rank 0 without"):
        writer.gather()

    writer = ty.RankWriter(path, SCHEMA)
    writer.put_batch({"x": torch.full((1 << 20,), rank)})
    with pytest.raises(ty.MismatchError, match="dst=0 and dst=1"):
        writer.gather(dst=rank)
    read_ranges = LocalFolder.read_ranges
    for culprit, method, fault in [
        (
            1,
            "read_ranges",
            lambda self, ranges: disk_full() if ranges[0].start else read_ranges(self, ranges),
        ),
        (0, "write", lambda self, name, chunks, size: disk_full(next(chunks))),
        (0, "create", disk_full),
    ]:
        with pytest.MonkeyPatch.context() as patch, fails_on(culprit, OSError, "No space"):
            if rank == culprit:
                patch.setattr(LocalFolder, method, fault)
            writer.gather()
    (part,) = path.glob("*.safetensors") if rank == 2 else [None]
    for _ in range(rank == 2):
        flip_bit(part, 5000)
    with fails_on(0, ty.CorruptError, f"{part.name if part else ''} of rank 2, in .*private 2.*checksum"):
        writer.gather()
    for _ in range(rank == 2):
        flip_bit(part, 5000)
    if (table := writer.gather()) is not None:
        assert len(table) == 3 << 20 and xs(table.select([0, 1 << 20, -1])) == [0, 1, 2]
    assert keys() == before


def test_a_failure_on_one_rank_raises_on_all_and_loses_nothing(tmp_path):
    run_ranks(failures, 3, tmp_path)


def disagreements(rank, folder):
    with pytest.raises(ty.MismatchError, match="rank 0 and rank 1 have mode='overwrite' and 'append'"):
        ty.RankWriter(folder, SCHEMA, "append" if rank else "overwrite").gather()
    writer = ty.RankWriter(folder if rank else None, SCHEMA)
    writer.put({"x": rank})
    with pytest.raises(ty.MismatchError, match="rank 1 has a path, but dst, rank 0, has path=None"):
        writer.gather()
    writer.gather(dst=1)
    assert xs(ty.open(folder)) == [0, 1]


def test_modes_must_agree_and_files_are_not_gathered_into_ram(tmp_path):
    run_ranks(disagreements, 2, tmp_path)


def failure_between_tries(rank):
    with pytest.raises(KeyError) if rank else nullcontext(), ty.RankWriter(None, SCHEMA) as writer:
        with pytest.raises(ty.MismatchError):
            writer.gather(dst=rank)
        if rank:
            raise KeyError("bug")
        for _ in range(2):
            with pytest.raises(ty.PeerError, match="rank 1 failed.*bug"):
                writer.gather()
    assert (ty.RankWriter(None, SCHEMA).gather() is None) == bool(rank)


def test_an_exception_after_a_failed_gather_reaches_every_retry():
    run_ranks(failure_between_tries, 2)


def failure_beside_a_collective(rank, culprit, in_constructor):
    if rank == culprit:
        with pytest.raises(ValueError), ty.RankWriter(None, SCHEMA, "typo" if in_constructor else "create"):
            raise ValueError("typo")
    dist.barrier()  # The others come only after the exception has left.
    if rank != culprit:
        with pytest.raises(ty.PeerError, match=f"rank {culprit} failed.*typo"):
            ty.RankWriter(None, SCHEMA).gather()


@pytest.mark.parametrize(("culprit", "in_constructor"), [(0, False), (1, True)])
def test_an_exception_leaves_without_the_others_who_hear_of_it_later(culprit, in_constructor):
    run_ranks(failure_beside_a_collective, 2, culprit, in_constructor, timeout=60)


def failure_and_exit(rank, culprit):
    writer = ty.RankWriter(None, SCHEMA)
    dist.barrier()
    if rank == culprit:
        with pytest.raises(KeyError), writer:
            raise KeyError("bug")
        os._exit(1)
    with pytest.raises(RuntimeError):
        dist.all_reduce(torch.ones(1))
    with pytest.raises(ty.PeerError, match=f"rank {culprit} failed.*bug"):
        writer.gather()


@pytest.mark.parametrize("culprit", [0, 1])
def test_the_cause_outlives_the_rank_that_failed(culprit):
    assert run_ranks(failure_and_exit, 2, culprit, may_die=True, timeout=60)[1 - culprit] is None


def death_in_transit(rank):
    writer = ty.RankWriter(None, SCHEMA)
    writer.put_batch({"x": torch.arange(1 << 20)})
    if rank == 1:
        writer._gathering._read = lambda name, start, into: start and os._exit(1)
    with pytest.raises(ty.PeerError, match="no connection to rank 1"):
        writer.gather()


def test_a_rank_that_dies_while_it_sends_is_named():
    assert run_ranks(death_in_transit, 3, may_die=True).count(None) == 2


def impatient_group():
    group = dist.new_group()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2), group)
    return group


def absent_rank(rank):
    writer = ty.RankWriter(None, SCHEMA, group=impatient_group())
    if rank == 0:
        with pytest.raises(ty.PeerError, match="no answer from rank 1 within 2 s"):
            writer.gather()


def test_a_rank_that_never_gathers_is_named_after_the_timeout_of_the_group():
    run_ranks(absent_rank, 2)


def slow_disk(rank, folder):
    _part_writer.PART_BYTES = 8
    writer = ty.RankWriter(path_of("private", folder, rank), SCHEMA, group=impatient_group())
    writer.put_batch({"x": range(8 if rank == 1 else 1)})
    write = LocalFolder.write
    if rank == 0:
        LocalFolder.write = lambda *arguments: time.sleep(0.3) or write(*arguments)
    dist.barrier()
    return len(writer.gather() or ())


def test_a_long_copy_is_no_timeout(tmp_path):
    assert run_ranks(slow_disk, 3, tmp_path) == [10, 0, 0]


def stream_large(rank, folder):
    os.fsync = lambda descriptor: None  # The disk would take most of the time.
    writer = ty.RankWriter(path_of("private", folder, rank), {"x": ty.Array("int64", 1 << 17)})
    reset_peak_memory()
    before = memory_mb("VmRSS")
    for number in range(2100 * rank):
        writer.put({"x": torch.full((1 << 17,), number)})
    table = writer.gather()
    grown = memory_mb("VmHWM") - before
    assert rank or (len(table), table[-1]["x"][-1]) == (2100, 2099)
    return grown


def test_over_2_gb_stream_through_a_small_heap(tmp_path):
    try:
        assert max(run_ranks(stream_large, 2, tmp_path)) < 200
    finally:
        shutil.rmtree(tmp_path)
