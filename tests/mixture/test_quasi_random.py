import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest

import tensoryard as ty
from tests.loader.test_read_ahead import Reads
from tests.mixture.test_mix import loaders, steps
from tests.samples import numbers, table_of

TABLES = {"a": numbers(1500), "b": numbers(37), "c": numbers(1)}


def mixture(size, *weights):
    return ty.mix(dict(zip(TABLES, zip(TABLES.values(), weights))), size)


@pytest.mark.parametrize("seed", range(6))
def test_through_any_resumes_no_record_comes_again_before_its_pass_is_through(seed):
    rng, state, seen = random.Random(seed), None, Counter()
    for _ in range(6):
        data = mixture(rng.randint(300, 900), 5, rng.choice([0, 0.3, 2]), 0.1)
        ranks = loaders(data, rng.randint(10, 40), rng.randint(1, 3), "quasi_random", drop_last=seed % 2)
        for loader in ranks if state else ():
            loader.load_state_dict(state)
        seen.update(sample for batch in steps(data, ranks, rng.randint(2, 20)) for sample in batch)
        state = ranks[0].state_dict()
        for name, _, given in state["sources"]:
            counts = [seen[name, record] for record in range(len(TABLES[name]))]
            assert sum(counts) == given and max(counts) - min(counts) <= 1


def test_global_batches_do_not_depend_on_the_ranks():
    data = mixture(100, 3, 1, 0.1)
    unbroken = steps(data, loaders(data, 12, 1, "quasi_random"), 20)
    before, after = loaders(data, 6, 2, "quasi_random"), loaders(data, 4, 3, "quasi_random")
    first = steps(data, before, 4)
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
    assert first + steps(data, after, 16) == unbroken


def test_batches_mix_a_source_that_is_sorted_by_label():
    table = table_of({"label": ty.Array("int64")}, [np.arange(50_000) // 5_000])
    for batch in islice(ty.Loader(ty.mix({"a": (table, 1)}), 128, "quasi_random"), 50):
        counts = batch["label"].bincount(minlength=10)
        assert counts.min() > 0 and counts.max() < 40


@pytest.mark.parametrize(("ranks", "batch_size"), [(4, 8), (8, 32)])
def test_a_rank_reads_little_more_than_its_share(ranks, batch_size, location):
    rows = [np.zeros((12_000, 512), np.int32)]
    table = table_of({"row": ty.Array("int32", (512,))}, rows, location)
    parts = [table.select(range(start, start + 4000)) for start in (0, 4000, 8000)]
    data = ty.mix(dict(zip("abc", zip(parts, [0.5, 0.31, 0.19]))), 8000)
    with Reads() as reads:
        loader = ty.Loader(data, batch_size, "quasi_random", rank=1, world_size=ranks, read_ahead=1 << 30)
        share = sum(batch["row"].nbytes for batch in loader)
    assert 0.5 * share < reads.ahead < 1.5 * share and not reads.on_demand
