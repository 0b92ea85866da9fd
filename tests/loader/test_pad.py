"""The last steps of an epoch in sequential order."""

import json
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensoryard as ty
from tests.samples import images, numbers, picture


def steps_of(data, ranks, batch_size, state=None, count=None, **options):
    """Each step's batches of `x`, rank by rank, and the state after them."""
    options = {"workers": 0, **options}
    loaders = [ty.Loader(data, batch_size, rank=r, world_size=ranks, **options) for r in range(ranks)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    batches = zip(*(list(islice(loader, count)) for loader in loaders), strict=True)
    return [[batch["x"].tolist() for batch in step] for step in batches], loaders[0].state_dict()


def flat(steps):
    return [x for step in steps for batch in step for x in batch]


@pytest.mark.parametrize(
    ("batch_size", "sizes"),
    [(4, [[4, 4], [2, 1]]), (5, [[5, 4], [1, 1]]), (64, [[6, 5]]), (2**40, [[6, 5]])],
)
def test_an_evaluation_counts_each_sample_once(batch_size, sizes):
    steps, _ = steps_of(numbers(11), 2, batch_size)
    assert [list(map(len, step)) for step in steps] == sizes and flat(steps) == list(range(11))


@given(st.integers(0, 150), st.integers(1, 5), st.integers(1, 5), st.booleans())
def test_ranks_take_equal_steps_or_the_loader_refuses(size, ranks, batch_size, as_mixture):
    data = ty.mix({"a": (numbers(size), 1)}) if size and as_mixture else numbers(size)
    steps_needed = -(-size // (ranks * batch_size))
    if steps_needed * ranks > size:
        with pytest.raises(ValueError, match=f"{ranks} ranks cannot share {size} samples.*pad=True"):
            steps_of(data, ranks, batch_size)
        return
    steps, _ = steps_of(data, ranks, batch_size)
    assert len(steps) == steps_needed and flat(steps) == list(range(size))
    assert all(1 <= len(batch) <= batch_size for step in steps for batch in step)


@pytest.mark.parametrize("as_mixture", [False, True])
def test_a_resume_between_the_short_steps_is_exact(as_mixture):
    data = ty.mix({"a": (numbers(19), 1)}) if as_mixture else numbers(19)
    unbroken, _ = steps_of(data, 3, 3)
    for count in 1, 2:
        before, state = steps_of(data, 3, 3, count=count)
        assert before + steps_of(data, 3, 3, state)[0] == unbroken
        assert flat(before + steps_of(data, 2, 4, state)[0]) == list(range(19))
    assert (state["version"], state["segments"]) == (1, [[9, 1], [7, 1]])  # A stored form.
    with pytest.raises(ValueError, match="4 ranks cannot share 3 samples.*pad=True"):
        steps_of(data, 4, 2, state)
    assert flat(steps_of(data, 4, 2, state, pad=True)[0]) == [16, 17, 18, 0]


@pytest.mark.parametrize("options", [{}, {"processes": 1}, {"read_ahead": 0}])
def test_short_steps_of_images_hold_their_own_pixels(options, location):
    table = images([picture(8, 8, seed) for seed in range(41)], location, encode="png")
    loader = ty.Loader(table, 4, transforms={"image": [ty.CenterCrop(8)]}, rank=1, world_size=2, **options)
    batches = list(loader)
    assert [batch.ids.tolist() for batch in batches[-2:]] == [[36, 37, 38], [40]]
    for batch in batches:
        assert batch.valid.all() and len(batch["image"]) == len(batch.ids)
        assert all(image.equal(table[i]["image"]) for i, image in zip(batch.ids.tolist(), batch["image"]))


def test_random_orders_pad_and_so_does_pad():
    assert flat(steps_of(numbers(11), 2, 4, pad=True)[0]) == [*range(11), 0]
    assert len(flat(steps_of(numbers(11), 2, 4, order="random")[0])) == 12
    with pytest.raises(ValueError, match='pad=False needs order="sequential"'):
        ty.Loader(numbers(11), 4, "random", pad=False)


@pytest.mark.parametrize(
    "options", [{}, {"order": "quasi_random"}, {"order": "random", "bucket_by": range(10), "repeats": 2}]
)
def test_a_huge_batch_size_takes_no_memory(options, location):
    table = numbers(10, location)
    (huge,), (large,) = (ty.Loader(table, size, **options) for size in (2**40, 100))
    assert len(huge.ids) == 10 and huge.ids.equal(large.ids)
    assert list(ty.Loader(table, 2**70, drop_last=True, **options)) == []
