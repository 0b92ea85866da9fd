"""What a state may hold, in one process."""

import copy
import gc
import math
import random
from collections import Counter, OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from safetensors.torch import load as load_safetensors
from torch import nn

import tensoryard as ty
from tensoryard.format._dtypes import _BY_NAME
from tensoryard.storage import open_storage
from tests.checkpoint.support import Stateful, assert_same, data_parts, leftovers, make_model, stored_bytes


def varied_state():
    grid = torch.arange(24.0).reshape(2, 3, 4)
    return {
        "plain": [
            None,
            True,
            2**80,
            -0.0,
            math.nan,
            "é\ud800",
            b"\0",
            1j,
            {3},
            torch.Size([2]),
            torch.bfloat16,
        ],
        "keys": {
            1: grid + 1,
            "1": grid + 2,
            (1, "a"): 3,
            None: 4,
            "a/b": grid + 3,
            "a": {"b": grid + 4},
            "": 5,
        },
        "__metadata__": torch.ones(1),
        "__ty/checksums": torch.ones(2),
        "ordered": OrderedDict(b=1, a=(torch.tensor(2), [])),
        "counts": [Counter(a=2), Counter({7: torch.ones(1)})],
        "empty": [{}, (), torch.empty(0, 4), torch.empty(0, 4), np.empty(0), b""],
        "views": [grid.permute(2, 0, 1), grid[:, 1, ::2], torch.ones(1).expand(3), (grid * 1j).conj()],
        "numpy": [
            np.arange(6).reshape(2, 3).T,
            np.arange(4.0)[::-1],
            np.float32(1),
            np.array(2),
            np.array(["a"]),
        ],
        "large": {
            "bytes": bytes(5000),
            "array": bytearray(b"x" * 5000),
            "random": random.Random(1).getstate(),
        },
        "dtypes": {name: torch.arange(1, 4).to(dtype.in_torch) for name, dtype in _BY_NAME.items()},
    }


def test_types_and_keys_survive(location):
    ty.save(varied_state(), location)
    assert_same(ty.load(location), varied_state())
    placeholders = dict.fromkeys(varied_state())
    ty.load(location, into=placeholders)
    assert_same(placeholders, varied_state())


def test_async_saves_the_same(location):
    saving = ty.save_async(varied_state(), location)
    saving.wait()
    assert saving.done()
    assert_same(ty.load(location), varied_state())


@pytest.mark.parametrize("state", [{}, [], 7, torch.ones(2), [torch.ones(2), 3]])
def test_the_state_need_not_be_a_dict(location, state):
    ty.save(state, location)
    assert_same(ty.load(location), state)


def test_parts_open_in_safetensors(location):
    ty.save({"model": (model := make_model(0)), "\ud800": torch.ones(1)}, location)
    (part,) = data_parts(location)
    tensors = load_safetensors(open_storage(location).read(part["name"]))
    assert torch.equal(tensors["model/2.weight"], model[2].weight)


def test_loading_is_in_place(location):
    grid = torch.arange(24.0).reshape(1, 2, 3, 4)
    saved = {
        "t": [grid, 1],
        "s": (grid.mT, 2),
        "a": np.arange(3),
        "history": [1, 2],
        "best": {"x": 1},
        "n": 5,
    }
    ty.save(saved, location)
    last = torch.zeros(1, 2, 3, 4).to(memory_format=torch.channels_last).requires_grad_()
    with torch.inference_mode():
        frozen = torch.zeros(1, 2, 3, 4).mT
    items, array = [last, 0], np.zeros(3, int)
    state = {"t": items, "s": (frozen, 0), "a": array, "history": [], "best": {}, "n": 0}
    result = ty.load(location, into=state)
    assert (result.missing, result.unexpected, result.per_rank) == ([], [], [])
    assert state["t"] is items and items[0] is last and state["s"][0] is frozen and state["a"] is array
    assert_same(state, saved)


def test_a_list_or_a_tensor_is_filled_too(location):
    ty.save([1, 2], location)
    ty.load(location, into=(items := []))
    assert items == [1, 2]
    with pytest.raises(TypeError, match="in place"):
        ty.load(location, into=(0, 0))
    ty.save(torch.ones(2), location)
    ty.load(location, into=(tensor := torch.zeros(2)))
    assert tensor.tolist() == [1, 1]


