"""200,000 rows of 1,024 int32 tokens in shuffled batches of 64, beside indexing a np.memmap."""

import numpy as np
import torch

import tensoryard as ty
from benchmarks.harness import Figure, median_seconds
from benchmarks.peers import WORKERS, drain
from tests.samples import table_of

ROWS, LENGTH, BATCH = 200_000, 1024, 64


def run(scratch):
    rng = np.random.default_rng(0)
    np.save(scratch / "tokens.npy", rng.integers(50_000, size=(ROWS, LENGTH), dtype=np.int32))
    mapped = np.load(scratch / "tokens.npy", mmap_mode="r")
    table = table_of({"tokens": ty.Array("int32", (LENGTH,))}, [mapped], scratch / "table")

    def memmap_epoch():
        for ids in rng.permutation(ROWS).reshape(-1, BATCH):
            torch.from_numpy(mapped[ids])

    ours = drain(ty.Loader(table, BATCH, "random", workers=WORKERS))
    seconds = median_seconds({"tensoryard": ours, "np.memmap": memmap_epoch}, rounds=9)
    yield from (Figure(name, ROWS / time / 1e6, "M rows/s") for name, time in seconds.items())
    yield Figure("to np.memmap", seconds["np.memmap"] / seconds["tensoryard"], "x", at_least=1.2)
