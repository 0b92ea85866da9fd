"""Starting from other people's weights, and from part of a checkpoint."""

import argparse
import io
import json
from unittest import mock

import pytest
import torch
from safetensors.torch import save as safetensors_bytes
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tensoryard as ty
from tensoryard.checkpoint.load import _foreign, _reads
from tensoryard.storage import open_storage
from tests.checkpoint.support import assert_same, full, make_model, rewrite, train
from tests.launch import run_ranks

INDEX, SHARDS = "model.safetensors.index.json", [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]


def put(folder, name, data):
    open_storage(folder).write(name, [data], len(data))
    return f"{folder}/{name}"


def torch_bytes(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


def hub_folder(folder, tensors, shards=SHARDS, encode=safetensors_bytes, index=INDEX):
    weight_map = {name: shards[number % 2] for number, name in enumerate(tensors)}
    for shard in shards:
        put(folder, shard, encode({name: tensors[name] for name in tensors if weight_map[name] == shard}))
    put(folder, index, json.dumps({"weight_map": weight_map}).encode())
    put(folder, "adapter.safetensors", b"not the model's")
    return str(folder)


SOURCES = {
    "file": lambda at, tensors: put(at, "w.safetensors", safetensors_bytes(tensors)),
    "folder": lambda at, tensors: put(at, "model.safetensors", safetensors_bytes(tensors)) and at,
    "shards": hub_folder,
    "pt": lambda at, tensors: put(at, "w.pt", torch_bytes(tensors)),
    "old pt": lambda at, tensors: put(
        at, "w.pth", torch_bytes(tensors, _use_new_zipfile_serialization=False)
    ),
    "bin shards": lambda at, tensors: hub_folder(
        at, tensors, ["a.bin", "b.bin"], torch_bytes, "pytorch_model.bin.index.json"
    ),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_kind_of_file_loads(location, source, monkeypatch):
    monkeypatch.setattr(_foreign, "CHUNK_BYTES", 40)
    tensors = {**make_model(0).state_dict(), "none": torch.empty(0, 3), "count": torch.tensor(7)}
    path, model = SOURCES[source](location, tensors), make_model(1).double()
    if source == "old pt" and torch.__version__ >= "2.16":  # Its safe loader no longer reads that format.
        with pytest.raises(ty.MismatchError, match="weights_only=False"):
            ty.load(path)
        return
    assert_same(sorted(ty.load(path).items()), sorted(tensors.items()))
    with pytest.raises(ty.MismatchError, match=r"0.weight: float32 \(6, 4\) was saved.*pass cast=True"):
        ty.load(path, into=model)
    assert sorted(ty.load(path, into=model, cast=True, strict=False).unexpected) == ["count", "none"]
    assert_same(model.state_dict(), make_model(0).double().state_dict())
    with pytest.raises(ty.MismatchError, match=r"count: int64 \(\) was saved, not float32 \(\)$"):
        ty.load(path, into={"count": torch.zeros(())}, cast=True, strict=False)


def test_a_header_that_leaves_the_data_unaligned(location):
    header = b'{"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},'
    header += b'"b":{"dtype":"F32","shape":[2],"data_offsets":[1,9]}}'
    data = len(header).to_bytes(8, "little") + header + b"\1" + torch.tensor([2.0, 3.0]).numpy().tobytes()
    for target in (torch.zeros(2), torch.zeros(2, dtype=torch.float16)):
        ty.load(put(location, "w.safetensors", data), into={"a": None, "b": target}, cast=True)
        assert target.tolist() == [2, 3]


def test_a_torch_file_may_hold_a_whole_state(location):
    train(model := make_model(0), optimizer := torch.optim.Adam(model.parameters()), 2)
    saved = {
        "model": model.state_dict(),
        "optim": optimizer.state_dict(),
        "turned": torch.eye(2, 3).T,
        "step": 2,
    }
    path, other = put(location, "last.ckpt", torch_bytes(saved)), make_model(1)
    state = {"model": other, "optim": torch.optim.Adam(other.parameters()), "turned": None, "step": 0}
    ty.load(path, into=state)
    assert_same({**state, "model": other.state_dict(), "optim": state["optim"].state_dict()}, saved)
    assert_same(ty.load(path, key="model"), saved["model"])


def tied(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 3, bias=False))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("name", ["0.weight", "1.weight"])
def test_a_tied_tensor_needs_one_of_its_names(location, name):
    path, model = SOURCES["file"](location, {name: tied(0)[0].weight.detach()}), tied(1)
    assert ty.load(path, into=model).missing == []
    assert_same(model.state_dict(), tied(0).state_dict())
    model[1].weight = nn.Parameter(model[0].weight.detach().clone())
    with pytest.raises(ty.MismatchError, match="weight: missing"):
        ty.load(path, into=model)


def oversized(data):
    return (10**8 + 1).to_bytes(8, "little") + data[8:]


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        (SHARDS[1], lambda data: data[:-1], f"{SHARDS[1]}.*cut"),
        (SHARDS[1], lambda data: data[:20], SHARDS[1]),
        (SHARDS[1], lambda data: b"version https://git-lfs.github.com/spec/v1\n", SHARDS[1]),
        (SHARDS[1], oversized, SHARDS[1]),
        (INDEX, lambda data: data.replace(b"00002-of", b"00003-of"), "00003-of-00002.safetensors is missing"),
        (INDEX, lambda data: data.replace(b"model-00002", b"../model-00002"), f"{INDEX}.*not a path inside"),
        (INDEX, lambda data: data.replace(b"model-00002", b"/model-00002"), f"{INDEX}.*not a path inside"),
        (INDEX, lambda data: data.replace(b"00002-of", b"00001-of"), f"{SHARDS[0]} lacks '0.bias'"),
        (INDEX, lambda data: data[:-3], INDEX),
    ],
)
def test_a_bad_folder_is_refused_by_name_before_anything_changes(location, file, change, named):
    rewrite(hub_folder(location, make_model(0).state_dict()), file, change)
    with pytest.raises(ty.CorruptError, match=named):
        ty.load(location, into=(model := make_model(1)))
    assert_same(model.state_dict(), make_model(1).state_dict())