def test_autograd_notices_a_load(location):
    ty.save({"w": torch.ones(2)}, location)
    loss = (weight := torch.zeros(2, requires_grad=True)).square().sum()
    ty.load(location, into={"w": weight})
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_tensors_larger_than_a_part(location):
    big = torch.arange(18_000_000, dtype=torch.int32).reshape(2, 3000, 3000)
    ty.save({"big": big, "turned": big[0].T}, location)
    assert len(data_parts(location)) > 1
    state = {"big": torch.zeros_like(big), "turned": torch.zeros(3000, 3000, dtype=torch.int32).T}
    ty.load(location, into=state)
    assert torch.equal(state["big"], big) and torch.equal(state["turned"], big[0].T)


def cycle():
    items = [torch.ones(1)]
    items.append(items)
    return items


def freed():
    tensor = torch.ones(2000)
    tensor.untyped_storage().resize_(0)
    return tensor


def deep():
    value = torch.ones(1)
    for _ in range(5000):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (object, "builtins.object"),
        (lambda: len, "builtin_function"),
        (lambda: nn.Linear, "builtins.type"),
        (lambda: type("Subclass", (dict,), {})(a=torch.ones(1)), "Subclass"),
        (lambda: namedtuple("Pair", "a b")(1, 2), "Pair"),
        (lambda: np.array([object()]), "dtype object"),
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.ones(1, device="meta"), "meta"),
        (lambda: nn.LazyLinear(2), "run the module"),
        (lambda: {torch.ones(1): 1}, "tensor as a key"),
        (freed, "freed"),
        (cycle, "contains itself"),
        (deep, "deeper than"),
    ],
)
@pytest.mark.parametrize("save", [ty.save, ty.save_async])
def test_other_values_are_refused_by_key_before_a_byte_is_written(location, save, make, cause):
    with pytest.raises(ty.SchemaError, match=f"outer/inner.*{cause}"):
        save({"first": torch.ones(3), "outer": {"inner": make()}}, location)
    assert open_storage(location).names() == []


def test_tied_tensors_stay_tied_and_equal_ones_separate(location):
    tied = torch.ones(1000)
    ty.save({"a": tied, "b": tied.detach(), "c": tied.clone(), "d": torch.zeros(1000)}, location)
    assert stored_bytes(location) == 3 * 4000
    state = ty.load(location)
    assert state["a"] is state["b"] and state["a"].data_ptr() != state["c"].data_ptr()
    target = torch.full((1000,), 5.0)
    with pytest.raises(ty.MismatchError, match="d: it is tied to a"):
        ty.load(location, into={"a": target, "d": target}, strict=False)
    assert target[0] == 5
    apart = torch.zeros(1000)
    ty.load(location, into={"a": target, "b": apart, "c": target}, strict=False)
    assert torch.equal(target, tied) and torch.equal(apart, tied)


def test_strict_loading_lists_everything_and_changes_nothing(location):
    saved = {name: torch.ones(2) for name in ("fits", "shape", "dtype", "shared")}
    ty.save({**saved, "n": 1, "kind": 3, "extra": {"a": 1}, "list": [torch.ones(1)] * 2}, location)
    state = {
        "fits": torch.zeros(2),
        "n": 0,
        "shape": torch.zeros(3),
        "dtype": torch.zeros(2, dtype=torch.float64),
        "kind": torch.zeros(2),
        "shared": torch.zeros(1).expand(2),
        "absent": 0,
        "list": [torch.zeros(1)],
    }
    before = copy.deepcopy(state)
    with pytest.raises(ty.MismatchError) as caught:
        ty.load(location, into=state)
    for line in (
        "shape: float32 (2,) was saved, not float32 (3,)",
        "dtype: float32 (2,) was saved, not float64 (2,)",
        "kind: a plain value was saved",
        "shared: it is expanded",
        "absent: missing",
        "extra: unexpected",
        "list/1: unexpected",
    ):
        assert line in str(caught.value)
    assert_same(state, before)


def test_lenient_loading_reports_keys_but_refuses_shapes(location):
    ty.save({"model": make_model(0), "step": 3}, location)
    model = make_model(1)[:3].append(nn.Identity()).append(nn.Identity()).append(nn.Linear(5, 2, bias=False))
    result = ty.load(location, into={"model": model}, strict=False)
    assert result.missing == ["model/5.weight"]
    assert result.unexpected == ["model/4.weight", "model/4.bias", "step"]
    assert torch.equal(model[2].weight, make_model(0)[2].weight)
    with pytest.raises(ty.MismatchError, match="model/0.weight"):
        ty.load(location, into={"model": make_model(0, width=7)}, strict=False)


