"""The FFCV adapter: its speed beside ty.Loader and FFCV, and its results beside FFCV's."""

import contextlib
import io
import warnings

import numpy as np
import torch

import tensoryard as ty
from benchmarks.harness import Figure, median_seconds
from benchmarks.peers import WORKERS, drain
from benchmarks.photos import photo_folder
from tests.compat import ffcv_custom
from tests.compat import ffcv_program as program
from tests.compat.ffcv_program import ADAPTER, MEAN, STD

PHOTOS, SMALL_IMAGES = 4000, 50_000


def shuffled(f, dataset, batch_size, steps, **more):
    pipelines = {"image": steps, "label": [f.IntDecoder(), f.ToTensor(), f.Squeeze()], **more}
    options = {"order": f.OrderOption.RANDOM, "seed": 0, "pipelines": pipelines, "drop_last": False}
    return drain(f.Loader(str(dataset), batch_size, WORKERS, **options))


def photos(scratch):
    f, path = program.imported(ADAPTER), scratch / "table"
    ty.pack(photo_folder(scratch, PHOTOS), path, workers=WORKERS)
    endings = {
        "images": ([], []),
        "images as float16": (
            [f.NormalizeImage(MEAN, STD, np.float16)],
            [ty.Normalize(MEAN / 255, STD / 255, torch.float16)],
        ),
    }
    for name, (theirs, ours) in endings.items():
        steps = [f.RandomResizedCropRGBImageDecoder((224, 224)), f.RandomHorizontalFlip(), f.ToTensor()]
        transforms = {"image": [ty.RandomResizedCrop(224), ty.RandomHorizontalFlip(), *ours]}
        native = ty.Loader(
            path, 128, "random", fields=["image", "label"], transforms=transforms, workers=WORKERS
        )
        adapter = shuffled(f, path, 128, [*steps, f.ToTorchImage(), *theirs], path=None)
        seconds = median_seconds({"adapter": adapter, "ty.Loader": drain(native)})
        yield Figure(f"{name}: adapter", PHOTOS / seconds["adapter"], "images/s")
        yield Figure(f"{name}: to ty.Loader", seconds["ty.Loader"] / seconds["adapter"], "x", at_least=0.9)


def small_images(scratch):
    """The shape and augmentation of FFCV's CIFAR-10 example."""
    pixels = np.random.default_rng(0).integers(256, size=(SMALL_IMAGES, 32, 32, 3), dtype=np.uint8)
    contenders = {}
    for package in (ADAPTER, "ffcv"):
        f, path, grey = program.imported(package), scratch / f"{package}.beton", (125, 122, 113)
        writer = f.DatasetWriter(
            str(path), {"image": f.RGBImageField(), "label": f.IntField()}, num_workers=WORKERS
        )
        writer.from_indexed_dataset(list(zip(pixels, range(SMALL_IMAGES))))
        steps = [
            f.SimpleRGBImageDecoder(),
            f.RandomHorizontalFlip(),
            f.RandomTranslate(2, grey),
            f.Cutout(4, grey),
        ]
        contenders[package] = shuffled(f, path, 512, [*steps, f.ToTensor(), f.ToTorchImage()])
        custom = [f.SimpleRGBImageDecoder(), ffcv_custom.operations(f).Corner(), f.ToTensor()]
        contenders[f"{package}, custom"] = shuffled(f, path, 512, custom)
    seconds = median_seconds(contenders, pause=0.2)
    yield Figure("32 x 32 images: adapter", SMALL_IMAGES / seconds[ADAPTER], "images/s")
    yield Figure("32 x 32 images: to FFCV", seconds["ffcv"] / seconds[ADAPTER], "x")
    ratio = seconds["ffcv, custom"] / seconds[f"{ADAPTER}, custom"]
    yield Figure("32 x 32 images, a custom operation that loops over them: to FFCV", ratio, "x")


def agreement(scratch):
    for name in ("ours", "theirs"):
        (scratch / name).mkdir()
    theirs = program.observe("ffcv", scratch / "theirs")
    readable = {key: value for key, value in theirs.items() if not key.startswith("field from scratch")}
    for name, (ours, expected) in {
        "one program on both": (program.observe(ADAPTER, scratch / "ours"), theirs),
        "the adapter on FFCV's files": (program.observe(ADAPTER, scratch / "theirs", written=True), readable),
        "the recording that the tests use": (dict(np.load(program.RECORDING)), theirs),
    }.items():
        differences = list(program.differences(ours, expected))
        for difference in differences:
            print(" ", difference)
        yield Figure(f"differences from FFCV in {len(expected)} results: {name}", len(differences), at_most=0)


def run(scratch):
    yield from photos(scratch)  # First, since importing FFCV changes torch's thread count.
    with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings():  # Its progress bars.
        warnings.simplefilter("ignore")
        yield from small_images(scratch)
        yield from agreement(scratch)
