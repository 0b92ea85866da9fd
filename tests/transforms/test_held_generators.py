"""Generators that a Python step holds itself are seeded for each sample, like the global ones."""

import functools
import random

import numpy as np
import pytest
import torch

import tensoryard as ty
from tests.samples import numbers

GLOBAL = np.random.default_rng()


class Noise:
    def __init__(self):
        self.sources = {"main": [np.random.Generator(np.random.Philox())]}

    def __call__(self, _value):
        return self.sources["main"][0].random()


def by_closure(make, draw):
    generator = make()
    return lambda _value: float(draw(generator))


STEPS = {
    "a global": lambda: lambda _value: GLOBAL.random(),
    "an attribute": Noise,
    "RandomState": lambda: by_closure(np.random.RandomState, lambda rng: rng.rand()),
    "Random": lambda: by_closure(random.Random, lambda rng: rng.random()),
    "torch": lambda: by_closure(
        torch.Generator, lambda rng: torch.rand((), generator=rng, dtype=torch.double)
    ),
}


def drawn(batch_size, **options):
    return torch.cat([batch["x"] for batch in ty.Loader(numbers(24), batch_size, **options)]).tolist()


@pytest.mark.parametrize("kind", STEPS)
def test_processes_neither_repeat_each_other_nor_change_the_draws(kind):
    values = drawn(4, transforms={"x": STEPS[kind]()}, processes=3)
    assert len(set(values)) == 24
    assert values == drawn(6, transforms={"x": STEPS[kind]()})


def test_generators_that_were_seeded_alike_stay_alike():
    first, second, third = (np.random.default_rng(seed) for seed in (5, 5, 6))

    def draw(_record, _rng):
        return {"x": torch.tensor([first.random(), second.random(), third.random()])}

    assert all(a == b != c for a, b, c in drawn(4, map=draw))


def test_a_generator_that_the_first_sample_makes_is_seeded_from_then_on():
    made = functools.cache(lambda: np.random.default_rng(0))
    assert len(set(drawn(4, transforms={"x": lambda _value: made().random()}, processes=2))) >= 23
