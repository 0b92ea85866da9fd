"""`weights`, `repeats` and `bucket_by`."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensoryard as ty
from tests.loader.test_order import global_batches, valid_ids
from tests.samples import numbers, table_of

SIZE = 100
VALUES = np.arange(SIZE) * 37 % 11
OPTIONS = [{"weights": VALUES}, {"repeats": 3}, {"bucket_by": VALUES}]
OPTIONS.append({name: value for options in OPTIONS for name, value in options.items()})


def drawing(record, rng):
    return {**record, "draw": rng.random()}


@pytest.mark.parametrize("options", OPTIONS)
def test_global_batches_survive_other_ranks_and_a_resume(options):
    options = {"order": "random", **options}
    unbroken, _ = global_batches(numbers(SIZE), 1, 6, **options)
    before, state = global_batches(numbers(SIZE), 2, 3, steps=5, **options)
    after, _ = global_batches(numbers(SIZE), 3, 2, state, **options)
    assert valid_ids(before + after) == valid_ids(unbroken) and len(valid_ids(unbroken)) == SIZE
    with pytest.raises(ty.MismatchError, match=list(options)[1]):
        ty.Loader(numbers(SIZE), 6, "random").load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "expected"),
    list(
        zip(
            OPTIONS,
            [
                [30, 19, 90, 90, 16, 54],
                [5, 57, 5, 57, 5, 57],
                [51, 62, 29, 18, 40, 73],
                [86, 86, 86, 86, 86, 86],
            ],
        )
    ),
)
def test_the_orders_never_change(options, expected):
    loader = ty.Loader(numbers(SIZE), 6, "random", seed=1, **options)
    loader.set_epoch(2), loader.skip(3)
    assert next(iter(loader)).ids.tolist() == expected


def test_samples_are_drawn_by_weight_and_augmented_afresh():
    weights = torch.tensor([0, 1, 3, 0, 6, 0]).repeat(500)
    loader = ty.Loader(numbers(6), 3000, "random", indices=list(range(6)) * 500, weights=weights, map=drawing)
    (first,), (second,) = loader, loader
    shares = first.ids.bincount(minlength=6) / 3000
    assert shares[[0, 3, 5]].tolist() == [0, 0, 0] and (shares - weights[:6] / 10).abs().max() < 0.03
    assert len(first["draw"].unique()) == 3000 and not torch.equal(first.ids, second.ids)


@pytest.mark.parametrize(("batch_size", "counts"), [(12, {3}), (16, {2, 3})])
def test_repeats_lie_far_apart_and_are_augmented_differently(batch_size, counts):
    batches = list(ty.Loader(numbers(96), batch_size, "random", repeats=3, map=drawing))
    distinct = -(-batch_size // 3)
    for batch in batches:
        assert set(Counter(batch.ids.tolist()).values()) == counts
        assert torch.equal(batch.ids[distinct:], batch.ids[:-distinct])
        assert len(batch["draw"].unique()) == batch_size
    assert len(batches) == 96 // batch_size
    assert len(torch.cat([batch.ids for batch in batches]).unique()) == len(batches) * distinct


@settings(max_examples=25)
@given(
    st.integers(1, 400),
    st.sampled_from([1, 2]),
    st.lists(st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(0, 12)), min_size=3, max_size=3),
)
def test_buckets_lose_and_repeat_nothing_when_the_batch_size_changes(size, repeats, stages):
    options, state, seen = {"order": "random", "bucket_by": np.arange(size) % 7, "repeats": repeats}, None, []
    with mock.patch.multiple("tensoryard.loader.orders._bucketed", _MOST_STEPS=5, _LEAST_STEPS=5):
        for world_size, batch_size, steps in [*stages, (2, 3, None)]:
            if not state or state["epoch"] == 0:
                batches, state = global_batches(
                    numbers(size), world_size, batch_size, state, steps, **options
                )
                seen += [valid_ids([batch]) for batch in batches]
    assert sum(map(len, seen)) == size
    distinct = [record for batch in seen for record in set(batch)]
    assert len(distinct) == len(set(distinct)) == sum(-(-len(batch) // repeats) for batch in seen)


def test_buckets_of_lognormal_lengths_are_mostly_real_and_come_in_no_order():
    lengths = np.random.default_rng(0).lognormal(4.1, 1, 10_000).astype(np.int64) + 1
    loader = ty.Loader(numbers(10_000), 32, "random", bucket_by=lengths, drop_last=True)
    batches = np.stack([lengths[batch.ids.numpy()] for batch in loader])
    assert batches.sum() / (batches.max(1).sum() * 32) > 0.9
    assert abs(np.corrcoef(np.arange(256), batches.max(1)[:256].argsort())[0, 1]) < 0.25
    assert batches.max() == lengths.max()  # What is dropped is not the longest.


def test_bucket_by_takes_the_name_of_a_variable_array():
    table = table_of({"tokens": ty.Array("int32", (None,))}, [[[7] * (n % 4) for n in range(64)]])
    for batch in ty.Loader(table, 4, "random", indices=range(16, 48), bucket_by="tokens"):
        assert len({len(tokens) for tokens in batch["tokens"]}) == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"weights": [1, 2]}, "each of the 3 samples"),
        ({"weights": [1, -2, 1]}, "sample 1 has -2"),
        ({"weights": [0, 0, 0]}, "all weights are zero"),
        ({"weights": [1, 1, float("nan")]}, "sample 2 has nan"),
        ({"weights": ["a", "b", "c"]}, "must be numbers"),
        ({"repeats": 0}, "repeats must be an integer from 1 up"),
        ({"bucket_by": [[1], [2], [3]]}, r"shape \(3, 1\)"),
        ({"repeats": 2, "order": "quasi_random"}, 'repeats needs order="random"'),
    ],
)
def test_bad_arguments_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        ty.Loader(numbers(3), 1, **{"order": "random", **options})
