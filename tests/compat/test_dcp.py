"""Our storage behind torch.distributed.checkpoint."""

import inspect
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import tensoryard as ty
from tensoryard.checkpoint.save import Draft
from tensoryard.compat.dcp import StorageReader, StorageWriter, convert
from tests.checkpoint.support import assert_same, data_parts, flipped, leftovers, make_model, rewrite, train
from tests.launch import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
WHOLE = torch.arange(35.0).reshape(5, 7)


def nested(value):
    return {
        "a.b": {"w": WHOLE.T * value, "none": torch.empty(0, 2)},
        "list": [torch.tensor(value), {"rate": value / 2}],
        "range": range(value),
    }


def test_round_trip_with_values_that_only_torch_can_store(location):
    dcp.save(nested(1), storage_writer=StorageWriter(location))
    dcp.save(nested(2), storage_writer=StorageWriter("unused"), checkpoint_id=location)
    dcp.load(state := nested(0), storage_reader=StorageReader(location))
    assert_same(state, nested(2))
    assert leftovers(location) == []
    with (
        mock.patch("torch.load", side_effect=AssertionError),
        mock.patch("pickle.loads", side_effect=AssertionError),
    ):
        ours = ty.load(location)
    assert_same(ours["a.b"], nested(2)["a.b"])
    assert type(ours["range"]) is bytes
    with pytest.raises(ty.MismatchError, match="range: torch pickled it"):
        ty.load(location, into=nested(0))


def test_metadata_is_rebuilt(location):
    saved = dcp.save(nested(2), storage_writer=StorageWriter(location))
    read = StorageReader(location).read_metadata()
    assert read.planner_data == saved.planner_data
    for described in saved.state_dict_metadata.values():
        if hasattr(getattr(described, "properties", None), "strides"):
            described.properties.strides = None  # A newer torch notes them; we store all by rows.
    assert read.state_dict_metadata == saved.state_dict_metadata
    _load_state_dict(state := {}, StorageReader(location), planner=_EmptyStateDictLoadPlanner(), no_dist=True)
    assert_same(state["a.b"], nested(2)["a.b"])


def test_a_planner_that_does_not_flatten_and_a_target_of_another_dtype(location):
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    dcp.save({"w": WHOLE, "more": {"x": 1}}, storage_writer=StorageWriter(location), planner=planner)
    assert StorageReader(location).read_metadata().planner_data is None
    state = {"w": torch.zeros(5, 7, dtype=torch.float64), "more": None}
    _load_state_dict(
        state, StorageReader(location), planner=dcp.DefaultLoadPlanner(False, False), no_dist=True
    )
    assert_same(state, {"w": WHOLE.double(), "more": {"x": 1}})


def test_torch_loads_what_we_saved(location):
    model, fresh = make_model(0), make_model(1)
    train(model, optimizer := torch.optim.Adam(model.parameters(), lr=0.5), 2)
    extras = {3: np.arange(3), "pair": (torch.ones(2), 1), "plain": [{"k": 4}]}
    ty.save({"model": model, "optim": optimizer, "extras": extras}, location)
    weights, moments = get_state_dict(fresh, fresh_optimizer := torch.optim.Adam(fresh.parameters()))
    state = {"model": weights, "optim": moments, "extras": {"3": None, "pair": None, "plain": [{"k": 0}]}}
    dcp.load(state, storage_reader=StorageReader(location))
    set_state_dict(fresh, fresh_optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])
    assert_same(fresh.state_dict(), model.state_dict())
    assert_same(fresh_optimizer.state_dict()["state"], optimizer.state_dict()["state"])
    assert_same(list(state["extras"].values()), list(extras.values()))


def test_damage_is_noticed_and_a_failed_save_keeps_the_old(location):
    dcp.save(nested(1), storage_writer=StorageWriter(location))
    with mock.patch.object(Draft, "commit", side_effect=OSError), pytest.raises(dcp.CheckpointException):
        dcp.save(nested(2), storage_writer=StorageWriter(location))
    dcp.load(state := nested(0), storage_reader=StorageReader(location))
    assert_same(state, nested(1))
    rewrite(location, name := data_parts(location)[0]["name"], flipped(-20))
    with pytest.raises(dcp.CheckpointException, match=name):
        dcp.load(nested(0), storage_reader=StorageReader(location))


