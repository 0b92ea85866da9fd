"""Loading alone, beside a DataLoader that does the same to the same images. The demo calls `compare`."""

import math
import random
import time
from pathlib import Path

import numpy as np
import PIL.Image
import torch

import tensoryard as ty

BATCH, WORKERS, SIDE, SECONDS = 64, 2, 224, 2
MEAN, STD = 0.45, 0.25


def random_box(width, height):
    """RandomResizedCrop's choice, as (left, top, right, bottom)."""
    for _ in range(10):
        area = width * height * random.uniform(0.08, 1)
        ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            left, top = random.randint(0, width - across), random.randint(0, height - down)
            return left, top, left + across, top + down
    return 0, 0, width, height


class PillowDataset(torch.utils.data.Dataset):
    """What ImageFolder and torchvision's transforms do, without needing torchvision."""

    def __init__(self, images):
        self.images = images  # Files, which are cropped and flipped; or small arrays, which are only scaled.

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index]
        if isinstance(image, Path):
            photo = PIL.Image.open(image).convert("RGB")
            photo = photo.crop(random_box(*photo.size)).resize((SIDE, SIDE), PIL.Image.Resampling.BILINEAR)
            if random.random() < 0.5:
                photo = photo.transpose(PIL.Image.Transpose.FLIP_LEFT_RIGHT)
            image = torch.from_numpy(np.array(photo)).permute(2, 0, 1)
        return {"image": image.float().div_(255).sub_(MEAN).div_(STD)}


def samples_per_second(loader):
    batches = iter(loader)
    next(batches)  # Starting the workers is not timed.
    start, samples = time.perf_counter(), 0
    for batch in batches:
        samples += len(batch["image"])
        if time.perf_counter() - start > SECONDS:
            break
    return samples / (time.perf_counter() - start)


def compare(table, folder=None):
    """Our samples a second and a DataLoader's. `folder` holds the files that `table` was packed from."""
    ids = np.arange(max(len(table), 100_000)) % len(table)  # One long epoch, however small the table.
    steps = [ty.Normalize(MEAN, STD)]
    if folder:
        images = [Path(folder, name) for name in table.take(range(len(table)), ["path"])["path"]]
        steps = [ty.RandomResizedCrop(SIDE), ty.RandomHorizontalFlip(), *steps]
    else:
        images = table.take(range(len(table)), ["image"])["image"]
    ours = ty.Loader(
        table, BATCH, "random", indices=ids, fields=["image"], transforms={"image": steps}, workers=WORKERS
    )
    dataset = torch.utils.data.Subset(PillowDataset(images), ids)
    peer = torch.utils.data.DataLoader(dataset, BATCH, shuffle=True, num_workers=WORKERS)
    return samples_per_second(ours), samples_per_second(peer)
