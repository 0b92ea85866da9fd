"""What programs written against a release rely on: its signatures, its flags and its random draws.

The files in released/ were written by that release's own code, and are never written again.
"""

import importlib
import inspect
import json
import pkgutil
from pathlib import Path

import click
import numpy as np
import pytest
import xxhash

import tensoryard as ty
from tensoryard.cli import main
from tests.samples import images

RELEASED = json.loads((Path(__file__).parent / "released" / "0.1.0.json").read_text())


def find(dotted):
    module, _, path = dotted.partition(":")
    importlib.import_module(module)
    return pkgutil.resolve_name(f"{module}:{path}")


def default_of(parameter):
    if parameter.default is parameter.empty:
        return None
    text = repr(parameter.default)
    return "an object" if " at 0x" in text else text


def parameters_of(function):
    """[name, kind, default] for each parameter, in order."""
    return [[p.name, p.kind.name, default_of(p)] for p in inspect.signature(function).parameters.values()]


def flags_of(name):
    command = main.get_command(click.Context(main), name)
    return {
        " ".join(p.opts + p.secondary_opts): [p.required, p.nargs, repr(p.default)] for p in command.params
    }


def draws_of_one_seed():
    rng = np.random.default_rng(0)
    table = images([rng.integers(0, 256, (40 + 3 * i, 70 - 2 * i, 3), np.uint8) for i in range(12)])
    chains = {
        "boxes": [ty.RandomHorizontalFlip(), ty.RandomResizedCrop(16, report="box")],
        "colours": [ty.CenterCrop(8), ty.ColorJitter(0.4, 0.4, 0.4, 0.1)],
        "windows": [ty.RandomCrop(24, padding=4), ty.RandomHorizontalFlip(), ty.Cutout(6)],
    }
    drawn = {}
    for name, chain in chains.items():
        loader = ty.Loader(table, 12, order="random", seed=7, transforms={"image": chain})
        for epoch in range(2):
            (batch,) = loader
            pixels = [xxhash.xxh3_64_hexdigest(image.contiguous().numpy()) for image in batch["image"]]
            values = batch["box"].tolist() if name == "boxes" else pixels
            drawn[f"{name}, epoch {epoch}"] = [list(pair) for pair in zip(batch.ids.tolist(), values)]
    return drawn


def test_released_names_exist():
    for name in RELEASED["names"]:
        find(name)
    assert set(RELEASED["all"]) <= set(ty.__all__)


def test_released_calls_still_bind():
    for name, released in RELEASED["signatures"].items():
        now = parameters_of(find(name))
        by_position = [p for p in released if p[1].startswith("POSITIONAL")]
        assert now[: len(by_position)] == by_position, name
        assert all(p in now for p in released), name
        for _, kind, default in (p for p in now if p not in released):
            assert default is not None or kind.startswith("VAR_"), f"{name} needs a new argument"
            assert kind != "POSITIONAL_OR_KEYWORD" or ".compat." in name, f"{name}: make it keyword-only"


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_released_flags_keep_their_meaning(command):
    now = flags_of(command)
    assert {flag: now.get(flag) for flag in RELEASED["flags"][command]} == RELEASED["flags"][command]


def test_one_seed_draws_what_it_drew():
    assert draws_of_one_seed() == RELEASED["draws"]
