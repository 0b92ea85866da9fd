"""A table of a billion one-byte records: the memory to write it, and the way to its first shuffled batch."""

import time
from typing import NamedTuple

import numpy as np

import tensoryard as ty
from benchmarks.harness import Figure, in_fresh_process
from tests.support import memory_mb, reset_peak_memory


class Cost(NamedTuple):
    """Memory is in MB beyond the start."""

    seconds: float
    peak: float  # Resident, mapped files included.
    # After a pause for prefetching. Linux may map 2 MB of its page cache for each byte that is touched.
    later_own: float
    later_mapped: float

    def figures(self, name, most_seconds=None, most_memory=None):
        yield Figure(name, self.seconds, "s", at_most=most_seconds)
        yield Figure("  peak memory, with mapped files", self.peak, "MB", at_most=most_memory)
        yield Figure("  0.2 s later: its own memory", self.later_own, "MB", at_most=most_memory)
        yield Figure("  0.2 s later: page cache that it has mapped", self.later_mapped, "MB")


def cost_of(work, *arguments):
    reset_peak_memory()
    before = {kind: memory_mb(kind) for kind in ("VmHWM", "RssAnon", "RssFile")}

    def growth(kind):
        return memory_mb(kind) - before[kind]

    start = time.perf_counter()
    _kept_alive = work(*arguments)
    seconds, peak = time.perf_counter() - start, growth("VmHWM")
    time.sleep(0.2)
    return Cost(seconds, peak, growth("RssAnon"), growth("RssFile"))


def write(path):
    piece = np.arange(10**7, dtype=np.uint8)
    with ty.TableWriter(path, {"x": ty.Array("uint8")}) as writer:
        for _ in range(100):
            writer.put_batch([piece])


def first_batch(path):
    batches = iter(ty.Loader(path, 256, "random"))
    return batches, next(batches)


def run(scratch):
    yield from in_fresh_process(cost_of, write, scratch).figures("writing", most_memory=200)
    yield from in_fresh_process(cost_of, first_batch, scratch).figures("opening and the first batch", 1, 200)
