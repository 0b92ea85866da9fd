"""100 million documents: from opening the table to the first shuffled batch of sequences.

They have 10 tokens on average (lognormal), so that the table takes 3.6 GB; a sequence holds about 47.
"""

import numpy as np

import tensoryard as ty
from benchmarks.bench_billion import cost_of
from benchmarks.harness import in_fresh_process
from tensoryard.fields import Ragged
from tests.text.support import lognormal

MILLIONS, LENGTH = 100, 512


def write(path):
    offsets = np.concatenate([[0], np.cumsum(lognormal(10**6, mean=10))])
    column = Ragged(np.ones(offsets[-1], np.uint16), offsets)
    with ty.TableWriter(path, {"tokens": ty.Array("uint16", (None,))}) as writer:
        for _ in range(MILLIONS):
            writer.put_batch([column])


def first_batch(path, method, sources):
    views = [ty.sequences(ty.open(path), LENGTH, method=method, eos=0) for _ in range(sources)]
    data = views[0] if sources == 1 else ty.mix({str(n): (view, n + 1) for n, view in enumerate(views)})
    batches = iter(ty.Loader(data, 8, "random", workers=2))
    return batches, next(batches)


def run(scratch):
    write(scratch)
    for name, method, sources, most_seconds, most_memory in [
        ("cut", "cut", 1, 2, 200),
        ("a mix of three such tables, cut", "cut", 3, 2, 200),
        ("best_fit", "best_fit", 1, 15, None),
    ]:
        cost = in_fresh_process(cost_of, first_batch, scratch, method, sources)
        yield from cost.figures(name, most_seconds, most_memory)
