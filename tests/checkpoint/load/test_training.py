"""Modules, optimizers and schedulers, in one process."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler

import tensoryard as ty
from tests.checkpoint.support import assert_same, make_model, train


def with_idle_parameters(seed):
    model = make_model(seed)
    model[0].bias.requires_grad_(False)
    model[0].unused = nn.Parameter(torch.randn(2))
    return model


@pytest.mark.parametrize("name", ["AdamW", "NAdam", "Adagrad", "Adafactor", "SGD"])
def test_a_fresh_optimizer_continues_bit_for_bit(location, name):
    def job(seed):
        model = with_idle_parameters(seed)
        groups = [{"params": model[:2].parameters()}, {"params": model[2:].parameters(), "lr": 0.02}]
        optimizer = getattr(torch.optim, name)(groups, lr=0.01, **{"momentum": 0.9} if name == "SGD" else {})
        return {"optim": optimizer, "model": model, "schedule": lr_scheduler.MultiStepLR(optimizer, [2, 5])}

    def run(state, first):
        for step in range(first, first + 3):
            train(state["model"], state["optim"], 1, first=step)
            state["schedule"].step()

    unbroken, resumed = job(0), job(1)
    run(unbroken, 0)
    ty.save(unbroken, location)
    ty.load(location, into=resumed)
    run(unbroken, 3), run(resumed, 3)
    for key in unbroken:
        assert_same(resumed[key].state_dict(), unbroken[key].state_dict())


def adam_after(steps, model, parameters=None):
    optimizer = torch.optim.Adam(parameters or model.parameters())
    train(model, optimizer, steps)
    return optimizer


def test_optimizer_state_goes_by_name(location):
    optimizer = adam_after(2, model := make_model(0))
    ty.save({"model": model, "optim": optimizer}, location)
    saved = ty.load(location)["optim"]
    assert list(saved["state"]) == saved["param_groups"][0]["params"] == list(model.state_dict())
    other = make_model(1)
    reordered = adam_after(0, other, list(other.parameters())[::-1])
    ty.load(location, into={"model": other, "optim": reordered})
    for mine, theirs in zip(model.parameters(), other.parameters()):
        assert_same(reordered.state[theirs], optimizer.state[mine])


@pytest.mark.parametrize("named_at_save", [False, True])
def test_optimizer_state_goes_by_position_without_its_module(location, named_at_save):
    optimizer, other = adam_after(2, model := make_model(0)), make_model(1)
    ty.save({"optim": optimizer, **({"model": model} if named_at_save else {})}, location)
    fresh = adam_after(0, other)
    ty.load(location, into={"optim": fresh, **({} if named_at_save else {"model": other})}, strict=False)
    assert_same(fresh.state_dict(), optimizer.state_dict())
    for parameters, cause in ((make_model(0, 7), "parameter is"), (other[2:], "6 parameters were saved")):
        with pytest.raises(ty.MismatchError, match=cause):
            ty.load(location, into={"optim": adam_after(0, parameters)}, strict=False)


@pytest.mark.parametrize("named_by", ["parameters", "state_dict", "the optimizer"])
def test_an_optimizer_takes_names_from_a_dict_of_tensors_or_from_itself(location, named_by):
    def job(order):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))  # Equal shapes, so a swap would not fail.
        named = list(model.named_parameters())[::order]
        if named_by == "the optimizer":
            return model, {"optim": torch.optim.Adam(named)}
        tensors = dict(named) if named_by == "parameters" else model.state_dict()
        return model, {"model": tensors, "optim": torch.optim.Adam(dict(named).values())}

    (model, saved), (other, fresh) = job(1), job(-1)
    train(model, saved["optim"], 2)
    ty.save(saved, location)
    ty.load(location, into=fresh)
    for mine, theirs in zip(model.parameters(), other.parameters()):
        assert_same(fresh["optim"].state[theirs], saved["optim"].state[mine])


def test_a_lazy_module_is_refused_in_our_words_also_with_its_optimizer(location):
    ty.save({"model": (model := nn.Linear(4, 2)), "optim": adam_after(1, model)}, location)
    lazy = nn.LazyLinear(2)
    with pytest.raises(ty.MismatchError, match="(?s)model/weight.*optim: .*run the module once first"):
        ty.load(location, into={"model": lazy, "optim": torch.optim.Adam(lazy.parameters())})


def test_an_optimizer_and_its_state_dict_stand_for_each_other(location):
    optimizer = adam_after(2, make_model(0))
    ty.save({"optim": optimizer.state_dict()}, location)
    ty.load(location, into={"optim": (fresh := adam_after(0, make_model(1)))})
    assert_same(fresh.state_dict(), optimizer.state_dict())
    ty.save({"optim": optimizer}, location)
    ty.load(location, into=(state := {"optim": adam_after(0, make_model(1)).state_dict()}))
    assert_same(state["optim"], optimizer.state_dict())


def test_an_optimizer_over_other_parameters_is_reported(location):
    model = make_model(0)
    ty.save({"model": model, "optim": adam_after(1, model, list(model[:3].parameters()))}, location)
    state = {"model": model, "optim": adam_after(0, model, list(model[2:].parameters()))}
    result = ty.load(location, into=state, strict=False)
    assert result.missing == [f"optim/param_groups/0/params/4.{name}" for name in ("weight", "bias")]
    assert result.unexpected == ["optim/state/0.weight", "optim/state/0.bias"]


def test_one_optimizer_over_two_modules(location):
    def job(seed, steps):
        first, second = make_model(seed), nn.Sequential(nn.Linear(3, 3))
        return {"a": first, "b": second, "optim": adam_after(steps, nn.Sequential(first, second))}

    ty.save(saved := job(0, 2), location)
    assert {"a/0.weight", "b/0.weight"} < set(ty.load(location)["optim"]["state"])
    ty.load(location, into=(fresh := job(1, 0)))
    assert_same(fresh["optim"].state_dict(), saved["optim"].state_dict())


def test_one_of_two_modules_gets_its_moments(location):
    first, second, other = make_model(0), nn.Sequential(nn.Linear(3, 3)), make_model(1)
    optimizer, fresh = adam_after(2, nn.Sequential(first, second)), adam_after(0, other)
    ty.save({"a": first, "b": second, "optim": optimizer}, location)
    assert not ty.load(location, into={"a": other, "optim": fresh}, strict=False).missing
    for mine, theirs in zip(first.parameters(), other.parameters()):
        assert_same(fresh.state[theirs], optimizer.state[mine])


def test_stages_under_one_key_have_names_that_let_them_regroup(location):
    first, second, other = make_model(0), nn.Linear(3, 3), make_model(1)
    optimizer, fresh = adam_after(2, nn.Sequential(first, second)), adam_after(0, other)
    ty.save({"model": nn.ModuleDict({"a": first, "b": second}), "optim": optimizer}, location)
    ty.load(location, into={"model": nn.ModuleDict({"a": other}), "optim": fresh}, strict=False)
    assert_same(fresh.state[other[0].bias], optimizer.state[first[0].bias])


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(("saved", "wanted"), [("SGD", "AdamW"), ("AdamW", "SGD")])
def test_another_kind_of_optimizer_is_refused(location, saved, wanted, strict):
    model, other = make_model(0), make_model(1)
    train(model, optimizer := getattr(torch.optim, saved)(model.parameters()), 1)
    ty.save({"model": model, "optim": optimizer}, location)
    state = {"model": other, "optim": getattr(torch.optim, wanted)(other.parameters())}
    with pytest.raises(ty.MismatchError, match=f"saved by {saved}, not {wanted}"):
        ty.load(location, into=state, strict=strict)
    ty.save(ty.load(location), location)  # Which leaves only its settings to tell it by.
    with pytest.raises(ty.MismatchError, match=f"than {wanted}|not {wanted}"):
        ty.load(location, into=state, strict=strict)
    assert_same(other.state_dict(), make_model(1).state_dict())


def test_keys_of_schedulers_and_of_other_releases_do_not_stop_a_resume(location):
    optimizer = adam_after(1, make_model(0))
    lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    del optimizer.param_groups[0]["fused"], optimizer.param_groups[0]["maximize"]
    ty.save(optimizer, location)
    ty.load(location, into=(fresh := adam_after(0, make_model(1))))
    assert fresh.param_groups[0]["max_lr"] == 0.1
    fresh.defaults["new"] = fresh.param_groups[0]["new"] = 0.5
    assert ty.load(location, into=fresh, strict=False).missing == ["param_groups/0/new"]


def test_going_back_reuses_an_optimizers_tensors_and_drops_newer_state(location):
    model = with_idle_parameters(0)
    ty.save(state := {"model": model, "optim": adam_after(1, model)}, location)
    model[0].unused.grad = torch.ones(2)
    state["optim"].step()
    address = state["optim"].state[model[0].weight]["exp_avg"].data_ptr()
    ty.load(location, into=state)
    assert model[0].unused not in state["optim"].state
    assert state["optim"].state[model[0].weight]["exp_avg"].data_ptr() == address
    assert state["optim"].state[model[0].weight]["step"] == 1


def test_float32_moments_of_bfloat16_weights_are_not_rounded(location):
    model = make_model(0).bfloat16()
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state[model[0].bias]["master"] = torch.rand(6)
    ty.save({"model": model, "optim": optimizer}, location)
    ty.load(location, into={"model": model, "optim": (fresh := torch.optim.SGD(model.parameters()))})
    assert_same(fresh.state[model[0].bias], optimizer.state[model[0].bias])


def wrapped(model):
    model[0], model[2] = torch.compile(model[0], backend="eager"), checkpoint_wrapper(model[2])
    return torch.compile(nn.DataParallel(model, device_ids=[]) if not torch.cuda.is_available() else model)


def test_wrappers_leave_no_trace_in_keys(location):
    optimizer = adam_after(1, model := make_model(0))
    expected = make_model(0)
    expected.load_state_dict(model.state_dict())
    ty.save({"model": wrapped(model), "optim": optimizer}, location)
    saved = ty.load(location)
    assert_same(saved["model"], expected.state_dict())
    assert list(saved["optim"]["state"]) == list(saved["model"])
    fresh = wrapped(make_model(1))
    ty.load(location, into={"model": fresh, "optim": torch.optim.Adam(fresh.parameters())})
    assert_same(fresh.state_dict(), wrapped(expected).state_dict())


class WithExtras(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.module = nn.BatchNorm1d(2)  # Not a wrapper, whatever its name.
        self.vocabulary = vocabulary

    def get_extra_state(self):
        return self.vocabulary

    def set_extra_state(self, state):
        self.vocabulary = state


def test_extra_state_and_load_hooks(location):
    ty.save(WithExtras({"a": 0, "b": torch.ones(2)}), location)
    assert "module.weight" in ty.load(location)
    fresh, calls = WithExtras({"z": 1}), []
    fresh.register_load_state_dict_post_hook(lambda *_: calls.append(1))
    ty.load(location, into=fresh)
    assert_same(fresh.vocabulary, {"a": 0, "b": torch.ones(2)})
    assert calls == [1]


def test_meta_tensors_without_their_module_are_refused(location):
    ty.save(make_model(0), location)
    with pytest.raises(ty.MismatchError, match="0.weight: it is on the meta device"):
        ty.load(location, into=make_model(0).to("meta").state_dict())


@pytest.mark.gpu
def test_cuda_state_round_trips(location):
    def job(seed):
        model = make_model(seed).cuda()
        return {
            "model": model,
            "optim": torch.optim.AdamW(model.parameters()),
            "rng": torch.Generator("cuda"),
        }

    saved = job(0)
    saved["model"](torch.ones(1, 4).cuda()).sum().backward()
    saved["optim"].step()
    saved["rng"].manual_seed(5)
    for save in (ty.save, ty.save_async):
        save(saved, location)
        ty.load(location, into=(fresh := job(1)))
        for key in ("model", "optim"):
            assert_same(fresh[key].state_dict(), saved[key].state_dict())
        assert fresh["rng"].initial_seed() == 5


@pytest.mark.gpu
def test_weight_files_load_onto_a_gpu(tmp_path):
    ty.save(make_model(0), tmp_path / "run")
    ty.export(tmp_path / "run", tmp_path / "hub")
    ty.load(tmp_path / "hub", into=(model := make_model(1).cuda()))
    assert_same(model.cpu().state_dict(), make_model(0).state_dict())


@pytest.mark.gpu
def test_random_state_holds_the_gpus_generator(location):
    torch.cuda.init()
    torch.cuda.manual_seed(5)
    ty.save({"rng": ty.RandomState()}, location)
    expected = torch.cuda.get_rng_state()
    torch.cuda.manual_seed(6)
    ty.load(location, into={"rng": ty.RandomState()})
    assert torch.equal(torch.cuda.get_rng_state(), expected)


@pytest.mark.gpu
def test_random_state_holds_the_generator_of_a_gpu_that_is_not_current(tmp_path):
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    torch.rand(3, device=last)
    ty.save({"rng": ty.RandomState()}, tmp_path)
    expected = torch.rand(3, device=last).cpu()
    ty.load(tmp_path, into={"rng": ty.RandomState()})
    assert torch.equal(torch.rand(3, device=last).cpu(), expected)


@pytest.mark.gpu
def test_a_meta_model_gets_its_memory_on_the_gpu(tmp_path):
    ty.save(make_model(0), tmp_path)
    ty.load(tmp_path, into=(model := make_model(1).to("meta")), device="cuda")
    assert all(parameter.is_cuda for parameter in model.parameters())
    assert_same(model.cpu().state_dict(), make_model(0).state_dict())