@pytest.mark.parametrize("start", ["module", "module."])
def test_a_training_scripts_file_loads_without_its_prefix_and_its_head(location, start):
    weights, args = make_model(0).state_dict(), argparse.Namespace(lr=0.1)
    content = {"net": {f"module.{name}": value for name, value in weights.items()}, "args": args}
    path = put(location, "last.pt", torch_bytes(content))
    body = ty.load(path, key="net", rename={start: "", "module.2": None})
    assert_same(dict(body), {name: value for name, value in weights.items() if not name.startswith("2.")})
    assert ty.load(path, key="args") == args
    assert argparse.Namespace not in torch.serialization.get_safe_globals()


def test_a_torch_file_is_never_trusted(location):
    with pytest.raises(ty.MismatchError, match="whole.pt.*needs torch.nn.*weights_only=False"):
        ty.load(put(location, "whole.pt", torch_bytes(make_model(0))))
    whole = torch_bytes(make_model(0).state_dict())
    for data in (whole[:-200], whole[:3], b"", b"\x89PNG"):
        with pytest.raises(ty.Error, match="bad.pt"):
            ty.load(put(location, "bad.pt", data))


def test_key_loads_one_part_strictly(location):
    ty.save({"step": 3, "ema": {"net": make_model(0)}}, location)
    result = ty.load(location, into=(model := make_model(1)), key="ema/net")
    assert (result.missing, result.unexpected) == ([], [])
    assert_same(model.state_dict(), make_model(0).state_dict())
    assert ty.load(location, key="step") == 3
    with pytest.raises(ty.MismatchError, match="ema/net/4.bias: unexpected"):
        ty.load(location, into=model[:3], key="ema/net")
    with pytest.raises(ty.MismatchError, match="no key 'model'; the keys there are step, ema"):
        ty.load(location, into=model, key="model")
    flat = {"net.w": torch.ones(1), "network.w": torch.zeros(1)}
    assert_same(ty.load(SOURCES["file"](location, flat), key="net"), {"w": torch.ones(1)})


