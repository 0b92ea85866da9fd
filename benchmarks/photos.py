"""The photos of the image workloads."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import PIL.Image

from tests.samples import encoded, picture


def original_photos(scratch):
    """The JPEGs in $TENSORYARD_DATA/photos/CLASS/, or else made-up ones of ImageNet's size."""
    if "TENSORYARD_DATA" in os.environ:
        folder = Path(os.environ["TENSORYARD_DATA"], "photos")
        paths = sorted(folder.glob("*/*"))
        if not paths:
            sys.exit(f"{folder} has no CLASS/ folders with photos")
        return paths
    print("  TENSORYARD_DATA is not set, so the photos are made up", flush=True)
    paths = [scratch / "made-up" / f"class{seed:03d}" / "photo.jpg" for seed in range(200)]
    for seed, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded(picture(375, 500, seed), quality=96, subsampling=0))
    return paths


def photo_folder(scratch, count=4000):
    """An image folder of `count` files: copies of the originals."""
    originals, root = original_photos(scratch), scratch / "photos"
    for number in range(count):
        original = originals[number % len(originals)]
        (root / original.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, root / original.parent.name / f"{number}.jpg")
    return root


def camera_folder(scratch, count=64):
    """12-megapixel 4:2:0 JPEGs: mosaics of the originals, which keep the detail that enlarging would lose."""
    root, rng = scratch / "camera", np.random.default_rng(0)
    tiles = [
        np.asarray(PIL.Image.open(path).convert("RGB").resize((500, 375)))
        for path in original_photos(scratch)
    ]
    for number in range(count):
        rows = [np.hstack([tiles[tile] for tile in row]) for row in rng.integers(len(tiles), size=(8, 8))]
        folder = root / f"class{number % 2}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.jpg").write_bytes(encoded(np.vstack(rows), quality=90))
    return root
