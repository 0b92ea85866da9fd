"""How many cores one process could keep busy: all of its CPU time over the time that it holds the GIL.

A preloaded library measures that, so Python must be built with a shared libpython, as pyenv's is.
One worker does all the work, but in pieces as large as those of a loader with as many workers as the target.
"""

import ctypes
import os
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

import tensoryard as ty
from benchmarks.harness import Figure, in_fresh_process
from benchmarks.peers import drain
from benchmarks.photos import photo_folder
from tests.samples import encoded, images, picture

PHOTOS, PNGS, ROUNDS = 10_000, 20_000, 3
NORMALIZE = ty.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
PHOTO_STEPS = [ty.RandomResizedCrop(224), ty.RandomHorizontalFlip(), NORMALIZE]
PNG_STEPS = [ty.RandomCrop(32, padding=4), ty.RandomHorizontalFlip(), NORMALIZE]


class OneOfMany(ty.Loader):
    """It has one worker, and cuts its work as for `many`, with 512 MB of batches for each."""

    def __init__(self, many, *arguments, **options):
        self.many = many
        super().__init__(*arguments, workers=1, **options)

    def _plan(self, *arguments):
        return replace(super()._plan(*arguments), workers=self.many, chunk_memory=self.many << 29)


def loader_of(path, copies, batch_size, steps, workers):
    """Each copy is opened by itself, so in the first epoch it maps and checks its parts as if it were new."""
    tables = [ty.open(path) for _ in range(copies)]
    table = tables[0] if copies == 1 else ty.concat(tables)
    return OneOfMany(workers, table, batch_size, "random", transforms={"image": steps})


def epoch(loader):
    """CPU and GIL seconds for each sample."""
    released_seconds = ctypes.CDLL(os.environ["LD_PRELOAD"]).released_seconds
    released_seconds.restype = ctypes.c_double
    began, released = time.process_time(), released_seconds()
    drain(loader)()
    cpu, released = time.process_time() - began, released_seconds() - released
    if not released:
        raise RuntimeError("this Python has no shared libpython, so the GIL cannot be timed")
    return cpu / loader.num_samples, (cpu - released) / loader.num_samples


def measure(warm, *arguments):
    """The median of some epochs, after one that is not timed."""
    first = loader_of(*arguments)
    drain(first)()
    epochs = [epoch(first if warm else loader_of(*arguments)) for _ in range(ROUNDS)]
    return sorted(epochs, key=lambda seconds: seconds[0] / seconds[1])[ROUNDS // 2]


def run(scratch):
    clock = scratch / "gil_clock.so"
    source = Path(__file__).with_name("gil_clock.cpp")
    subprocess.run(["c++", "-O2", "-shared", "-fPIC", source, "-o", clock, "-ldl"], check=True)
    photos, few, pngs = scratch / "photos.table", scratch / "few.table", scratch / "pngs.table"
    table = ty.pack(photo_folder(scratch, PHOTOS), photos)
    ty.pack(table.select(np.arange(100) * 97), few)
    images([encoded(picture(32, 32, seed), "PNG") for seed in range(200)] * (PNGS // 200), pngs)
    workloads = {
        "warm photos, batches of 128": (True, photos, 1, 128, PHOTO_STEPS, 128),
        "the same, as for 32 workers": (True, photos, 1, 128, PHOTO_STEPS, 32),
        "the first epoch": (False, photos, 1, 128, PHOTO_STEPS, 64),
        "batches of 32": (True, photos, 1, 32, PHOTO_STEPS, 64),
        "a concat of 100 tables": (True, few, 100, 128, PHOTO_STEPS, 64),
        "32 x 32 PNGs": (True, pngs, 1, 128, PNG_STEPS, 16),
    }
    for name, (*arguments, workers) in workloads.items():
        with mock.patch.dict(os.environ, LD_PRELOAD=str(clock)):
            cpu, held = in_fresh_process(measure, *arguments, workers)
        yield Figure(f"{name}: with the GIL, for each sample", held * 1e6, "us")
        yield Figure(f"{name}: cores that it could use", cpu / held, at_least=workers)
