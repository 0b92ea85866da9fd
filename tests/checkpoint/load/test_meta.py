"""Loading into modules on the meta device."""

import pytest
import torch
from torch import nn

import tensoryard as ty
from tests.checkpoint.support import assert_same, make_model, train


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(2))
        self.register_buffer("angles", torch.arange(3.0), persistent=False)
        self.register_buffer("places", torch.arange(3), persistent=False)


class Resettable(Rotary):
    def reset_parameters(self):
        nn.init.zeros_(self.weight)
        self.angles.copy_(torch.arange(3.0))
        self.places = torch.arange(3)


def test_ties_and_optimizers_keep_their_tensors(tmp_path):
    def job():
        model = make_model(0, width=5)
        model[2].bias = model[0].bias
        model[4].bias.requires_grad_(False).no_decay = True
        return {"model": model, "optim": torch.optim.Adam(model.parameters())}

    train(*(saved := job()).values(), 2)
    ty.save(saved, tmp_path)
    with torch.device("meta"):
        state = job()
    ty.load(tmp_path, into=state, device="cpu")
    for each in (saved, state):
        train(*each.values(), 2, first=2)
    assert_same(state["model"].state_dict(), saved["model"].state_dict())
    assert state["model"][2].bias is state["model"][0].bias and state["model"][4].bias.no_decay


def test_an_lstm_and_a_parameters_hooks_work_afterwards(tmp_path):
    ty.save(saved := nn.LSTM(2, 3), tmp_path)
    model, calls, inputs = nn.LSTM(2, 3, device="meta"), [], torch.ones(4, 2)
    model.bias_ih_l0.register_hook(lambda _: calls.append("gradient"))
    model.bias_ih_l0.register_post_accumulate_grad_hook(lambda _: calls.append("sum"))
    ty.load(tmp_path, into=model)
    assert torch.equal(model(inputs)[0], saved(inputs)[0])
    model(inputs)[0].sum().backward()
    assert calls == ["gradient", "sum"]


def test_buffers_that_no_file_holds_are_computed_without_touching_what_is_loaded(tmp_path):
    ty.save(saved := Resettable(), tmp_path)
    with torch.device("meta"):
        model = Resettable()
    before = torch.get_rng_state()
    ty.load(tmp_path, into=model)
    assert_same([model.weight.data, *model.buffers()], [saved.weight.data, *saved.buffers()])
    assert torch.equal(torch.get_rng_state(), before)


def test_what_would_hold_garbage_is_refused_and_the_module_stays_on_the_meta_device(tmp_path):
    ty.save(nn.Sequential(saved := Rotary()), tmp_path)
    with torch.device("meta"):
        model = nn.Sequential(Rotary(), nn.Linear(2, 2))
    with pytest.raises(ty.MismatchError, match="1.weight: missing"):
        ty.load(tmp_path, into=model)
    with pytest.raises(ty.MismatchError, match="1.weight, 1.bias, 0.angles, 0.places would hold garbage"):
        ty.load(tmp_path, into=model, strict=False)
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    model[1], model[0].angles, model[0].places = nn.Linear(2, 2), saved.angles, saved.places
    ty.load(tmp_path, into=model, strict=False)
    assert torch.equal(model[0].weight, saved.weight)
