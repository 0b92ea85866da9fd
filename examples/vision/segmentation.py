"""Train a small segmentation network, with masks that follow the images' random geometry.

tensoryard pack PHOTOS TABLE
torchrun --standalone --nproc-per-node 2 examples/vision/segmentation.py TABLE

If the table has no field "mask", up to 1,000 of its images get a made-up one: which channel is brightest.
"""

from torch import nn
from training import MEAN, STD, encoder, fit, launch, parse_arguments

import tensoryard as ty
from tensoryard import transforms as T

CLASSES, IGNORED = 21, 255  # As in Pascal VOC.


def with_made_up_masks(table):
    table = table.select(range(min(len(table), 1000)))
    with ty.TableWriter(None, {"mask": ty.Mask()}) as writer:
        for record in table:
            writer.put({"mask": record["image"].numpy().argmax(0)})
    return table.with_columns(writer.close())


def loader_of(table, options):
    transforms = {
        "image": [
            T.RandomResize(options.size // 2, 2 * options.size),
            T.RandomHorizontalFlip(),
            T.RandomCrop(options.size, pad_if_needed=True),
            T.Normalize(MEAN, STD),
        ],
        "mask": [T.GeometryOf("image", fill=IGNORED)],
    }
    return ty.Loader(table, options.batch_size, "random", drop_last=True, transforms=transforms)


def loss_of(model, batch):
    classes = batch["mask"][:, 8::16, 8::16].long()  # This network gives one answer for each 16 x 16 patch.
    return nn.functional.cross_entropy(model(batch["image"]), classes, ignore_index=IGNORED)


def main(arguments=None):
    options = parse_arguments(__doc__, 320, arguments)
    table = ty.open(options.table)
    table = table if "mask" in table.schema else with_made_up_masks(table)
    model = nn.Sequential(encoder(64), nn.Conv2d(64, CLASSES, 3, padding=1))
    return fit(model, loader_of(table, options), loss_of, options.epochs)


if __name__ == "__main__":
    launch(main)
