"""Saved by N real ranks, loaded by M."""

import os
import random
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, zeros
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import tensoryard as ty
from tensoryard.checkpoint.save import _draft
from tests.checkpoint.support import Stateful, assert_same, data_parts, full, make_model, stored_bytes, train
from tests.launch import run_ranks

WHOLE = torch.arange(6 * 5 * 2.0).reshape(6, 5, 2)


def first_ranks(count):
    """A group of the first ranks, which stands for a job of that size, and its mesh."""
    group = dist.new_group(range(count))
    return (group, DeviceMesh.from_group(group, "cpu")) if dist.get_rank() < count else (None, None)


def reshard(rank, folder):
    square = init_device_mesh("cpu", (2, 4))
    jobs = {count: first_ranks(count) for count in (1, 3, 4, 8)}
    layouts = [(*jobs[count], [Shard(dim)]) for count in jobs for dim in (0, 1)]
    layouts += [
        (dist.group.WORLD, square, placements)
        for placements in ([Shard(0), Shard(1)], [Shard(0), Shard(0)], [Replicate(), Shard(-1)])
    ]
    for number, (group, mesh, placements) in enumerate(layouts):
        if number in (4, 8, 10):  # Rows as 2, 2, 2, 0; a grid; replicas.
            if mesh:
                ty.save({"w": distribute_tensor(WHOLE, mesh, placements)}, f"{folder}/{number}", group)
            dist.barrier()
            assert stored_bytes(f"{folder}/{number}") == WHOLE.nbytes
            assert_same(ty.load(f"{folder}/{number}"), {"w": WHOLE})
    for group, mesh, placements in filter(lambda layout: layout[1], layouts):
        expected = distribute_tensor(WHOLE, mesh, placements).to_local()
        for number in (4, 8):
            target = distribute_tensor(torch.zeros_like(WHOLE), mesh, placements)
            ty.load(f"{folder}/{number}", into={"w": target}, group=group)
            assert torch.equal(target.to_local(), expected)


def test_uneven_and_empty_shards_load_on_any_mesh(location):
    run_ranks(reshard, 8, location)


def parallel_job(kind, seed, optimizer="AdamW"):
    model = make_model(seed, width=8)
    model[2], model[4] = nn.Linear(8, 6), nn.Linear(6, 3)
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif kind == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (4,)))
    elif kind == "hsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards")))
    elif kind == "fsdp+tp":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(model, mesh=mesh["dp"])
    return {"model": model, "optim": getattr(torch.optim, optimizer)(model.parameters(), 0.01, foreach=False)}


def full_state(job):
    weights = [full(parameter.detach()) for parameter in job["model"].parameters()]
    return weights, full(job["optim"].state_dict())


def parallel_training(rank, folder):
    kinds = ["ddp", "fsdp", "hsdp", "fsdp+tp", "plain"]
    for kind, other in zip(kinds, kinds[1:] + kinds[:1]):
        unbroken, resumed, changed = parallel_job(kind, 0), parallel_job(kind, 1), parallel_job(other, 2)
        train(*unbroken.values(), 2)
        saving = ty.save_async(unbroken, f"{folder}/{kind}")
        at_save = [tensor.clone() for tensor in full_state(unbroken)[0]]
        train(*unbroken.values(), 2, first=2)  # Its collectives run while the checkpoint is written.
        saving.wait()
        for job in (resumed, changed):
            assert ty.load(f"{folder}/{kind}", into=job).per_rank == []
        assert_same(full_state(changed)[0], at_save)
        assert_same(full_state(changed), full_state(resumed))
        train(*resumed.values(), 2, first=2)
        assert_same(full_state(resumed), full_state(unbroken))
        assert stored_bytes(f"{folder}/{kind}") == 3 * sum(tensor.nbytes for tensor in at_save) + 6 * 4


def test_parallel_training_resumes_bit_for_bit_and_under_another_plan(location):
    run_ranks(parallel_training, 4, location)


def own_values(rank):
    norm = nn.BatchNorm1d(2)
    norm.running_mean.fill_(rank)
    return {
        "same": torch.ones(3),
        "norm": norm,
        "rng": torch.Generator().manual_seed(rank),
        "own": {
            "tensor": torch.full((rank + 1,), rank),
            "number": rank // 2,
            "list": [torch.tensor(rank)] * rank,
            "counts": Counter({rank: 1}),
            "object": Stateful(seen={f"by {rank}": rank}),
        },
    }


def blank_values():
    state = own_values(9)
    state["own"] = {
        "tensor": None,
        "number": -1,
        "list": [],
        "counts": Counter(),
        "object": Stateful(seen={}),
    }
    return state


