"""`budget` and `group_by`, and `weights` and `bucket_by` in quasi-random order."""

import copy
import json
import pickle
import random
from collections import Counter
from itertools import islice
from unittest import mock

import numpy as np
import pytest

import tensoryard as ty
import tensoryard.transforms as T
from tensoryard.loader import samples_taken
from tests.loader.test_read_ahead import Reads
from tests.samples import images, numbers, picture, table_of

ORDERS = ["sequential", "random", "quasi_random"]


def lognormal(count, median=300, most=4096):
    return np.random.default_rng(0).lognormal(np.log(median), 1, count).clip(1, most).astype(np.int64)


def run(table, ranks, batch_size, state=None, count=None, **options):
    """Each step's ids without padding, rank by rank; the padding; and the state after them."""
    loaders = [
        ty.Loader(table, batch_size, rank=r, world_size=ranks, workers=0, **options) for r in range(ranks)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    steps = list(zip(*(list(islice(loader, count)) for loader in loaders), strict=True))
    assert state or count is not None or len(steps) == len(loaders[0])
    assert all(loader.state_dict() == loaders[0].state_dict() for loader in loaders)
    assert all(len(batch.ids) for step in steps for batch in step)
    padding = [batch.ids[~batch.valid].tolist() for step in steps for batch in step if not batch.valid.all()]
    ids = [[batch.ids[batch.valid].tolist() for batch in step] for step in steps]
    return ids, padding, loaders[0].state_dict()


def flat(steps):
    return [record for step in steps for batch in step for record in batch]


@pytest.fixture
def small_pools():
    sizes = {"_POOL_SAMPLES": 40, "_LEAST_RUNS_EACH": 4, "_RUNS_EACH": 4, "_LEAST_SAMPLES_EACH": 12}
    with mock.patch.multiple("tensoryard.loader.orders._grouped", **sizes, _LEAST_STEPS=3, _RANDOM_RUN=3):
        yield


@pytest.mark.parametrize("seed", range(60))
def test_through_any_resumes_each_sample_comes_once_within_the_limits(seed, small_pools):
    rng = random.Random(seed)
    size, has_budget = rng.choice([0, 1, 7, 60, 150]), seed % 3 > 0
    lengths = np.array([rng.choice([0, 1, 2.5, rng.randint(1, 20)]) for _ in range(size)])
    keys = [rng.choice("aaaabbc") for _ in range(size)] if seed % 3 != 1 else None
    indices = rng.sample(range(200), size)
    options = {"order": ORDERS[seed // 3 % 3], "group_by": keys, "indices": indices, "pad": True}
    if has_budget or seed % 2:
        options["bucket_by"] = lengths
    table, state, seen = numbers(200), None, []
    for count in rng.randint(0, 6), rng.randint(0, 6), None:
        if state and state["epoch"]:
            break
        budget = rng.choice([20, 33.5, 100]) if has_budget else None
        batch_size = rng.choice([None, 4]) if has_budget else rng.randint(1, 4)
        steps, _, state = run(table, rng.randint(1, 4), batch_size, state, count, budget=budget, **options)
        for step in [[list(map(indices.index, batch)) for batch in step] for step in steps]:
            assert keys is None or len({keys[place] for batch in step for place in batch}) == 1
            assert all(len(batch) <= (batch_size or size) for batch in step)
            assert all(len(batch) * lengths[batch].max() <= (budget or np.inf) for batch in step if batch)
        seen += flat(steps)
    assert sorted(seen) == sorted(indices) and (state["epoch"], state["segments"]) == (1, [])


@pytest.mark.parametrize("order", ORDERS)
def test_a_resume_or_a_skip_on_the_same_ranks_is_exact(order, small_pools):
    options = {"order": order, "bucket_by": lognormal(120, 5, 30), "budget": 60}
    table = numbers(120)
    unbroken, padding, _ = run(table, 2, None, **options)
    assert not padding
    for count in 1, 5, len(unbroken) - 1:
        before, _, state = run(table, 2, None, count=count, **options)
        assert samples_taken(state) == len(flat(before))
        assert before + run(table, 2, None, state, **options)[0] == unbroken
        loader = ty.Loader(table, None, rank=1, world_size=2, **options)
        loader.skip(count)
        rest = [record for step in unbroken[count:] for record in step[1]]
        assert (loader.state_dict(), list(loader.sampler), len(loader.sampler)) == (state, rest, len(rest))
        assert iter(loader).samples_left == len(flat(unbroken[count:]))
        for other in copy.deepcopy(loader), pickle.loads(pickle.dumps(loader)):
            assert [record for batch in other for record in batch.ids.tolist()] == rest


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("ranks", [1, 8])
def test_real_tokens_fill_nine_tenths_of_the_budget(order, ranks):
    lengths = lognormal(30_000)
    loader = ty.Loader(
        numbers(30_000), None, order, bucket_by=lengths, budget=16384, rank=0, world_size=ranks
    )
    assert lengths.sum() >= 0.9 * 16384 * ranks * len(loader)


@pytest.mark.parametrize("order", ORDERS[1:])
def test_every_epoch_has_as_many_steps_and_other_batches(order):
    loader = ty.Loader(numbers(500), None, order, bucket_by=lognormal(500, 20, 100), budget=400, workers=0)
    first, second = ([frozenset(batch.ids.tolist()) for batch in loader] for _ in range(2))
    assert len(first) == len(second) == len(loader) and len(set(first) & set(second)) < len(first) / 2
    assert list(map(len, first)) != list(map(len, second))


@pytest.mark.parametrize("processes", [0, 1])
def test_fields_give_the_lengths_and_the_keys(processes):
    schema = {"tokens": ty.Array("int32", (None,)), "source": ty.Text(), "label": ty.Array("int64")}
    rows = [([n] * (1 + n % 9), "abc"[n % 3], n % 2) for n in range(90)]
    table = table_of(schema, list(zip(*rows)))
    for key in "source", "label":
        options = {"bucket_by": "tokens", "budget": 24, "group_by": key, "processes": processes}
        batches = list(ty.Loader(table, None, "random", transforms={"tokens": [T.Pad()]}, **options))
        assert sorted(n for batch in batches for n in batch["tokens"][:, 0].tolist()) == list(range(90))
        assert all(batch["tokens"].numel() <= 24 and len(set(map(str, batch[key]))) == 1 for batch in batches)


@pytest.mark.parametrize("order", ORDERS)
def test_resize_to_bucket_groups_by_itself(order):
    shapes = [(16, 32), (32, 16), (24, 24)]
    table = images([picture(*shapes[n % 3], n) for n in range(30)], encode="raw")
    options = {"indices": range(3, 27), "group_by": [0] * 12 + [1] * 12, "rank": 1, "world_size": 2}
    loader = ty.Loader(table, 2, order, transforms={"image": [T.ResizeToBucket(buckets=shapes)]}, **options)
    batches = list(loader)
    assert len(batches) == 6
    for batch in batches:
        assert {(shapes[n % 3], n < 15) for n in batch.ids.tolist()} == {
            (batch["image"].shape[2:], bool(batch.ids[0] < 15))
        }
    loader.transforms = {"image": [T.ResizeToBucket(buckets=shapes), T.RandomHorizontalFlip()]}
    with pytest.raises(ValueError, match="other buckets"):
        loader.transforms = {"image": [T.ResizeToBucket(buckets=shapes[:2])]}


def test_lengths_are_read_through_views_in_chunks(monkeypatch):
    monkeypatch.setattr("tensoryard.loader.orders._columns._AT_ONCE", 4)
    table = table_of({"tokens": ty.Array("int32", (None,))}, [[[0] * (1 + n % 7) for n in range(11)]])
    view = ty.concat([table, table.select([9, 2, 5]), table.select(slice(3, 10))])
    lengths = [len(view[n]["tokens"]) for n in range(len(view))]
    by_name, given = (ty.Loader(view, order="random", bucket_by=by, budget=9) for by in ("tokens", lengths))
    assert by_name.state_dict() == given.state_dict()
    with pytest.raises(ValueError, match="no length"):
        ty.Loader(numbers(3), bucket_by="x", budget=9)


def test_a_group_with_fewer_samples_than_ranks():
    options = {"group_by": [0] * 9 + [1] * 2}
    steps, padding, _ = run(numbers(11), 3, 2, order="random", **options)
    assert sorted(flat(steps)) == list(range(11)) and padding in ([[9]], [[10]])
    with pytest.raises(ValueError, match="a group has too few samples.*pad=True"):
        run(numbers(11), 3, 2, **options)


@pytest.mark.parametrize("order", ORDERS[1:])
def test_drop_last_leaves_only_full_batches_and_drops_other_samples_each_epoch(order):
    with pytest.warns(UserWarning, match="2 samples are never used"):
        loader = ty.Loader(numbers(27), 4, order, drop_last=True, group_by=[0] * 14 + [1] * 11 + [2] * 2)
    epochs = [[batch.ids.tolist() for batch in loader] for _ in range(12)]
    assert all(list(map(len, epoch)) == [4] * 5 for epoch in epochs)
    assert set(flat(epochs)) == set(range(25))


@pytest.mark.parametrize("order", ORDERS)
def test_a_key_that_is_rare_in_every_pool_is_neither_lost_nor_padded(order, small_pools):
    keys = np.where(np.arange(400) % 31 == 0, 1, 0)
    keys[[1, 2, 3, 399]] = 2
    table, options = numbers(400), {"order": order, "group_by": keys}
    steps, padding, _ = run(table, 3, 2, **options)
    assert sorted(flat(steps)) == list(range(400)) and not padding

    loader = ty.Loader(table, 4, drop_last=True, workers=0, **options)
    assert len(loader) == sum(np.bincount(keys) // 4)
    seen = set()
    for _ in range(8):
        seen |= set(loader.sampler)
        loader.set_epoch(loader.epoch + 1)
    assert len(seen) == (4 * len(loader) if order == "sequential" else 400)


def test_buckets_and_weights_in_quasi_random_order():
    lengths = lognormal(4000)
    steps, _, _ = run(numbers(4000), 2, 8, order="quasi_random", bucket_by=lengths)
    assert sorted(flat(steps)) == list(range(4000)) and {len(batch) for step in steps for batch in step} == {
        8
    }
    assert sum(8 * lengths[batch].max() for step in steps for batch in step) < 1.05 * lengths.sum()

    options = {"order": "quasi_random", "indices": range(599, -1, -1), "weights": [0, 1, 5] * 200}
    alone, _, _ = run(numbers(600), 1, 6, **options)
    counts = Counter((599 - record) % 3 for record in flat(alone))
    assert counts[0] == 0 and 70 < counts[1] < 130
    before, _, state = run(numbers(600), 2, 3, count=7, **options)
    assert flat(before + run(numbers(600), 3, 2, state, **options)[0]) == flat(alone)


@pytest.mark.parametrize("kind", ["budget", "group_by", "clustered keys", "bucket_by", "weights"])
def test_in_quasi_random_order_a_rank_reads_little_more_than_its_share(kind, location):
    lengths = lognormal(6000, 500)
    table_of({"tokens": ty.Array("int32", (None,))}, [[np.zeros(n, np.int32) for n in lengths]], location)
    options = {
        "budget": {"bucket_by": "tokens", "budget": 16384},
        "group_by": {"group_by": np.random.default_rng(0).integers(3, size=6000)},
        "clustered keys": {"group_by": np.arange(6000) // 2000},
        "bucket_by": {"bucket_by": "tokens"},
        "weights": {"weights": 1 + np.arange(6000) % 2},
    }[kind]
    with Reads() as reads:
        loader = ty.Loader(location, 16, "quasi_random", rank=1, world_size=4, read_ahead=1 << 30, **options)
        share = sum(tokens.nbytes for batch in loader for tokens in batch["tokens"])
    assert 0.5 * share < reads.ahead and reads.ahead + reads.on_demand < 1.5 * share


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"budget": 8, "bucket_by": [1, 9, 12, 2]}, "record 2 has 12.*over the budget of 8, as 2 in all"),
        ({"budget": 8, "bucket_by": [9, 1], "indices": [3, 0]}, "record 3 has 9"),
        ({"budget": 8, "bucket_by": [1, -1, 1, 1]}, "negative; record 1"),
        ({"budget": 8}, "budget needs bucket_by"),
        ({"budget": 0, "bucket_by": [1] * 4}, "budget must be a finite number above 0"),
        ({"group_by": "x", "drop_last": True}, "no group fills a global batch of 2"),
        ({"batch_size": None}, "needs a batch_size, or else a budget"),
        ({"group_by": [1, 2]}, "one key for each of the 4 samples"),
        ({"group_by": "y"}, "group_by names 'y'"),
        ({"group_by": [{}] * 4}, "keys such as numbers or texts"),
        ({"group_by": "x", "weights": [1] * 4}, "group_by cannot be combined with weights"),
    ],
)
def test_bad_arguments_are_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        ty.Loader(numbers(4), **{"batch_size": 2, "order": "random", **options})


def test_what_does_not_go_with_a_budget():
    table = table_of({"tokens": ty.Array("int32", (None,))}, [[[1], [1, 2], [3]]])
    options = {"order": "random", "bucket_by": "tokens", "budget": 4}
    with pytest.raises(ValueError, match="gives every 'tokens' one length.*over the budget"):
        ty.Loader(table, transforms={"tokens": [T.Pad(length=200)]}, **options)
    with pytest.raises(ValueError, match="takes no budget; load a ty.concat"):
        ty.Loader(ty.mix({"a": (table, 1)}), **options)
    with pytest.warns(UserWarning, match="drop_last is not used"):
        assert sum(len(batch.ids) for batch in ty.Loader(table, drop_last=True, **options)) == 3


def test_a_state_with_other_keys_is_refused():
    state = ty.Loader(numbers(4), 2, "random", group_by=list("aabb")).state_dict()
    ty.Loader(numbers(4), 2, "random", group_by=np.array([7, 7, 3, 3])).load_state_dict(state)
    with pytest.raises(ty.MismatchError, match="group_by="):
        ty.Loader(numbers(4), 2, "random", group_by=list("abab")).load_state_dict(state)