def test_rename(location):
    train(model := make_model(0), optimizer := torch.optim.Adam(model.parameters()), 1)
    ty.save({"net": nn.ModuleDict({"old": model}), "optim": optimizer, "log": {1: "a", "x/y": 2}}, location)
    other = make_model(1)
    state = {"model": nn.ModuleDict({"new": other}), "optim": torch.optim.Adam(other.parameters())}

    def rename(name):
        return None if name.startswith("log") else name.replace("net/", "model/").replace("old.", "new.")

    ty.load(location, into=state, rename=rename)
    assert_same(other.state_dict(), model.state_dict())
    assert_same(state["optim"].state_dict(), optimizer.state_dict())
    assert ty.load(location, rename={"net": None, "optim": None, "log": "a/b"}) == {
        "a": {"b": {1: "a", "x/y": 2}}
    }
    with pytest.raises(ty.MismatchError, match="rename puts 'old.0.bias' at 'w', where 'old.0.weight' is"):
        ty.load(location, key="net", rename=lambda name: "w")
    with pytest.raises(TypeError, match="gave True for"):
        ty.load(location, rename=lambda name: True)


def test_restore_takes_key_cast_and_rename(location):
    checkpoints, model = ty.Checkpoints(location), nn.Sequential(make_model(1)).bfloat16()
    checkpoints.save(4, {"model": make_model(0), "other": 1})
    assert checkpoints.restore(model, key="model", cast=True, rename=lambda name: f"0.{name}") == 4
    assert_same(model[0].state_dict(), make_model(0).bfloat16().state_dict())


def test_training_goes_on_after_a_cast(location):
    train(model := make_model(0), optimizer := torch.optim.Adam(model.parameters()), 1)
    ty.save({"model": model, "optim": optimizer}, location)
    other = make_model(1).double()
    ty.load(
        location, into={"model": other, "optim": (fresh := torch.optim.Adam(other.parameters()))}, cast=True
    )
    train(other, fresh, 1, first=1, dtype=torch.float64), train(model, optimizer, 1, first=1)
    torch.testing.assert_close(other[0].weight.float(), model[0].weight)


def test_a_lenient_load_that_matches_nothing_is_refused(location):
    ty.save({"model": make_model(0)}, location)
    for state in (make_model(1), {"model": nn.Sequential(make_model(1))}):
        with pytest.raises(ty.MismatchError, match="No key matches: pass key="):
            ty.load(location, into=state, strict=False)
    assert ty.load(location, into={"model": make_model(1)[:1]}, strict=False).unexpected


def sharded_loads(rank, folder):
    mesh, expected = init_device_mesh("cpu", (2,)), make_model(0, width=64).state_dict()
    storage, read = type(open_storage(folder)), []

    def read_ranges(self, ranges, real=storage.read_ranges):
        read.extend(len(request.into) for request in ranges)
        real(self, ranges)

    def run(reads, real=_reads.Reads.run):
        with mock.patch.object(storage, "read_ranges", read_ranges):
            real(reads)

    with torch.device("meta"):
        model = fully_shard(make_model(1, width=64), mesh=mesh)
    with mock.patch.object(_reads.Reads, "run", run):
        ty.load(folder, into=model.to_empty(device="cpu"))
    assert sum(read) == sum(weight.to_local().nbytes for weight in model.parameters())
    assert_same(full(model.state_dict()), dict(expected))
    model = parallelize_module(
        make_model(1, width=64).half(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}
    )
    ty.load(folder, into=model, cast=True)
    assert_same(full(model.state_dict()), {name: value.half() for name, value in expected.items()})
    with pytest.raises(ty.CorruptError, match="adapter.safetensors"):
        ty.load(f"{folder}/adapter.safetensors", into=model)


def test_each_rank_reads_only_its_rows(location):
    run_ranks(sharded_loads, 2, hub_folder(location, make_model(0, width=64).state_dict()))
