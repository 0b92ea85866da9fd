"""States that would come back as something else: each is right, or refused by its cause."""

import argparse
from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import tensoryard as ty
from tests.checkpoint.support import assert_same, make_model, train
from tests.cli.test_cli import facts, run
from tests.launch import run_ranks


def test_a_list_in_a_variable_goes_on_over_three_jobs(tmp_path):
    for job in range(3):
        losses, tensors, seen, counts, best, inner = [], [], set(), Counter(), {}, []
        state = {"losses": losses, "tensors": tensors, "seen": seen, "counts": counts, "best": best}
        state |= {"nested": ([inner], 1), "args": argparse.Namespace(log=(log := [])), "twice": losses}
        checkpoints = ty.Checkpoints(tmp_path)
        checkpoints.restore(state)
        for items in (losses, inner, log):
            items.append(job)
        tensors.append(torch.tensor(job)), seen.add(job), counts.update("a")
        best[job] = job
        checkpoints.save(job, state)
        checkpoints.wait()
    saved = ty.load(tmp_path / "step-00000002")
    assert saved["losses"] == saved["twice"] == saved["nested"][0][0] == saved["args"].log == [0, 1, 2]
    assert saved["tensors"] == [0, 1, 2] and saved["seen"] == saved["best"].keys() == {0, 1, 2}
    assert saved["counts"] == {"a": 3}


def test_one_placeholder_under_two_keys_gets_two_values_and_a_refusal_changes_none(tmp_path):
    ty.save({"a": [1], "b": [2], "w": torch.ones(1)}, tmp_path)
    state = dict.fromkeys("ab", empty := [])
    with pytest.raises(ty.MismatchError):
        ty.load(tmp_path, into=state)
    assert empty == []
    ty.load(tmp_path, into=state, strict=False)
    assert state == {"a": [1], "b": [2]}


def with_rows(value):
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].table, model.tables = ty.HostRows((3, 2)), [ty.HostRows((2, 2))]
    for rows in (model[0].table, *model.tables):
        rows.push(torch.full((1, 2), value), [1])
    return model


def test_host_rows_inside_a_module_are_saved_with_it(tmp_path):
    ty.save({"model": with_rows(5.0)}, tmp_path)
    ty.load(tmp_path, into={"model": (model := with_rows(0.0))})
    for rows in (model[0].table, *model.tables):
        assert rows.pull([0, 1]).wait().tolist() == [[0, 0], [5, 5]]
    ty.save({"model": model.state_dict()}, tmp_path)
    with pytest.raises(ty.MismatchError, match="model/0.table.rows: missing"):
        ty.load(tmp_path, into={"model": model})
    ty.save({"model": model.state_dict(), "own": [model[0].table, *model.tables]}, tmp_path)
    other = with_rows(0.0)
    ty.load(tmp_path, into={"model": other, "own": [other[0].table, *other.tables]})
    assert other[0].table.pull([1]).wait().tolist() == [[5, 5]]


def differing(rank, folder):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    parallel = nn.parallel.DistributedDataParallel(model)
    model[1].running_mean.fill_(rank)
    ty.save({"model": parallel, "expert": {"w": torch.full((2,), rank)}, "seen": rank}, folder / "run")
    ty.load(folder / "run", into=(expert := {"w": torch.tensor([9, 9])}), key="expert", rank=3)
    assert expert["w"].tolist() == [3, 3]

    model[0].bias.data += rank == 2
    with pytest.raises(ty.Error, match="'model/0.bias': ranks 0 and 2 should hold replicas.*rank="):
        ty.save({"model": parallel}, folder / "diverged")
    ty.save({"model": model}, folder / "diverged")
    mesh = init_device_mesh("cpu", (2, 2))
    for drift in (0, 1):  # The second save has the first one's structure, whose plan must not be used again.
        hybrid = DTensor.from_local(
            torch.tensor([rank % 2 + drift * (rank == 3)]), mesh, [Replicate(), Shard(0)]
        )
        if not drift:
            ty.save({"w": hybrid}, folder / "hybrid")
    with pytest.raises(ty.Error, match="'w': ranks 1 and 3 should hold replicas"):
        ty.save({"w": hybrid}, folder / "hybrid")

    ambiguous = [_StridedShard(0, split_factor=4), _StridedShard(0, split_factor=2)]
    with pytest.raises(ty.Error, match="'w'.*put in different orders"):
        ty.save(
            {"w": distribute_tensor(torch.arange(16), mesh, ambiguous, src_data_rank=None)}, folder / "no"
        )
    dist.barrier()


def test_values_that_differ_between_ranks_are_never_taken_for_one(tmp_path):
    run_ranks(differing, 4, tmp_path)
    path, out = tmp_path / "run", tmp_path / "out.safetensors"
    for read in (ty.load, partial(ty.load, key="seen"), partial(ty.export, out=out)):
        with pytest.raises(ty.MismatchError, match="different values under '(expert/w|seen)'.*rank="):
            read(path)
    assert not out.exists()
    assert ty.load(path, rank=2)["seen"] == 2
    run("export", path, out, "--rank", "1")
    assert ty.load(out)["expert.w"].tolist() == ty.load(out)["model.1.running_mean"].tolist() == [1, 1]
    assert ty.export(path, out, key="model").per_rank == ["model/1.running_mean"]
    with pytest.raises(ty.MismatchError, match="no rank 4"):
        ty.load(path, rank=4)


