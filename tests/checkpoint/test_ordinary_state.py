"""Generators, dataclasses and the other everyday values of a training script."""

import random
from argparse import Namespace
from collections import defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import tensoryard as ty
from tests.checkpoint.support import Stateful, assert_same


@pytest.fixture(autouse=True)
def no_unpickling():
    with (
        mock.patch("pickle.loads", side_effect=AssertionError),
        mock.patch("torch.load", side_effect=AssertionError),
    ):
        yield


def global_draws():
    return random.random(), random.gauss(0, 1), np.random.standard_normal(), torch.rand(1).item()


def test_random_state_continues_every_global_generator(location):
    global_draws()  # Leaves both generators of normal numbers with a spare one.
    ty.save({"rng": ty.RandomState()}, location)
    expected = global_draws()
    ty.load(location, into={"rng": ty.RandomState()})
    assert global_draws() == expected
    ty.RandomState().load_state_dict(ty.load(location)["rng"])
    assert global_draws() == expected


def test_random_state_resumes_a_job_that_saved_only_torchs_generator(location):
    ty.save({"rng": torch.default_generator}, location)
    expected = torch.rand(3)
    ty.load(location, into={"rng": ty.RandomState()})
    assert_same(torch.rand(3), expected)


def generators(seed):
    return [
        random.Random(seed),
        np.random.default_rng(seed),
        np.random.Generator(np.random.Philox(seed)),
        np.random.RandomState(seed),
    ]


def test_generators_continue_in_place_and_come_back_whole(location):
    ty.save(saved := generators(1), location)
    expected = [generator.random() for generator in saved]
    ty.load(location, into=list(fresh := generators(2)))
    for found in (fresh, ty.load(location)):
        assert [generator.random() for generator in found] == expected


def test_another_kind_of_generator_is_refused_before_anything_changes(location):
    ty.save(generators(1), location)
    first, pcg, philox, _ = generators(2)
    with pytest.raises(
        ty.MismatchError, match=r"(?s)1: state must be for a Philox.*3: a legacy numpy generator was"
    ):
        ty.load(location, into=[first, philox, pcg, random.Random()])
    assert first.random() == random.Random(2).random()


@dataclass(frozen=True)
class Settings:
    rate: float
    folder: Path


@dataclass(slots=True)
class Progress:
    step: int
    settings: Settings
    mean: torch.Tensor
    losses: list = field(default_factory=list)


def ordinary(n):
    return {
        "progress": Progress(n, Settings(n / 4, Path(f"runs/{n}")), torch.full((2,), n), [0.5] * n),
        "args": Namespace(epochs=n, data=Path("/data") / str(n)),
        "window": deque(range(n), maxlen=5),
        "counts": defaultdict(lambda: -1, {f"k{n}": n}),
        "lists": defaultdict(list, {n: [torch.ones(n)]}),
        "object": Stateful(recent=deque([n])),
    }


def test_containers_are_filled_in_place(location):
    ty.save(ordinary(3), location)
    state = ordinary(1)
    before, settings, mean = dict(state), state["progress"].settings, state["progress"].mean
    ty.load(location, into=state)
    assert all(state[key] is before[key] for key in before)
    progress = state["progress"]
    assert (progress.step, progress.settings, progress.losses) == (
        3,
        Settings(0.75, Path("runs/3")),
        [0.5] * 3,
    )
    assert progress.mean is mean and mean.tolist() == [3, 3]
    assert settings.rate == 0.25  # A frozen one is replaced.
    assert state["args"] == Namespace(epochs=3, data=Path("/data/3"))
    assert repr(state["window"]) == "deque([0, 1, 2], maxlen=5)"
    assert state["counts"] == {"k3": 3} and state["counts"]["new"] == -1
    assert_same(dict(state["lists"]), {3: [torch.ones(3)]})
    assert state["object"].state == {"recent": deque([3])}


def test_containers_come_back_without_a_target(location):
    ty.save(ordinary(3), location)
    ty.load(location, into=(placeholders := dict.fromkeys(ordinary(3))))
    for state in (ty.load(location), placeholders):
        assert state["progress"]["settings"] == {"rate": 0.75, "folder": Path("runs/3")}
        assert state["args"] == ordinary(3)["args"] and state["window"].maxlen == 5
        assert (state["lists"].default_factory, state["counts"].default_factory) == (list, None)


def test_fields_are_matched_strictly(location):
    ty.save({"args": Namespace(old=1, both=2), "window": deque([1, 2, 3])}, location)
    state = {"args": Namespace(new=0, both=0), "window": deque(maxlen=1)}
    with pytest.raises(ty.MismatchError, match=r"(?s)args/new: missing.*args/old: unexpected"):
        ty.load(location, into=state)
    assert state["args"].both == 0
    ty.load(location, into=state, strict=False)
    assert state == {"args": Namespace(new=0, both=2), "window": deque([1, 2, 3])}
