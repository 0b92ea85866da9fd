"""JPEG photos to augmented batches, beside FFCV and DALI. Also draws runs/images.svg."""

import statistics
import time
from unittest import mock

import PIL.Image
import PIL.ImageOps

import tensoryard as ty
from benchmarks import recipes
from benchmarks.chart import bar_chart
from benchmarks.harness import Figure, in_fresh_process, median_seconds
from benchmarks.peers import WORKERS, dali_epoch, dali_simclr_epoch, drain, ffcv_images, write_image_beton
from benchmarks.photos import camera_folder, original_photos, photo_folder
from tests.samples import chw, images, psnr

COUNT, BATCH = 4096, 128
TRAINING = [ty.RandomResizedCrop(224), ty.RandomHorizontalFlip()]
STATISTICS = recipes.STATISTICS


def ours(table, chain=TRAINING, batch_size=BATCH, workers=WORKERS):
    return ty.Loader(
        table, batch_size, "random", fields=["image", "label"], transforms={"image": chain}, workers=workers
    )


def rates(contenders, count=COUNT):
    # The pause lets a peer's prefetching end before the next contender starts.
    return {
        name: count / seconds for name, seconds in median_seconds(contenders, rounds=3, pause=0.5).items()
    }


def first_batch_seconds(path):
    start = time.perf_counter()
    batches = iter(ours(path))
    next(batches)
    return time.perf_counter() - start


def fidelity(paths):
    loader = ty.Loader(
        images(paths), len(paths), transforms={"image": [ty.RandomResizedCrop(224, report="box")]}
    )
    for batch in (batch for _ in range(5) for batch in loader):
        for path, image, (left, top, width, height) in zip(paths, batch["image"], batch["box"].tolist()):
            crop = (
                PIL.ImageOps.exif_transpose(PIL.Image.open(path))
                .convert("RGB")
                .crop((left, top, left + width, top + height))
            )
            yield psnr(image, chw(crop.resize((224, 224), PIL.Image.Resampling.BILINEAR)))


def side_by_side(name, ours, theirs, count=COUNT):
    rate = rates({"tensoryard": drain(ours), "FFCV": drain(theirs)}, count)
    yield Figure(f"{name}: tensoryard", rate["tensoryard"], "images/s")
    yield Figure(f"{name}: to FFCV on JPEG", rate["tensoryard"] / rate["FFCV"], "x")


def half_precision(table):
    steps = {
        name: [*TRAINING, ty.Normalize(*STATISTICS, name)] for name in ("float32", "float16", "bfloat16")
    }
    rate = rates({name: drain(ours(table, chain)) for name, chain in steps.items()})
    for name in "float16", "bfloat16":
        yield Figure(f"{name}: to float32", rate[name] / rate["float32"], "x", at_least=0.9)


def run(scratch):
    root, table, jpeg = photo_folder(scratch, COUNT), scratch / "table", scratch / "jpeg.beton"
    packing = {
        "tensoryard": lambda: ty.pack(root, table, workers=WORKERS, mode="overwrite"),
        "FFCV": lambda: write_image_beton(jpeg, root, "jpg"),
    }
    seconds = median_seconds(packing, rounds=1)
    yield Figure("packing: tensoryard", seconds["tensoryard"], "s")
    yield Figure(
        "packing: speed to FFCV's JPEG writer", seconds["FFCV"] / seconds["tensoryard"], "x", at_least=2
    )

    with mock.patch("tensoryard.fields._picture.scan_jpeg", return_value=b""):
        unindexed = ty.pack(root, scratch / "unindexed", workers=WORKERS)
    sizes = [sum(part["data_size"] for part in t._records.entries) for t in (ty.open(table), unindexed)]
    yield Figure("seek index: added to the table", 100 * (sizes[0] / sizes[1] - 1), "%", at_most=4)

    rate = rates(
        {
            "tensoryard": drain(ours(table)),
            "tensoryard, 1 worker": drain(ours(table, workers=1)),
            "tensoryard, no seek index": drain(ours(unindexed)),
            "FFCV on JPEG": drain(ffcv_images(jpeg, BATCH)),
            "FFCV on raw pixels": drain(
                ffcv_images(write_image_beton(scratch / "raw.beton", root, "raw"), BATCH)
            ),
            "DALI on the CPU": dali_epoch(root, BATCH),
        }
    )
    title = f"Images a second: RandomResizedCrop(224) and flip, {WORKERS} workers"
    (scratch.parent / "images.svg").write_text(bar_chart(title, rate))
    yield from (Figure(f"training: {name}", value, "images/s") for name, value in rate.items())
    for peer, target in [("FFCV on JPEG", 10), ("DALI on the CPU", 4), ("FFCV on raw pixels", 1)]:
        yield Figure(f"training: to {peer}", rate["tensoryard"] / rate[peer], "x", at_least=target)
    ratio = rate["tensoryard, no seek index"] / rate["FFCV on JPEG"]
    yield Figure("training: with no seek index, to FFCV on JPEG", ratio, "x", at_least=3.5)
    yield Figure("training: 2 workers to 1", rate["tensoryard"] / rate["tensoryard, 1 worker"], "x")
    yield Figure(
        "first batch, in a new process", in_fresh_process(first_batch_seconds, table), "s", at_most=0.3
    )

    validation = ours(table, [ty.Resize(256), ty.CenterCrop(224)])
    yield from side_by_side("validation", validation, ffcv_images(jpeg, BATCH, validation=True))
    normalized = ours(table, [*TRAINING, ty.Normalize(*STATISTICS)])
    yield from side_by_side("float32", normalized, ffcv_images(jpeg, BATCH, normalize=STATISTICS))
    yield from half_precision(table)
    simclr = recipes.views_loader(table, {"views": (recipes.simclr(ty.transforms), 2)})
    rate = rates(
        {"tensoryard": drain(simclr), "DALI on the CPU": dali_simclr_epoch(root, recipes.BATCH, STATISTICS)}
    )
    yield from (Figure(f"SimCLR, 2 views: {name}", value, "samples/s") for name, value in rate.items())
    yield Figure("SimCLR, 2 views: to DALI on the CPU", rate["tensoryard"] / rate["DALI on the CPU"], "x")
    root = camera_folder(scratch)
    large = ty.pack(root, scratch / "large", workers=WORKERS)
    theirs = ffcv_images(write_image_beton(scratch / "large.beton", root, "jpg"), 8)
    yield from side_by_side("12 megapixels", ours(large, batch_size=8), theirs, len(large))

    scores = list(fidelity(original_photos(scratch)))
    # Exact crops have no finite PSNR, and would flatter the mean.
    yield Figure(
        "PSNR against Pillow: mean", statistics.mean(min(score, 60) for score in scores), "dB", at_least=48
    )
    yield Figure("PSNR against Pillow: worst", min(scores), "dB", at_least=35)
