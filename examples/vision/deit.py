"""Train a small vision transformer as DeiT is trained: RandAugment, erasing, MixUp, CutMix and 3 repeats.

tensoryard pack PHOTOS TABLE
torchrun --standalone --nproc-per-node 2 examples/vision/deit.py TABLE
"""

import torch
from torch import nn
from training import MEAN, STD, fit, launch, parse_arguments

import tensoryard as ty
from tensoryard import transforms as T


class VisionTransformer(nn.Module):
    def __init__(self, size, classes, width=64):
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, stride=16)
        self.positions = nn.Parameter(0.02 * torch.randn((size // 16) ** 2, width))
        layer = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(width, classes)

    def forward(self, images):
        tokens = self.patches(images).flatten(2).transpose(1, 2) + self.positions
        return self.head(self.layers(tokens).mean(1))


def loader_of(table, classes, options):
    # For timm's own RandAugment, pass tensoryard.compat.torchvision.convert(timm.data.create_transform(...)).
    steps = [
        T.RandomResizedCrop(options.size, interpolation="bicubic"),
        T.RandomHorizontalFlip(),
        T.RandAugment(magnitude=9, interpolation="bicubic", fill=(124, 116, 104)),
        T.Normalize(MEAN, STD),
        T.RandomErasing(0.25, value="random"),
    ]
    labels = {"num_classes": classes, "smoothing": 0.1}
    return ty.Loader(
        table,
        options.batch_size,
        order="random",
        repeats=3,
        drop_last=True,
        transforms={"image": steps},
        batch_transforms=[T.RandomChoice([T.MixUp(alpha=0.8, **labels), T.CutMix(alpha=1.0, **labels)])],
    )


def loss_of(model, batch):
    return nn.functional.cross_entropy(model(batch["image"]), batch["label"])  # The label is class weights.


def main(arguments=None):
    options = parse_arguments(__doc__, 224, arguments)
    table = ty.open(options.table)
    classes = len(table.metadata["classes"])
    model = VisionTransformer(options.size, classes)
    return fit(model, loader_of(table, classes, options), loss_of, options.epochs)


if __name__ == "__main__":
    launch(main)
