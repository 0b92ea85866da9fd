"""Training batches from an index into a folder and into tars (`copy=False`), beside those from a copy."""

import tarfile

import tensoryard as ty
from benchmarks.harness import Figure, median_seconds
from benchmarks.peers import WORKERS, drain
from benchmarks.photos import photo_folder

COUNT, SHARDS, BATCH = 4096, 4, 128


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def as_shards(photos, folder):
    folder.mkdir()
    paths = sorted(photos.glob("*/*"))
    for shard in range(SHARDS):
        with tarfile.open(folder / f"{shard}.tar", "w") as archive:
            for path in paths[shard::SHARDS]:
                archive.add(path, path.name)
    return folder


def epoch(table, field, order):
    steps = {field: [ty.RandomResizedCrop(224), ty.RandomHorizontalFlip()]}
    return drain(ty.Loader(table, BATCH, order, fields=[field], transforms=steps, workers=WORKERS))


def run(scratch):
    photos = photo_folder(scratch, COUNT)
    shards = as_shards(photos, scratch / "shards")
    for name, source, field, target in [("folder", photos, "image", 0.8), ("tars", shards, "jpg", 0.9)]:
        copy = ty.pack(source, scratch / f"{name}-copy", workers=WORKERS)
        index = ty.pack(source, scratch / f"{name}-index", workers=WORKERS, copy=False)
        share = 100 * size_of(scratch / f"{name}-index") / size_of(photos)
        yield Figure(f"{name}: the index, of the photos' bytes", share, "%", at_most=5)
        for order in "random", "quasi_random":
            seconds = median_seconds(
                {"copy": epoch(copy, field, order), "index": epoch(index, field, order)}, 3
            )
            speed = seconds["copy"] / seconds["index"]
            yield Figure(f"{name}, {order}: speed to a copy", speed, "x", at_least=target)