def test_the_arguments_of_torchs_writer_and_reader(location):
    for ours, theirs in ((StorageWriter, dcp.FileSystemWriter), (StorageReader, dcp.FileSystemReader)):
        names = list(inspect.signature(theirs).parameters)
        assert list(inspect.signature(ours).parameters)[: len(names)] == names
    dcp.save(nested(1), storage_writer=StorageWriter(location, thread_count=2, overwrite=False))
    with pytest.raises(dcp.CheckpointException, match="already exists"):
        dcp.save(nested(2), storage_writer=StorageWriter(location, overwrite=False))
    assert_same(ty.load(location)["a.b"], nested(1)["a.b"])


def test_a_dcp_folder_converts_and_resumes(location, tmp_path):
    model, fresh = make_model(0), make_model(1)
    train(model, optimizer := torch.optim.Adam(model.parameters()), 2)
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optim": moments, **nested(2)}, checkpoint_id=tmp_path / "dcp")
    with pytest.raises(ty.MismatchError, match="dcp.convert"):
        ty.load(tmp_path / "dcp")
    with pytest.warns(UserWarning, match="'range' is left out"):
        convert(tmp_path / "dcp", location)
    state = {"model": fresh, "optim": torch.optim.Adam(fresh.parameters()), "a.b": None, "list": None}
    ty.load(location, into=state)
    assert_same(fresh.state_dict(), model.state_dict())
    assert_same(state["optim"].state_dict(), optimizer.state_dict())
    assert_same([state["a.b"], state["list"]], [nested(2)["a.b"], nested(2)["list"]])
    (tmp_path / "dcp" / "__0_0.distcp").write_bytes(b"cut")
    with pytest.raises(ty.CorruptError, match="cannot read the DCP checkpoint"):
        convert(tmp_path / "dcp", location)


def on_ranks(rank, path):
    mesh = init_device_mesh("cpu", (3,))

    def sharded(value, dim):
        return {
            "w": distribute_tensor(WHOLE * value, mesh, [Shard(dim)]),
            "row": WHOLE[0] * value,
            "n": value,
        }

    def assert_holds(value):
        dcp.load(state := sharded(0, 1), storage_reader=StorageReader(path))
        assert_same(
            [state["w"].full_tensor(), state["row"], state["n"]], [WHOLE * value, WHOLE[0] * value, value]
        )

    dcp.async_save(sharded(1, 0), storage_writer=StorageWriter(path)).result()
    assert_holds(1)
    old_style = sharded_tensor.ones(ChunkShardingSpec(0, [f"rank:{n}/cpu" for n in range(3)]), 6, 2)
    state = {"old": old_style, "conjugate": (WHOLE * 1j).conj()}
    dcp.async_save(state, storage_writer=StorageWriter(path)).result()
    assert_same(ty.load(path), {"old": torch.ones(6, 2), "conjugate": state["conjugate"].resolve_conj()})
    torch.distributed.barrier()
    if hasattr(dcp.SavePlanner, "_cached_save_plan"):
        for value in (2, 3):
            planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
            dcp.save(sharded(value, 0), storage_writer=StorageWriter(path), planner=planner)
            assert_holds(value)
    assert leftovers(path) == []
    torch.distributed.barrier()
    ty.save({"n": rank, "shared": torch.ones(1)}, path)
    dcp.load({"shared": torch.zeros(1)}, storage_reader=StorageReader(path))
    with pytest.raises(dcp.CheckpointException, match="different values under 'n'"):
        dcp.load({"n": 0}, storage_reader=StorageReader(path))


def test_sharded_asynchronous_and_cached_saves(location):
    run_ranks(on_ranks, 3, location)