def assert_own(state, rank):
    expected = own_values(rank)["own"]
    assert_same(state["own"].pop("object").state, expected.pop("object").state)
    assert_same(state["own"], expected)
    assert state["norm"].running_mean[0] == state["rng"].initial_seed() == rank


def per_rank(rank, path):
    pair, trio = first_ranks(2)[0], first_ranks(3)[0]
    if trio:
        ty.save(own_values(rank), path, trio)
        state = blank_values()
        state["own"]["object"] = Stateful(seen={"by 0": -1})  # No reason to mix in what rank 0 saved.
        result = ty.load(path, into=state, group=trio)
        assert_own(state, rank)
        assert {"norm/running_mean", "rng", "own/tensor", "own/number"} < set(result.per_rank)
        assert "same" not in result.per_rank
    dist.barrier()
    for group in filter(None, (dist.group.WORLD, pair)):
        with pytest.raises(ty.MismatchError, match='own/number: each of 3 ranks .* per_rank="wrap"'):
            ty.load(path, into=(state := blank_values()), group=group)
        del state["own"]
        assert ty.load(path, into=state, strict=False, group=group).unexpected == ["own"]
        assert state["norm"].running_mean[0] == rank % 3
        assert state["rng"].initial_seed() == (rank if rank < 3 else 9)
        ty.load(path, into=(state := blank_values()), per_rank="wrap", group=group)
        assert_own(state, rank % 3)
    with pytest.warns(UserWarning, match="only the lowest rank's copy of norm/running_mean"):
        ty.load(path, key="norm")
    whole = ty.load(path, rank=0)["own"]
    assert (whole["tensor"].tolist(), whole["list"], whole["counts"]) == ([0], [], Counter({0: 1}))


