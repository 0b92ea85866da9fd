"""`compat.torch.DataLoader` beside torch's, with the same dataset and arguments."""

import warnings

import timm.data
import torch
from torch.utils import data
from torchvision.datasets import ImageFolder

from benchmarks.harness import Figure, median_seconds
from benchmarks.peers import WORKERS, drain
from benchmarks.photos import photo_folder
from benchmarks.recipes import BATCH
from tensoryard.compat.torch import DataLoader

NEEDS_PEERS = True


class OwnFolder(ImageFolder):
    """A subclass may do anything, and so is not native."""


class Rows(data.Dataset):
    """About the least work that a sample can be."""

    rows = torch.rand(20_000, 64)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index], index


def ratio(dataset):
    options = {"shuffle": True, "num_workers": WORKERS, "persistent_workers": True}
    kinds = {"ours": DataLoader, "torch": data.DataLoader}
    seconds = median_seconds({name: drain(kinds[name](dataset, BATCH, **options)) for name in kinds}, 3)
    return seconds["torch"] / seconds["ours"]


def run(scratch):
    warnings.filterwarnings("ignore", "this DataLoader runs at torch's speed")
    folder = photo_folder(scratch, 2048)
    recipe = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    deit = timm.data.create_transform(224, is_training=True, interpolation="bicubic", **recipe)
    yield Figure("DeiT from a folder of JPEGs", ratio(ImageFolder(folder, deit)), "x torch", at_least=6)
    others = {
        "a dataset of one's own, with DeiT's pipeline": data.Subset(OwnFolder(folder, deit), range(1024)),
        "a TensorDataset": data.TensorDataset(Rows.rows, torch.arange(len(Rows.rows))),
        "a dataset that only indexes a tensor": Rows(),
    }
    for name, dataset in others.items():
        yield Figure(name, ratio(dataset), "x torch", at_least=1)
