"""Qwen2-VL's and SigLIP 2's image processors and aspect buckets, beside a DataLoader with the usual code."""

from functools import partial

import numpy as np
import PIL.Image
import torch
from torchvision.transforms.v2 import functional
from transformers import Qwen2VLImageProcessor, Siglip2ImageProcessor

import tensoryard as ty
from benchmarks.harness import Figure, median_seconds
from benchmarks.peers import WORKERS, drain
from benchmarks.photos import photo_folder
from tensoryard import transforms as T
from tensoryard.compat.transformers import convert

NEEDS_PEERS = True
PHOTOS, BATCH = 600, 16
BUCKET = T.ResizeToBucket(512**2, 64)


class Photos(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return PIL.Image.open(self.paths[index]).convert("RGB")


def processed(processor, images):
    return dict(processor(images, return_tensors="pt"))


def in_their_bucket(images):
    height, width = BUCKET.shapes[BUCKET.groups_of(np.array([images[0].size[::-1]]))[0]].tolist()
    tensors = []
    for image in images:
        factor = max(height / image.height, width / image.width)
        image = functional.resize(image, [round(image.height * factor), round(image.width * factor)])
        pixels = functional.pil_to_tensor(functional.center_crop(image, [height, width]))
        tensors.append(
            functional.normalize(functional.to_dtype(pixels, scale=True), [0.5], [0.5], inplace=True)
        )
    return torch.stack(tensors)


def bucket_batches(paths):
    groups = BUCKET.groups_of(np.array([PIL.Image.open(path).size[::-1] for path in paths]))
    members = [np.flatnonzero(groups == group).tolist() for group in np.unique(groups)]
    return [each[start : start + BATCH] for each in members for start in range(0, len(each), BATCH)]


def run(scratch):
    folder = photo_folder(scratch, PHOTOS)
    paths, table = sorted(folder.glob("*/*")), ty.pack(folder, scratch / "table", classes="sorted")
    peer = partial(torch.utils.data.DataLoader, Photos(paths), num_workers=WORKERS, persistent_workers=True)
    qwen, siglip = Qwen2VLImageProcessor(), Siglip2ImageProcessor()
    recipes = [
        ("Qwen2-VL", 4, convert(qwen), peer(BATCH, True, collate_fn=partial(processed, qwen))),
        ("SigLIP 2", 6, convert(siglip), peer(BATCH, True, collate_fn=partial(processed, siglip))),
        (
            "Aspect buckets",
            5,
            [BUCKET, T.Normalize(0.5, 0.5)],
            peer(batch_sampler=bucket_batches(paths), collate_fn=in_their_bucket),
        ),
    ]
    for name, least, steps, theirs in recipes:
        ours = ty.Loader(
            table, BATCH, "random", fields=["image"], transforms={"image": steps}, workers=WORKERS
        )
        # The peer forks first. A later fork would make our recycled buffers copy-on-write for an epoch.
        seconds = median_seconds({"DataLoader": drain(theirs), "tensoryard": drain(ours)}, rounds=3)
        yield from (Figure(f"{name}: {who}", len(paths) / time, "images/s") for who, time in seconds.items())
        yield Figure(
            f"{name}: to DataLoader", seconds["DataLoader"] / seconds["tensoryard"], "x", at_least=least
        )
