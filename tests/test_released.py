"""What programs written against a release rely on: its names and its random draws.

The files in released/ were written by that release's own code, and are never written again.
"""

import importlib
import json
import pkgutil
from pathlib import Path

import numpy as np
import xxhash

import tensoryard as ty
from tests.samples import images

RELEASED = json.loads((Path(__file__).parent / "released" / "0.1.0.json").read_text())


def find(dotted):
    module, _, path = dotted.partition(":")
    importlib.import_module(module)
    return pkgutil.resolve_name(f"{module}:{path}")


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


def test_one_seed_draws_what_it_drew():
    assert draws_of_one_seed() == RELEASED["draws"]
