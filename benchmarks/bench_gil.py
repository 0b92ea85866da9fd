"""How many cores one process could keep busy: all of its CPU time over the time that it holds the GIL.

A preloaded library measures that, so Python must be built with a shared libpython, as pyenv's is.
One worker does all the work, but in chunks as large as those of a loader with the given number of workers.
"""

import ctypes
import os
import subprocess
import time
from pathlib import Path
from unittest import mock

import numpy as np

import tensoryard as ty
from benchmarks.harness import Figure, in_fresh_process
from benchmarks.peers import drain
from benchmarks.photos import photo_folder
from tensoryard.loader import _plan
from tests.samples import encoded, images, picture

PHOTOS, PNGS, ROUNDS = 10_000, 20_000, 3
NORMALIZE = ty.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
PHOTO_STEPS = [ty.RandomResizedCrop(224), ty.RandomHorizontalFlip(), NORMALIZE]
PNG_STEPS = [ty.RandomCrop(32, padding=4), ty.RandomHorizontalFlip(), NORMALIZE]


def loader_of(path, copies, batch_size, steps):
    """Each copy is opened by itself, so in the first epoch it maps and checks its parts as if it were new."""
    tables = [ty.open(path) for _ in range(copies)]
    table = tables[0] if copies == 1 else ty.concat(tables)
    return ty.Loader(table, batch_size, "random", workers=1, transforms={"image": steps})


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


def measure(path, copies, batch_size, steps, warm, workers):
    """The median of some epochs, after one that is not timed."""
    _plan._SAMPLES_FOR_A_WORKER *= workers
    first = loader_of(path, copies, batch_size, steps)
    drain(first)()
    epochs = [epoch(first if warm else loader_of(path, copies, batch_size, steps)) for _ in range(ROUNDS)]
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
        "warm photos, batches of 128": (photos, 1, 128, PHOTO_STEPS, True, 128),
        "the same, as for 32 workers": (photos, 1, 128, PHOTO_STEPS, True, 32),
        "the first epoch": (photos, 1, 128, PHOTO_STEPS, False, 64),
        "batches of 32": (photos, 1, 32, PHOTO_STEPS, True, 64),
        "a concat of 100 tables": (few, 100, 128, PHOTO_STEPS, True, 64),
        "32 x 32 PNGs": (pngs, 1, 128, PNG_STEPS, True, 16),
    }
    for name, (*arguments, workers) in workloads.items():
        with mock.patch.dict(os.environ, LD_PRELOAD=str(clock)):
            cpu, held = in_fresh_process(measure, *arguments, workers)
        yield Figure(f"{name}: with the GIL, for each sample", held * 1e6, "us")
        yield Figure(f"{name}: cores that it could use", cpu / held, at_least=workers)
