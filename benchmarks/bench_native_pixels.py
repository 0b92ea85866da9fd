"""16-bit PNGs, cropped, flipped and normalised to float32 batches, beside a DataLoader with torchvision."""

import cv2
import numpy as np
import torch
import torchvision.io
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import tensoryard as ty
from benchmarks import recipes
from benchmarks.peers import WORKERS, compared
from benchmarks.photos import original_photos
from tensoryard import transforms as T

NEEDS_PEERS = True
COUNT, DIFFERENT, SIDE = 512, 32, 512
KINDS = {"grey": cv2.IMREAD_GRAYSCALE, "RGB": cv2.IMREAD_COLOR}


class Files:
    def __init__(self, paths, steps):
        self.paths, self.steps = paths, steps

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.steps(torchvision.io.decode_image(self.paths[index]))


def write_pngs(scratch, kind):
    """Photos with a sensor's noise in their low bits, and with the filters that libpng chooses."""
    rng, paths = np.random.default_rng(0), [scratch / f"{kind}{number}.png" for number in range(DIFFERENT)]
    for path, photo in zip(paths, original_photos(scratch)):
        pixels = cv2.resize(cv2.imread(str(photo), KINDS[kind]).astype(np.float32) * 257, (SIDE, SIDE))
        pixels = (pixels + rng.normal(0, 16, pixels.shape)).clip(0, 65535).astype(np.uint16)
        cv2.imwrite(str(path), pixels, [cv2.IMWRITE_PNG_COMPRESSION, 6])
    return paths * (COUNT // DIFFERENT)


def loaders(scratch, kind):
    paths = write_pngs(scratch, kind)
    with ty.TableWriter(scratch / kind, {"image": ty.Image(pixels="native")}) as writer:
        for path in paths:
            writer.put({"image": path})
    ours = [*recipes.crop_and_flip(T), T.Normalize(0.45, 0.25)]
    # torchvision cannot resize or flip uint16, so it converts first.
    theirs = [v2.ToDtype(torch.float32, scale=True), *recipes.crop_and_flip(v2), v2.Normalize([0.45], [0.25])]
    files = Files(paths, v2.Compose(theirs))
    return {
        "tensoryard": recipes.loader(writer.close(), {"image": ours}, fields=None),
        "DataLoader": DataLoader(files, recipes.BATCH, True, num_workers=WORKERS, persistent_workers=True),
    }


def run(scratch):
    for kind in KINDS:
        yield from compared(f"16-bit {kind} PNGs", loaders(scratch, kind), {"DataLoader": 1.5}, rounds=2)