def test_generators_continue(location):
    generator = torch.Generator().manual_seed(3)
    ty.save({"rng": generator, "default": torch.default_generator}, location)
    expected = torch.rand(3, generator=generator), torch.rand(3)
    ty.load(location, into={"rng": (fresh := torch.Generator()), "default": torch.default_generator})
    assert_same((torch.rand(3, generator=fresh), torch.rand(3)), expected)
    assert_same(torch.rand(3, generator=ty.load(location)["rng"]), expected[0])


def test_an_object_gets_all_that_it_saved(location):
    saved = {
        "seen": {4: torch.ones(2)},
        "grown": torch.ones(5),
        "best": torch.ones(1),
        "table": torch.ones(3),
    }
    ty.save({"object": Stateful(**saved, added=[torch.ones(4)])}, location)
    fresh = Stateful(seen={9: 1}, grown=torch.empty(0), best=None, table=(table := torch.zeros(3)))
    ty.load(location, into={"object": fresh})
    assert_same(fresh.state, {**saved, "added": [torch.ones(4)]})
    assert fresh.state["table"] is table
    with pytest.raises(ty.MismatchError, match=r"(?s)object/table: float32 \(3,\).*object/new: missing"):
        ty.load(location, into={"object": Stateful(table=torch.zeros(4), new=1)})


def test_an_objects_placeholders_may_be_tied(location):
    ty.save(Stateful(low=torch.zeros(2), high=torch.ones(2)), location)
    ty.load(location, into=(fresh := Stateful(low=(both := torch.empty(2)), high=both)))
    assert_same(fresh.state, {"low": torch.zeros(2), "high": torch.ones(2)})


def test_the_cycle_collector_is_left_as_it_was(location):
    for switch, expected in ((gc.disable, False), (gc.enable, True)):
        switch()
        ty.save_async({"w": 1}, location).wait()
        with pytest.raises(ty.MismatchError):
            ty.load(location, into={"other": 1})
        assert gc.isenabled() == expected


class Refusing(Stateful):
    def load_state_dict(self, state):
        raise ty.MismatchError("another seed")


def test_an_object_that_refuses_leaves_everything_as_it_was(location):
    ty.save({"w": torch.ones(2), "schedule": Stateful(at=5), "loader": Stateful(seed=1), "n": 1}, location)
    state = {"w": torch.zeros(2), "schedule": Stateful(at=0), "loader": Refusing(seed=2), "n": 0}
    with pytest.raises(ty.MismatchError, match="another seed"):
        ty.load(location, into=state)
    assert (state["w"].tolist(), state["schedule"].state, state["n"]) == ([0, 0], {"at": 0}, 0)


def test_host_rows_are_filled_in_place(location):
    rows = ty.HostRows((5, 2), torch.float32, device="cpu")
    rows.push(torch.ones(2, 2), index=torch.tensor([1, 3]))
    ty.save({"rows": rows}, location)
    ty.load(location, into={"rows": (fresh := ty.HostRows((5, 2), torch.float32, device="cpu"))})
    assert fresh.pull(index=torch.arange(5)).wait()[:, 0].tolist() == [0, 1, 0, 1, 0]


def test_changes_after_save_async_returns_are_not_saved(location):
    state = {"t": torch.ones(1 << 20), "items": [1, [2]], "array": np.ones(3), "data": bytearray(2000)}
    expected = copy.deepcopy(state)
    saving = ty.save_async(state, location)
    state["t"].zero_(), state["items"][1].append(3), state["array"].fill(0), state["data"].extend(b"x")
    assert_same(ty.load(location), expected)  # Which waits for the save.
    assert saving.done()


def test_saving_again_replaces_our_files_and_no_others(location):
    storage = open_storage(location)
    others = ["model.safetensors", "notes.tmp"]
    for name in others:
        storage.write(name, [b"mine"], 4)
    for step in range(3):
        ty.save({"w": torch.full((2,), step)}, location)
    assert ty.load(location)["w"].tolist() == [2, 2]
    assert sorted(leftovers(location)) == others


def test_paths_that_hold_no_checkpoint(location):
    with pytest.raises(FileNotFoundError, match="No checkpoint"):
        ty.load(location)
    with ty.TableWriter(location, {"x": ty.Array("int64")}) as writer:
        writer.put({"x": 1})
    for call in (
        lambda: ty.save({}, location),
        lambda: ty.load(location),
        lambda: ty.load(location, into={}),
    ):
        with pytest.raises(ty.MismatchError, match="holds a table"):
            call()
    assert len(ty.open(location)) == 1
    with pytest.raises(TypeError, match="path"):
        ty.save(location, {})
    with pytest.raises(ValueError, match="per_rank"):
        ty.load(location, into={}, per_rank="first")
