import json
from collections import defaultdict
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensoryard as ty
from tests.loader.test_state import ids
from tests.samples import images, numbers, picture, same, table_of
from tests.text.support import documents, lognormal

LENGTHS = {"a": 7, "b": 1, "c": 20, "d": 12}
TABLES = {
    name: table_of({"x": ty.Array("int64")}, [100 * number + np.arange(length)])
    for number, (name, length) in enumerate(LENGTHS.items())
}


def mixture(size=None, **weights):
    return ty.mix({name: (TABLES[name], weight) for name, weight in weights.items()}, size)


def loaders(data, batch_size=4, ranks=1, order="random", **options):
    return [
        ty.Loader(data, batch_size, order, rank=r, world_size=ranks, workers=0, **options)
        for r in range(ranks)
    ]


def endless(data, ranks):
    """Each global batch's real samples as (name, id), epoch after epoch."""
    while True:
        for batches in zip(*ranks, strict=True):
            yield [
                (data.names[source], record_id)
                for batch in batches
                for source, record_id in zip(
                    batch.source[batch.valid].tolist(), batch.ids[batch.valid].tolist()
                )
            ]


def steps(data, ranks, count):
    return list(islice(endless(data, ranks), count))


weights = st.lists(st.sampled_from([0, 1e-3, 0.3, 0.7, 1, 5]), min_size=1, max_size=9).filter(any)


@given(weights)
def test_every_stretch_has_the_shares_of_the_weights(weights):
    data = ty.mix({str(number): (TABLES["a"], weight) for number, weight in enumerate(weights)}, size=500)
    (loader,) = loaders(data, 500)
    sources = torch.cat([batch.source for _ in range(2) for batch in loader]).numpy()
    for number, weight in enumerate(weights):
        lead = np.cumsum([0, *((sources == number) - weight / sum(weights))])
        assert np.ptp(lead) < len(weights)
        assert weight or number not in sources


job = st.fixed_dictionaries(
    {
        "weights": st.dictionaries(st.sampled_from(list(LENGTHS)), st.sampled_from([0, 0.1, 1, 3])).filter(
            lambda weights: any(weights.values())
        ),
        "size": st.integers(9, 50),
        "batch_size": st.integers(1, 3),
        "ranks": st.integers(1, 3),
        "drop_last": st.booleans(),
        "steps": st.integers(0, 14),
    }
)


@settings(max_examples=25)
@given(st.lists(job, min_size=2, max_size=6), st.sampled_from(["sequential", "random"]))
def test_through_any_resumes_each_source_goes_on_where_it_stood(jobs, order):
    state, seen = None, defaultdict(list)
    for job in jobs:
        data = mixture(job["size"], **job["weights"])
        ranks = loaders(data, job["batch_size"], job["ranks"], order, drop_last=job["drop_last"], pad=True)
        for loader in ranks if state else ():
            loader.load_state_dict(state)
        for batch in steps(data, ranks, job["steps"]):
            for name, record_id in batch:
                seen[name].append(record_id)
        state = json.loads(json.dumps(ranks[0].state_dict()))
        assert all(loader.state_dict() == state for loader in ranks)
    for name, taken in seen.items():
        (alone,) = loaders(mixture(len(taken), **{name: 1}), len(taken), order=order)
        assert taken == ids(alone)
        passes = [taken[at : at + LENGTHS[name]] for at in range(0, len(taken), LENGTHS[name])]
        assert all(len(set(each)) == len(each) for each in passes)
        assert {entry[0]: entry[2] for entry in state["sources"]}[name] == len(taken)


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_resume_on_other_ranks_gives_the_batches_of_an_unbroken_run(drop_last):
    data = mixture(a=1, c=2.5, d=0.4)
    unbroken = steps(data, loaders(data, 6, drop_last=drop_last), 20)
    for stop in 3, 6, 7, 9:
        before, after = loaders(data, 3, 2, drop_last=drop_last), loaders(data, 2, 3, drop_last=drop_last)
        first = steps(data, before, stop)
        for loader in after:
            loader.load_state_dict(before[0].state_dict())
        assert first + steps(data, after, 20 - stop) == unbroken
    (jumping,) = loaders(data, 6, drop_last=drop_last)
    jumping.set_epoch(2)
    jumping.load_state_dict(jumping.state_dict())
    assert steps(data, [jumping], 2) == unbroken[2 * len(jumping) :][:2]


