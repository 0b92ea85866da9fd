import json
import random
import tracemalloc
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import tensoryard as ty
from tensoryard.loader.orders import Epoch, QuasiRandom, Random, Segment, Share, run_length
from tensoryard.transforms import key_of
from tests.launch import run_ranks
from tests.samples import numbers, table_of

ORDERS = ["sequential", "random", "quasi_random"]
SUBSET = list(range(599, 0, -2))[:299]


def global_batches(table, world_size, batch_size, state=None, steps=None, **options):
    """Each step's ids and flags over all ranks, and the state after them."""
    loaders = [
        ty.Loader(table, batch_size, rank=rank, world_size=world_size, pad=True, workers=rank % 3, **options)
        for rank in range(world_size)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    batches = []
    for step in zip(*(list(islice(loader, steps)) for loader in loaders), strict=True):
        assert len({len(batch.ids) for batch in step}) == 1
        assert all(torch.equal(batch["x"], batch.ids) for batch in step)
        batches.append([pair for batch in step for pair in zip(batch.ids.tolist(), batch.valid.tolist())])
    states = [loader.state_dict() for loader in loaders]
    assert states == states[:1] * world_size
    return batches, states[0]


def valid_ids(batches):
    return [record for batch in batches for record, valid in batch if valid]


def three_epochs_of_each_order(rank, path):
    torch.manual_seed(rank), np.random.seed(rank), random.seed(rank)
    epochs = {}
    for order in ORDERS:
        for indices in (None, SUBSET):
            loader = ty.Loader(path, 7, order, indices=indices)
            epochs[order, indices is None] = [[batch["x"].tolist() for batch in loader] for _ in range(3)]
    return epochs


@pytest.mark.parametrize("world_size", [1, 2, 3, 4])
def test_real_ranks_see_every_record_each_epoch(location, world_size):
    numbers(600, location)
    ranks = run_ranks(three_epochs_of_each_order, world_size, location)
    for order, whole in ranks[0]:
        epochs = [[x for rank in ranks for batch in rank[order, whole][n] for x in batch] for n in range(3)]
        for seen in map(Counter, epochs):
            assert set(seen) == set(range(600) if whole else SUBSET)
            assert max(seen.values()) <= 2 and seen.total() - len(seen) < world_size
        assert len(set(map(tuple, epochs))) == (1 if order == "sequential" else 3)


@given(st.sampled_from(ORDERS), st.integers(0, 400), st.integers(1, 3), st.booleans(), st.booleans())
@example("quasi_random", 1, 1, False, False)
@example("random", 2, 2, False, False)
def test_global_batches_do_not_depend_on_the_ranks(order, size, sixth, drop_last, repeated):
    indices = [i // 2 for i in range(size)][::-1] if repeated else None
    options = {"order": order, "drop_last": drop_last, "indices": indices}
    alone, _ = global_batches(numbers(size), 1, 6 * sixth, **options)
    epoch = valid_ids(alone)
    assert len(alone) == len(ty.Loader(numbers(size), 6 * sixth, **options))
    if drop_last:
        assert len(epoch) == size - size % (6 * sixth)
    else:
        assert sorted(epoch) == sorted(indices or range(size))
    for world_size in (2, 6):
        batches, _ = global_batches(numbers(size), world_size, 6 * sixth // world_size, **options)
        assert [valid_ids([batch]) for batch in batches] == [valid_ids([batch]) for batch in alone]
        padding = [record for batch in batches for record, valid in batch if not valid]
        assert len(padding) < world_size and padding == (epoch * 6)[: len(padding)]


@given(
    st.sampled_from(ORDERS),
    st.integers(1, 700),
    st.lists(st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(0, 60)), min_size=3, max_size=3),
)
def test_resuming_on_other_ranks_loses_and_repeats_nothing(order, size, stages):
    table, state, seen = numbers(size), None, []
    for world_size, batch_size, steps in [*stages, (2, 3, None)]:
        if not state or state["epoch"] == 0:
            batches, state = global_batches(table, world_size, batch_size, state, steps, order=order)
            seen += valid_ids(batches)
    assert sorted(seen) == list(range(size))
    assert (state["epoch"], state["segments"]) == (1, [])


@pytest.mark.parametrize("order", ORDERS)
def test_resuming_with_the_same_global_batch_gives_the_unbroken_run(order):
    table = numbers(200)
    unbroken, _ = global_batches(table, 1, 6, order=order)
    for steps in range(len(unbroken)):
        before, state = global_batches(table, 2, 3, steps=steps, order=order)
        after, _ = global_batches(table, 3, 2, state, order=order)
        assert valid_ids(before + after) == valid_ids(unbroken)


@pytest.mark.parametrize("order", ORDERS[1:])
def test_seeds_and_epochs_never_share_an_order(order):
    orders = set()
    for seed in range(3):
        loader = ty.Loader(numbers(50), 50, order, seed)
        orders |= {tuple(batch.ids.tolist()) for _ in range(3) for batch in loader}
    assert len(orders) == 9


def test_every_permutation_of_a_tiny_table_is_about_as_likely():
    orders = (Random(4, seed).pick(Epoch(0), np.arange(4)).places for seed in range(4_800))
    counts = Counter(map(tuple, orders))
    assert len(counts) == 24 and min(counts.values()) > 140


def test_quasi_random_batches_mix_a_table_sorted_by_label():
    table = table_of({"label": ty.Array("int64")}, [np.arange(50_000) // 5_000])
    for batch in ty.Loader(table, 128, "quasi_random", drop_last=True):
        counts = batch["label"].bincount(minlength=10)
        assert counts.min() > 0 and counts.max() < 40


def test_quasi_random_ranks_read_their_own_runs_also_after_a_resume():
    size, run = 1_000_000, run_length(1_000_000, 16_384 * 1_000_000)
    for world_size, earlier in [(64, []), (63, [Segment(64 * 4, 1_001)])]:
        order, epoch = QuasiRandom(size, 0, run), Epoch(0, (*earlier, Segment(world_size * 4, 0)))
        taken = sum(batch * steps for batch, steps in earlier)
        for rank in (0, 31, world_size - 1):
            share = Share(size, taken, 4, rank, world_size, False)
            places = order.pick(epoch, share.positions(range(share.steps))[0]).places
            runs = np.unique((places - key_of(0, 0, "order") % size) % size // run)
            assert len(runs) * run <= 1.25 * len(places)


@pytest.mark.parametrize("order", [Random(10**15, 0), QuasiRandom(10**15, 0, 1 << 19)])
def test_an_order_needs_no_memory_for_the_table(order):
    tracemalloc.start()
    epoch = Epoch(0, (Segment(256, 10**9), Segment(192, 0)))
    places = order.pick(epoch, np.arange(10**15 - 100, 10**15)).places
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(places.tolist())) == 100 and peak < 1 << 20
