"""Batches that are filled to a budget: how full they are, and the first batch of 100 million records."""

import numpy as np

import tensoryard as ty
from benchmarks.bench_billion import cost_of
from benchmarks.harness import Figure, in_fresh_process
from tests.samples import numbers

BUDGET, RANKS = 16384, 8
DOCUMENTS, MANY = 1_000_000, 100_000_000


def lengths(count, median):
    return np.random.default_rng(0).lognormal(np.log(median), 1, count).clip(1, 4096).astype(np.int64)


def first_batch(path, order):
    table = ty.concat([ty.open(path)] * (MANY // DOCUMENTS))
    next(iter(ty.Loader(table, None, order, bucket_by="tokens", budget=BUDGET, rank=0, world_size=RANKS)))


def first_batch_by_numbers(order):
    table, tokens = ty.concat([numbers(DOCUMENTS)] * (MANY // DOCUMENTS)), lengths(DOCUMENTS, 300)
    tokens = np.tile(tokens.astype(np.int16), MANY // DOCUMENTS)
    next(iter(ty.Loader(table, None, order, bucket_by=tokens, budget=BUDGET, rank=0, world_size=RANKS)))


def run(scratch):
    for order in "random", "quasi_random":
        tokens = lengths(100_000, 300)
        options = {"bucket_by": tokens, "budget": BUDGET, "rank": 0, "world_size": RANKS}
        steps = len(ty.Loader(numbers(len(tokens)), None, order, **options))
        yield Figure(
            f"{order}: budget filled", 100 * tokens.sum() / (steps * RANKS * BUDGET), "%", at_least=90
        )

    sizes = lengths(DOCUMENTS, 20)
    with ty.TableWriter(scratch / "documents", {"tokens": ty.Array("uint8", (None,))}) as writer:
        writer.put_batch([np.split(np.zeros(sizes.sum(), np.uint8), np.cumsum(sizes)[:-1])])
    for order in "random", "quasi_random":
        cost = in_fresh_process(cost_of, first_batch, scratch / "documents", order)
        yield from cost.figures(f"{order}: first batch of 100 million records", 5, 1000)
        cost = in_fresh_process(cost_of, first_batch_by_numbers, order)
        yield from cost.figures(f"{order}: the same with their lengths given", 5, 1000)