@pytest.mark.parametrize("epoch_of", [None, lambda n: n, lambda n: 0, lambda n: 3 * n])
@pytest.mark.parametrize("keeps_iterators", [False, True])
def test_an_epoch_that_is_left_early_loses_nothing(epoch_of, keeps_iterators):
    (loader,), seen, kept = loaders(ty.mix({"a": (numbers(40), 1)}), order="sequential"), [], []
    for number in range(5):
        if epoch_of:
            loader.set_epoch(epoch_of(number))
        kept = [*kept, iter(loader)] if keeps_iterators else [iter(loader)]
        seen += ids(islice(kept[-1], 2))
    assert seen == list(range(40))


def test_epochs_of_one_step_a_skip_and_a_rewind():
    (loader,), seen = loaders(ty.mix({"a": (numbers(40), 1)}, size=12), order="sequential"), []
    for epoch in range(3):
        loader.set_epoch(epoch)
        seen += ids(islice(loader, 1))
    assert seen == list(range(12))
    loader.set_epoch(3)
    loader.skip(1)
    assert ids(loader) == list(range(16, 24))
    loader.set_epoch(3)
    assert ids(loader) == list(range(12, 24))


@pytest.mark.parametrize("peeks", [False, True])
@pytest.mark.parametrize("move", [lambda loader: loader.set_epoch(2), lambda loader: loader.skip(1)])
def test_a_start_beyond_0_needs_a_state(move, peeks):
    (loader,) = loaders(mixture(20, a=1, c=1))
    if peeks:
        next(iter(loader))
    move(loader)
    with pytest.raises(ValueError, match="only a state knows.*load_state_dict"):
        next(iter(loader))


def test_two_iterators_cannot_take_turns():
    (loader,) = loaders(mixture(20, a=1, c=1))
    with pytest.raises(RuntimeError, match="two iterators of one mixture"):
        list(zip(loader, loader))


def test_a_checkpoint_restores_into_a_mixture_of_other_sources(tmp_path):
    data = mixture(a=1, c=1)
    (before,), (after,) = (
        loaders(data, order="sequential"),
        loaders(mixture(d=1, c=1, b=0), order="sequential"),
    )
    steps(data, [before], 2)
    ty.save({"loader": before}, tmp_path)
    ty.load(tmp_path, into={"loader": after})
    assert next(iter(after))["x"].tolist() == [300, 204, 301, 205]


def test_each_pass_has_a_new_shuffle_and_each_sample_its_own_draws():
    (loader,) = loaders(mixture(60, c=1), 20, map=lambda record, rng: {"draw": rng.random()})
    batches = list(loader)
    assert len({tuple(batch.ids.tolist()) for batch in batches}) == 3
    assert len(torch.cat([batch["draw"] for batch in batches]).unique()) == 60


def test_a_light_source_is_not_starved_by_resumes():
    state, seen = None, []
    for number in range(30):
        data = mixture(c=0.97 + number * 1e-5, a=0.03)
        (loader,) = loaders(data, 5)
        if state:
            loader.load_state_dict(state)
        seen += steps(data, [loader], 1)[0]
        state = loader.state_dict()
    assert [name for name, _ in seen].count("a") in (4, 5)


@pytest.mark.parametrize("method", ["cut", "best_fit"])
def test_a_batch_holds_what_its_sources_and_ids_name(method, tmp_path):
    tables = [documents(lognormal(30, 6, seed=n), tmp_path / str(n), first=1000 * n) for n in range(4)]
    views = [ty.sequences(table, 8, method=method, eos=0) for table in tables]
    views += [views[0].select([4, 2]), ty.sequences(documents([40], dtype="uint8"), 8)]
    for batch in ty.Loader(ty.mix({f"s{n}": (view, n + 1) for n, view in enumerate(views)}), 16, "random"):
        records = [views[source][record_id] for source, record_id in zip(batch.source, batch.ids)]
        assert same(dict(batch), {**torch.utils.data.default_collate(records), "use_cache": False})


def test_worker_processes_give_the_same_batches():
    data = ty.mix({str(n): (ty.sequences(documents([n, 20, 3]), 8), n) for n in (1, 2)})
    threads, processes = (list(ty.Loader(data, 3, "random", processes=count)) for count in (0, 1))
    assert same(list(map(dict, processes)), list(map(dict, threads)))
    assert same([batch.source for batch in processes], [batch.source for batch in threads])