def pipeline(rank, path):
    def stage(seed, layers):
        model = nn.ModuleDict({name: make_model(seed + int(name)) for name in layers})
        return {"model": model, "optim": torch.optim.Adam(model.parameters())}

    def trained(layers):
        state = stage(0, layers)
        for layer in state["model"].values():
            train(layer, state["optim"], 1)
        return state

    ty.save(trained(str(rank // 2)), path)  # Two stages of two replicas.
    pair, one = first_ranks(2)[0], first_ranks(1)[0]
    for group, layers in ((dist.group.WORLD, str(rank % 2)), (pair, str(1 - rank)), (one, "01")):
        if group:
            ty.load(path, into=(state := stage(5, layers)), group=group)
            for key, expected in trained(layers).items():
                assert_same(state[key].state_dict(), expected.state_dict())
    with pytest.raises(ty.MismatchError, match="model/1.0.weight: unexpected"):
        ty.load(path, into=stage(5, "0"))


def separate_meshes(rank, path):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "tp"))["tp"]
    same, own = (distribute_tensor(value, mesh, [Shard(0)]) for value in (WHOLE, WHOLE + rank // 2))
    ty.save({"same": same, "tied": same.detach(), "own": own}, path)
    assert stored_bytes(path) == 3 * WHOLE.nbytes
    state = {key: torch.zeros_like(same) for key in ("same", "tied", "own")}
    assert ty.load(path, into=state).per_rank == ["own"]
    assert_same(full(state), {"same": WHOLE, "tied": WHOLE, "own": WHOLE + rank // 2})


def unusual_placements(rank, path):
    line, part = init_device_mesh("cpu", (4,)), DeviceMesh("cpu", [1, 2])
    rows = torch.arange(16.0)
    local = rows.reshape(2, 4, 2)[:, rank].flatten()
    strided = DTensor.from_local(
        local, line, [_StridedShard(0, split_factor=2)], shape=rows.shape, stride=(1,)
    )
    held = rows[8 * (rank - 1) : 8 * rank] if rank in (1, 2) else torch.empty(0)
    some = DTensor.from_local(held, part, [Shard(0)], shape=rows.shape, stride=(1,))
    scalar = distribute_tensor(torch.tensor(3.0), line, [Replicate()])
    ty.save(state := {"strided": strided, "some": some, "scalar": scalar}, path)
    assert_same(ty.load(path), {"strided": rows, "some": rows, "scalar": torch.tensor(3.0)})
    expected = [value.to_local().clone() for value in state.values()]
    for value in state.values():
        value.to_local().zero_()
    ty.load(path, into=state)
    assert_same([value.to_local() for value in state.values()], expected)
    with pytest.raises(ty.SchemaError, match="'sum'.*Partial"):
        ty.save({"sum": DTensor.from_local(rows, line, [Partial()])}, path)
    with pytest.raises(ty.SchemaError, match="'odd'.*local shape"):
        ty.save({"odd": DTensor.from_local(rows, line, [Shard(0)], shape=(20,), stride=(1,))}, path)
    with pytest.raises((ty.MismatchError, ty.PeerError), match="'w'.*hold 12 of 16"):
        ty.save({"w": zeros(16, device_mesh=line, placements=[Shard(0)])} if rank else {}, path)
    assert set(ty.load(path)) == set(state)


def factored_state(rank, path):
    def job():
        weight = nn.Parameter(
            distribute_tensor(WHOLE[..., 0].clone(), init_device_mesh("cpu", (4,)), [Shard(0)])
        )
        return weight, torch.optim.Adafactor([weight])

    (weight, optimizer), (other, fresh) = job(), job()
    optimizer.state[weight] = {"step": torch.tensor(1.0), "row_var": weight.detach().sum(1, keepdim=True)}
    ty.save(optimizer, path)
    ty.load(path, into=fresh)
    assert fresh.state[other]["row_var"].placements == (Shard(0),)
    assert_same(full(fresh.state[other]), full(optimizer.state[weight]))


def even_spread(rank, path):
    torch.manual_seed(0)
    state = {"huge": torch.rand(1 << 21), **{number: torch.rand(1000) for number in range(50)}}
    ty.save(state, path)
    by_rank = Counter()
    for part in data_parts(path):
        by_rank[part["name"].split("-")[1]] += part["data_size"]
    assert len(by_rank) == 4 and max(by_rank.values()) < 1.1 * min(by_rank.values())
    assert by_rank.total() == sum(tensor.nbytes for tensor in state.values())
    assert_same(ty.load(path), state)


def one_rank_disagrees(rank, path):
    ty.save({"w": torch.ones(2)}, path)
    with pytest.raises(ty.MismatchError, match=r"w: float32 \(2,\) was saved"):
        ty.load(path, into={"w": (target := torch.zeros(3 if rank == 2 else 2))})
    assert not target.any()
    for save in (ty.save, lambda *arguments: ty.save_async(*arguments).wait()):
        with pytest.raises(ty.SchemaError if rank == 1 else ty.PeerError, match="'w'"):
            save({"w": object() if rank == 1 else 0}, path)
    assert ty.load(path)["w"].tolist() == [1, 1]


def first_fsdp(rank, path):
    def job(seed, use_orig_params):
        model = FullyShardedDataParallel(
            make_model(seed), device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
        return {"model": model, "optim": torch.optim.AdamW(model.parameters())}

    for use_orig_params in (True, False):
        unbroken, resumed = job(0, use_orig_params), job(1, use_orig_params)
        train(*unbroken.values(), 2)
        ty.save(unbroken, path)
        ty.load(path, into=resumed)
        for each in (unbroken, resumed):
            train(*each.values(), 2, first=2)
        for key in unbroken:
            assert_same(resumed[key].state_dict(), unbroken[key].state_dict())


def own_random_states(rank, path):
    def seed(number):
        random.seed(number), np.random.seed(number), torch.manual_seed(number)

    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    expected = seed(rank if rank < 2 else 9) or draws()
    if pair := first_ranks(2)[0]:
        seed(rank)
        ty.save({"rng": ty.RandomState()}, path, pair)
    dist.barrier()
    seed(9)
    ty.load(path, into={"rng": ty.RandomState()})
    assert draws() == expected


SCENARIOS = [
    first_fsdp,
    own_random_states,
    per_rank,
    pipeline,
    separate_meshes,
    unusual_placements,
    factored_state,
    even_spread,
    one_rank_disagrees,
]


def scenarios(rank, folder):
    for scenario in SCENARIOS:
        scenario(rank, f"{folder}/{scenario.__name__}")
        dist.barrier()


def test_states_that_differ_between_ranks(location):
    run_ranks(scenarios, 4, location)


def unshared(rank, folder):
    os.makedirs(f"{folder}/{rank}")
    os.chdir(f"{folder}/{rank}")
    _draft.LATE_FILE_SECONDS = 0.2
    checkpoints = ty.Checkpoints("run")
    checkpoints.save(1, {"step": 1})  # The other rank has nothing to write, and must notice anyway.
    with pytest.raises((FileNotFoundError, ty.PeerError), match="shared between all ranks"):
        checkpoints.wait()
    assert checkpoints.latest() is None


def test_a_folder_that_is_not_shared_fails_the_save(tmp_path):
    run_ranks(unshared, 2, tmp_path)
