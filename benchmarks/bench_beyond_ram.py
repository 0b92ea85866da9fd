"""Token rows in quasi-random order from a cold disk, by a process that may use a quarter of their size."""

import mmap
import os
import resource
import statistics

import numpy as np

import tensoryard as ty
from benchmarks.harness import Figure, in_fresh_process, timed
from benchmarks.peers import WORKERS, drain
from tests.support import memory_mb, reset_peak_memory

LENGTH, BATCH, ROUNDS = 1024, 64, 3
TABLE_BYTES, MEMORY_LIMIT, READ_AHEAD = 4 << 30, 1 << 30, 384 << 20


def write(path):
    rows = np.random.default_rng(0).integers(50_000, size=(16_384, LENGTH), dtype=np.int32)
    with ty.TableWriter(path, {"tokens": ty.Array("int32", (LENGTH,))}) as writer:
        for _ in range(TABLE_BYTES // rows.nbytes):
            writer.put_batch([rows])


def forget(parts):
    """Drop these files, and no others, from the page cache."""
    for part in parts:
        with open(part, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_in_order(parts, flags):
    buffer = mmap.mmap(-1, 8 << 20)
    for part in parts:
        descriptor = os.open(part, os.O_RDONLY | flags)
        while os.readv(descriptor, [buffer]) == len(buffer):
            pass
        os.close(descriptor)


def measure(path):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    parts = sorted(path.glob("*.safetensors"))
    loader = ty.Loader(path, BATCH, "quasi_random", workers=WORKERS, read_ahead=READ_AHEAD)
    contenders = {
        "the disk in order, buffered": lambda: read_in_order(parts, 0),
        "the disk in order, direct": lambda: read_in_order(parts, os.O_DIRECT),
        "tensoryard": drain(loader),
    }
    reset_peak_memory()
    before, seconds = memory_mb("VmRSS"), {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, work in contenders.items():
            forget(parts)
            seconds[name].append(timed(work))
    rates = {name: TABLE_BYTES / statistics.median(each) / 1e9 for name, each in seconds.items()}
    return rates, memory_mb("VmHWM") - before


def run(scratch):
    write(scratch)
    rates, memory = in_fresh_process(measure, scratch)
    yield from (Figure(name, rate, "GB/s") for name, rate in rates.items())
    ours = rates.pop("tensoryard")
    yield Figure("to the disk's better rate", ours / max(rates.values()), "x", at_least=0.7)
    yield Figure(f"memory, with batches and {READ_AHEAD >> 20} MB to read ahead", memory, "MB")