def nested_shards(rank, folder):
    """As FSDP shards what expert and tensor parallelism have sharded: the last mesh dimension cuts first."""
    mesh = init_device_mesh("cpu", (2, 2, 2))
    data, expert, tensor = mesh.get_coordinate()
    strided = partial(_StridedShard, 0)
    layouts = {
        (tensor, expert, data): [strided(split_factor=4), strided(split_factor=2), Shard(0)],
        (expert, tensor, data, None): [strided(split_factor=4), Shard(0), Shard(0)],
    }
    state = {}
    for number, (places, placements) in enumerate(layouts.items()):
        for rows in (16, 10, 13, 18):
            local = torch.arange(rows)
            for place in places[:3]:
                local = local.split(-(-len(local) // 2))[place] if len(local) > place else local[:0]
            state[rows, number] = DTensor.from_local(local, mesh, placements, shape=(rows,), stride=(1,))
    ty.save(state, folder)


def test_shards_of_shards_of_shards_keep_their_rows(tmp_path):
    run_ranks(nested_shards, 8, tmp_path)
    assert_same(ty.load(tmp_path), {(n, k): torch.arange(n) for k in (0, 1) for n in (16, 10, 13, 18)})


@pytest.mark.parametrize("wide", [torch.float32, torch.bfloat16])
def test_a_value_beyond_float16_is_refused_and_a_masks_infinity_is_not(tmp_path, wide):
    mask, path, out = (
        torch.tensor([0, -torch.inf], dtype=wide),
        tmp_path / "run",
        tmp_path / "out.safetensors",
    )
    ty.save(
        {"mask": mask, "none": torch.ones(0), "net": {"w": torch.tensor([torch.nan, -1e5], dtype=wide)}}, path
    )
    target = {"w": torch.zeros(2).half()}
    with pytest.raises(ty.MismatchError, match="'net/w'.*float16 ends at 65,504"):
        ty.load(path, into=target, key="net", cast=True)
    assert target["w"].tolist() == [0, 0]
    with pytest.raises(ty.MismatchError, match="'net/w'.*float16 ends at 65,504.*keep_dtype"):
        ty.export(path, out, dtype="float16")
    assert [file.name for file in tmp_path.iterdir()] == ["run"]
    run("export", path, out, "--dtype", "float16", "--keep-dtype", "*.w")
    assert_same(ty.load(out)["mask"], mask.half())
    assert ty.load(out)["net.w"].dtype == wide
    with pytest.raises(ValueError, match="'w', which matches no tensor"):
        ty.export(path, out, dtype="float16", keep_dtype=["w"])


@pytest.mark.parametrize("scale", ["weight_scale", "weight_scale_inv", "scale_weight"])
def test_float8_with_a_scale_is_not_converted_without_it(tmp_path, scale):
    weight, path = torch.full((2, 2), 448).to(torch.float8_e4m3fn), tmp_path / "w.safetensors"
    save_file({"0.weight": weight, f"0.{scale}": torch.tensor(1e-4), "1.weight": weight.clone()}, path)
    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    for options in ({}, {"cast": True, "strict": False}, {"cast": True, "rename": {f"0.{scale}": None}}):
        with pytest.raises(ty.MismatchError, match=f"quantized, with the scale '0.{scale}'") as refusal:
            ty.load(path, into=model, **options)
        assert "cast=" not in str(refusal.value) and "strict=" not in str(refusal.value)
    with pytest.raises(ty.MismatchError, match=f"with the scale '0.{scale}'"):
        ty.export(path, tmp_path / "out", dtype="bfloat16")
    ty.load(path, into=model[0], key="1", cast=True)
    assert model[0].weight[0, 0] == 448


@pytest.mark.parametrize(("saved", "loaded"), [("AdamW", "Adam"), ("Adam", "AdamW"), ("Adam", "RAdam")])
def test_one_of_adams_relatives_refuses_anothers_state(tmp_path, saved, loaded):
    train(model := make_model(0), optimizer := getattr(torch.optim, saved)(model.parameters()), 1)
    ty.save(optimizer, tmp_path / "run")
    torch.save(optimizer.state_dict(), tmp_path / "optim.pt")
    for path in ("run", "optim.pt")[: 1 + ("decoupled_weight_decay" in optimizer.defaults)]:
        with pytest.raises(ty.MismatchError, match=f"saved by {saved}, not {loaded}"):
            ty.load(tmp_path / path, into=getattr(torch.optim, loaded)(model.parameters()))


def test_the_placeholders_of_zero_3_are_refused(tmp_path):
    model = make_model(0)
    model[2].weight.data, model[2].weight.ds_id = torch.empty(0), 2
    for state in (model, dict(model.named_parameters())):
        with pytest.raises(ty.SchemaError, match="'2.weight'.*ZeRO-3"):
            ty.save(state, tmp_path)


def draw_after_resume(rank, path):
    torch.manual_seed(100 + rank)
    ty.load(path, into={"rng": ty.RandomState(), "step": 0})
    return torch.rand(()).item()


def test_a_checkpoint_that_was_loaded_edited_and_saved_resumes(tmp_path):
    ty.save({"rng": ty.RandomState(), "step": 1}, tmp_path)
    expected = torch.rand(()).item()
    ty.save(ty.load(tmp_path) | {"step": 2}, tmp_path)
    first, second = run_ranks(draw_after_resume, 2, tmp_path)
    assert first == expected != second


def test_info_lists_tensors(tmp_path):
    checkpoints = ty.Checkpoints(tmp_path / "run")
    checkpoints.save(1, {"model": nn.Linear(2, 3, bias=False), "step": 1})
    ty.export(tmp_path / "run", tmp_path / "w.safetensors")
    listed = facts("info", tmp_path / "run", "--tensors")["tensors"]
    assert listed == {"model/weight": {"dtype": "float32", "shape": [3, 2]}}
    assert "model.weight: float32 (3, 2)" in run("info", tmp_path / "w.safetensors", "--tensors").stdout
