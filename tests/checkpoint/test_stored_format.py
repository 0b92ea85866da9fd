"""A checkpoint that release 0.1 wrote on two ranks. It must load for ever, so never write it again."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import tensoryard as ty
from tests.checkpoint.support import assert_same
from tests.launch import run_ranks

FIXTURE = Path(__file__).parent / "version-1"
GRID = torch.arange(15, dtype=torch.bfloat16).reshape(3, 5)


def values():
    return {
        "step": 7,
        3: (GRID[0].clone(), [None, 2**70]),
        "counts": Counter({1: 2}),
        "array": np.arange(3, dtype=np.int16),
        "bytes": b"x" * 1100,
        "history": list(range(400)),
    }


def job():
    model = nn.BatchNorm1d(2)
    return {"model": model, "optim": torch.optim.SGD(model.parameters(), 0.5, 0.9), "rng": torch.Generator()}


def write(rank, path):
    state = job()
    state["model"].running_mean.fill_(rank)
    state["optim"].state[state["model"].bias]["momentum_buffer"] = torch.tensor([1.0, 2.0])
    state["rng"].manual_seed(5)
    grid = distribute_tensor(GRID, init_device_mesh("cpu", (2,)), [Shard(1)])
    ty.save({**state, **values(), "grid": grid, "tied": grid, f"only {rank}": rank}, path)


def check(path):
    with pytest.warns(UserWarning, match="model/running_mean"):
        whole = ty.load(path)
    assert_same({key: whole[key] for key in values()}, values())
    assert torch.equal(whole["grid"], GRID) and whole["tied"] is whole["grid"] and whole["only 1"] == 1
    state = job()
    assert ty.load(path, into=state, strict=False).per_rank == ["model/running_mean"]
    assert state["optim"].state[state["model"].bias]["momentum_buffer"].tolist() == [1, 2]
    assert state["rng"].initial_seed() == 5


def read_as_documented(path, key):
    """A top-level bfloat16 tensor, by docs/reference/checkpoint-format.md alone."""
    manifest = json.loads(max(path.glob("manifest-*.json")).read_bytes())
    parts = manifest["parts"]
    index = load_file(path / parts[manifest["content"]["index"]]["name"])
    layout, boxes = json.loads(bytes(index["__ty/layout"].numpy())), iter(index["__ty/boxes"].tolist())
    ((_, _, wanted),) = next(found for parent, name, found in layout["entries"] if (parent, name) == (0, key))
    whole = torch.empty(layout["tensors"][wanted][1], dtype=torch.bfloat16)
    for tensor, part, start in index["__ty/chunks"].tolist():
        offsets, sizes = ([next(boxes) for _ in layout["tensors"][tensor][1]] for _ in range(2))
        if tensor == wanted:
            view = whole[tuple(slice(at, at + size) for at, size in zip(offsets, sizes))]
            data = (path / parts[part]["name"]).read_bytes()[parts[part]["header_size"] + start :]
            view.copy_(torch.frombuffer(bytearray(data), dtype=whole.dtype, count=view.numel()).view(sizes))
    return whole


def test_the_first_format_still_loads():
    check(FIXTURE)


def test_what_is_written_today_follows_the_documents(tmp_path):
    run_ranks(write, 2, tmp_path)
    check(tmp_path)
    assert torch.equal(read_as_documented(tmp_path, "grid"), GRID)
