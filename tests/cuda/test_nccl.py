"""NCCL groups, which only a real GPU can run."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tensoryard as ty
from tests.checkpoint.support import assert_same, full, make_model
from tests.cuda.support import keep_busy
from tests.launch import run_ranks
from tests.samples import numbers

pytestmark = [pytest.mark.gpu, pytest.mark.nccl]


def join_nccl(rank, folder):
    # NCCL lets two ranks share a GPU only if it takes them for two hosts.
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl", store=ty.connect(folder / "store").as_torch(), rank=rank, world_size=2)


def evaluate(rank, folder):
    join_nccl(rank, folder)
    dist.all_reduce(total := torch.tensor([rank + 1], device="cuda"))
    assert total.item() == 3
    for path in None, folder / "shared", folder / f"private {rank}":
        with ty.RankWriter(path, {"square": ty.Array("int64")}) as writer:
            for batch in ty.Loader(numbers(101), 8, "random", device="cuda"):
                keep_busy()
                writer.put_batch({"square": batch["x"] ** 2}, ids=batch.ids, valid=batch.valid)
            table = writer.gather()
        if rank == 0:
            assert table.ids.tolist() == list(range(101))
            assert table.take(range(101))["square"].tolist() == [n * n for n in range(101)]


def test_the_store_starts_nccl_and_records_are_gathered_in_it(tmp_path):
    run_ranks(evaluate, 2, tmp_path, with_group=False)


def training_job(kind, seed):
    model = make_model(seed).cuda()
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif kind == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cuda", (2,)))
    return {"model": model, "optim": torch.optim.AdamW(model.parameters(), fused=True)}


def train(job):
    for _ in range(2):
        job["optim"].zero_grad()
        job["model"](torch.ones(8, 4, device="cuda")).square().mean().backward()
        job["optim"].step()


def weights_of(job):
    return [full(weight.detach()).cpu() for weight in job["model"].parameters()]


def train_and_resume(rank, folder):
    join_nccl(rank, folder)
    for kind in "ddp", "fsdp":
        unbroken, resumed = training_job(kind, 0), training_job(kind, 1)
        train(unbroken)
        at_save = weights_of(unbroken)
        saving = ty.save_async(unbroken, folder / kind)
        train(unbroken)  # Its collectives run while the checkpoint is written.
        saving.wait()
        ty.load(folder / kind, into=resumed)
        train(resumed)
        assert_same(weights_of(resumed), weights_of(unbroken))
    return at_save


def test_nccl_ranks_resume_bit_for_bit_and_one_cpu_reads_their_shards(tmp_path):
    at_save = run_ranks(train_and_resume, 2, tmp_path, with_group=False)[0]
    assert_same(list(ty.load(tmp_path / "fsdp")["model"].values()), at_save)