def test_sources_may_differ_in_the_size_of_their_images(tmp_path):
    small = images([picture(8, 8)], size=(8, 8), encode="raw")
    images([picture(16, 12)], tmp_path, size=(16, 12), encode="png")
    data = ty.mix({"small": (small, 1), "large": (tmp_path, 1)})
    (batch,) = ty.Loader(data, 2)
    assert same(batch["image"], [small[0]["image"], ty.open(tmp_path)[0]["image"]])
    (batch,) = ty.Loader(data, 2, transforms={"image": [ty.Resize((4, 4))]})
    assert batch["image"].shape == (2, 3, 4, 4)


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ({"a": (TABLES["a"], -1)}, "weight of source 'a'.*-1"),
        ({"a": (TABLES["a"], float("nan"))}, "weight of source 'a'.*nan"),
        ({"a": (TABLES["a"], "0.5")}, "weight of source 'a'"),
        ({"a": (TABLES["a"], 0), "b": (TABLES["b"], 0)}, "'a', 'b'.*all zero"),
        ({"a": (TABLES["a"], 1), "none": (numbers(0), 1)}, "'none' is empty"),
        ({"a": (TABLES["a"], 1), "text": (documents([1]), 1)}, "sources 'a' and 'text'.*field 'x'"),
        ({"a": TABLES["a"]}, "'a' must be a pair"),
        ({0: (TABLES["a"], 1)}, "name must be a string"),
        ({}, "must be a dict"),
    ],
)
def test_bad_sources_are_named(sources, message):
    with pytest.raises(ValueError, match=message):
        ty.mix(sources)


def test_what_a_mixture_cannot_resume_is_refused():
    state = loaders(mixture(a=1))[0].state_dict()
    with pytest.raises(ty.MismatchError, match="source 'a' has changed"):
        loaders(ty.mix({"a": (numbers(7).select(slice(None, None, -1)), 1)}))[0].load_state_dict(state)
    with pytest.raises(ty.MismatchError, match="seed"):
        loaders(mixture(a=1), seed=1)[0].load_state_dict(state)
    with pytest.raises(ty.MismatchError):
        loaders(TABLES["a"])[0].load_state_dict(state)
    with pytest.raises(ty.MismatchError):
        loaders(mixture(a=1))[0].load_state_dict(loaders(TABLES["a"])[0].state_dict())
    with pytest.raises(ValueError, match="order must be one of"):
        loaders(mixture(a=1), order="shuffled")


def test_version_1_of_the_order_and_the_state():
    """Saved states depend on these. A change needs a new MIXTURE_VERSION, beside this one."""
    data = mixture(a=0.5, c=0.3, d=0.2)
    (loader,) = loaders(data, 16, seed=3)
    first = [3, 211, 2, 308, 4, 218, 5, 307, 6, 208, 1, 213, 0, 305, 3, 207]
    assert next(iter(loader))["x"].tolist() == first
    state = {
        "version": 1,
        "mixture": 1,
        "order": "random",
        "seed": 3,
        "epoch": 0,
        "segments": [[16, 1]],
        "drawn": 16,
        "sources": [
            ["a", "7:3d18c0c3609ecbb9", 8],
            ["c", "20:808bde952012d37b", 5],
            ["d", "12:d53021a8462ecd33", 3],
        ],
    }
    assert loader.state_dict() == state
    (loader,) = loaders(mixture(d=2, b=1, a=4), 8, seed=3)
    loader.load_state_dict(state)
    assert next(iter(loader))["x"].tolist() == [6, 100, 4, 301]
    loader.load_state_dict(state)
    loader.skip(1 + (10**12 - 1) * len(loader))
    assert list(loader) == [] and loader.epoch == 10**12
    assert next(iter(loader))["x"].tolist() == [6, 0, 303, 2, 100, 5, 305, 4]


def test_a_source_under_another_name_is_refused():
    (before,), (after,) = loaders(mixture(a=1, c=1)), loaders(ty.mix({"A": (TABLES["a"], 1)}))
    next(iter(before))
    with pytest.raises(
        ty.MismatchError, match="'A' has the records that the state knows as 'a'.*weight of 0"
    ):
        after.load_state_dict(before.state_dict())
    (afresh,) = loaders(ty.mix({"A": (TABLES["a"], 1), "a": (TABLES["a"], 0)}), order="random")
    afresh.load_state_dict(before.state_dict())
    assert next(iter(afresh)).source.tolist() == [0] * 4
