"""A table of a billion one-byte records: the memory to write it, and the way to its first shuffled batch."""

import time

import numpy as np

import tensoryard as ty
from benchmarks.harness import Figure, in_fresh_process
from tensoryard import Loader, TableWriter  # Imported now, and not on the clock.
from tests.support import memory_mb, reset_peak_memory


def cost_of(work, *arguments):
    """Seconds, and the peak resident memory in MB beyond the start, mapped files included."""
    reset_peak_memory()
    before, start = memory_mb("VmRSS"), time.perf_counter()
    result = work(*arguments)
    seconds = time.perf_counter() - start
    time.sleep(0.2)  # Prefetching counts too.
    del result
    return seconds, memory_mb("VmHWM") - before


def write(path):
    piece = np.arange(10**7, dtype=np.uint8)
    with TableWriter(path, {"x": ty.Array("uint8")}) as writer:
        for _ in range(100):
            writer.put_batch([piece])


def first_batch(path):
    batches = iter(Loader(path, 256, "random"))
    return batches, next(batches)


def run(scratch):
    seconds, memory = in_fresh_process(cost_of, write, scratch)
    yield Figure("writing", seconds, "s")
    yield Figure("writing: memory", memory, "MB", at_most=200)
    seconds, memory = in_fresh_process(cost_of, first_batch, scratch)
    yield Figure("opening and the first batch", seconds, "s", at_most=1)
    yield Figure("opening and the first batch: memory", memory, "MB", at_most=200)
