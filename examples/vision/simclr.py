"""Learn without labels as SimCLR does, from two views of each image that share one decode.

tensoryard pack PHOTOS TABLE
torchrun --standalone --nproc-per-node 2 examples/vision/simclr.py TABLE
"""

import torch
from torch import nn
from training import MEAN, STD, encoder, fit, launch, parse_arguments

import tensoryard as ty
from tensoryard import transforms as T


def loader_of(options):
    steps = [
        T.RandomResizedCrop(options.size),
        T.RandomHorizontalFlip(),
        T.RandomApply([T.ColorJitter(0.8, 0.8, 0.8, 0.2)], p=0.8),
        T.RandomGrayscale(0.2),
        T.RandomApply([T.GaussianBlur(options.size // 10 | 1)], p=0.5),
        T.Normalize(MEAN, STD),
    ]
    views = {"views": T.Views("image", steps, count=2)}
    return ty.Loader(options.table, options.batch_size, "random", drop_last=True, fields=[], transforms=views)


def loss_of(model, batch, temperature=0.2):
    """Each view must pick out its partner among the other views on this rank."""
    embeddings = nn.functional.normalize(model(batch["views"].flatten(0, 1)))
    similarities = embeddings @ embeddings.T / temperature
    itself = torch.eye(len(embeddings), dtype=torch.bool)
    partners = torch.arange(len(embeddings)) ^ 1
    return nn.functional.cross_entropy(similarities.masked_fill(itself, -torch.inf), partners)


def main(arguments=None):
    options = parse_arguments(__doc__, 224, arguments)
    model = nn.Sequential(encoder(64), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 32))
    return fit(model, loader_of(options), loss_of, options.epochs)


if __name__ == "__main__":
    launch(main)
