"""Python steps in worker processes, beside a DataLoader with as many."""

import importlib.util

import numpy as np
import torch
from torch.utils.data import DataLoader

import tensoryard as ty
from benchmarks.harness import Figure, median_seconds
from benchmarks.peers import drain
from benchmarks.photos import photo_folder
from tests.samples import table_of

NEEDS_PEERS = True
BATCH, TEXTS, PHOTOS = 64, 4096, 512
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def hash_words(record, rng=None):
    """A stand-in for a tokenizer that is written in Python."""
    tokens = []
    for word in record["text"].split():
        code = 0
        for letter in word:
            code = (code * 31 + ord(letter)) % 50_000
        tokens.append(code)
    return {"tokens": torch.tensor(tokens), "label": record["label"]}


class Mapped:
    def __init__(self, table, function):
        self.table, self.function = table, function

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        return self.function(self.table[index])


def data_loader(dataset):
    return DataLoader(dataset, BATCH, shuffle=True, num_workers=2, persistent_workers=True)


def python_map(scratch):
    letters = np.random.default_rng(0).integers(ord("a"), ord("z"), (TEXTS, 512, 8), np.uint8)
    letters[..., -1] = ord(" ")
    columns = [[row.tobytes().decode() for row in letters], np.arange(TEXTS)]
    table = table_of({"text": ty.Text(), "label": ty.Array("int64")}, columns, scratch / "texts")
    loaders = {
        "2 threads": ty.Loader(table, BATCH, "random", map=hash_words, workers=2, processes=0),
        "default": ty.Loader(table, BATCH, "random", map=hash_words, workers=2),
        "1 process": ty.Loader(table, BATCH, "random", map=hash_words, processes=1),
        "2 processes": ty.Loader(table, BATCH, "random", map=hash_words, processes=2),
        "DataLoader": data_loader(Mapped(table, hash_words)),
    }
    seconds = median_seconds({name: drain(loader) for name, loader in loaders.items()})
    yield from (Figure(f"Python map: {name}", TEXTS / time, "samples/s") for name, time in seconds.items())
    ours = seconds["2 processes"]
    yield Figure("Python map: 2 processes to 1", seconds["1 process"] / ours, "x", at_least=1.7)
    yield Figure("Python map: 2 processes to DataLoader", seconds["DataLoader"] / ours, "x", at_least=1)
    yield Figure(
        "Python map: default to DataLoader", seconds["DataLoader"] / seconds["default"], "x", at_least=1
    )


def torchvision_step(scratch):
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import v2

    root, step = photo_folder(scratch, PHOTOS), v2.RandomPerspective()
    # Inside a function, or the loader would put its native twin in its place.
    ours = [
        ty.RandomResizedCrop(224),
        lambda image: step(image),
        ty.RandomHorizontalFlip(),
        ty.Normalize(MEAN, STD),
    ]
    theirs = [v2.RandomResizedCrop(224), step, v2.RandomHorizontalFlip(), v2.ToImage()]
    theirs += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    table = ty.pack(root, scratch / "table")
    loaders = {
        "2 processes": ty.Loader(table, BATCH, "random", transforms={"image": ours}, processes=2),
        "DataLoader": data_loader(ImageFolder(root, v2.Compose(theirs))),
    }
    seconds = median_seconds({name: drain(loader) for name, loader in loaders.items()}, rounds=3)
    yield from (
        Figure(f"torchvision step: {name}", PHOTOS / time, "images/s") for name, time in seconds.items()
    )
    yield Figure(
        "torchvision step: to DataLoader", seconds["DataLoader"] / seconds["2 processes"], "x", at_least=1
    )


def run(scratch):
    yield from python_map(scratch)
    if importlib.util.find_spec("torchvision"):
        yield from torchvision_step(scratch)
    else:
        print("  torchvision is not installed, so its step is not timed", flush=True)
