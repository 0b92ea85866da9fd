"""Epochs from a warm cache, beside the same table on the local disk. Nothing is downloaded on the clock."""

import numpy as np

import tensoryard as ty
from benchmarks.harness import Figure, median_seconds
from benchmarks.peers import WORKERS, drain
from benchmarks.photos import photo_folder

PHOTOS, ROWS, TOKENS = 2000, 50_000, 2048


def compare(name, count, path, cache, batch_size, **options):
    """Each epoch opens the table anew, as a second job does."""

    def epoch(**caching):
        drain(ty.Loader(ty.open(path, **caching), batch_size, "quasi_random", workers=WORKERS, **options))()

    seconds = median_seconds({"local": epoch, "cached": lambda: epoch(cache=cache)}, rounds=3)
    yield Figure(f"{name}, cached", count / seconds["cached"], "samples/s")
    yield Figure(f"{name}, cached to local", seconds["local"] / seconds["cached"], "x", at_least=0.9)


def run(scratch):
    ty.pack(photo_folder(scratch, PHOTOS), scratch / "images", workers=WORKERS)
    transforms = {"image": [ty.RandomResizedCrop(224), ty.RandomHorizontalFlip()]}
    options = {"fields": ["image", "label"], "transforms": transforms}
    yield from compare("photos", PHOTOS, scratch / "images", scratch / "cache", 128, **options)
    with ty.TableWriter(scratch / "tokens", {"tokens": ty.Array("uint16", (TOKENS,))}) as writer:
        writer.put_batch([np.random.default_rng(0).integers(0, 50_000, (ROWS, TOKENS), np.uint16)])
    yield from compare("rows of tokens", ROWS, scratch / "tokens", scratch / "cache", 64)
