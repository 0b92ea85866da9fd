"""Peeks, skips, and what frameworks do to a loader."""

import copy
import pickle
import warnings
from itertools import islice

import pytest
import torch

import tensoryard as ty
from tests.loader.test_state import epochs, ids, shuffling, state_after
from tests.samples import numbers

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("peek_at", [0, 1, 2])
def test_a_peek_inside_the_loop_changes_nothing(peek_at):
    loader, seen = shuffling(), []
    for step, batch in enumerate(loader):
        seen += ids([batch])
        if step == peek_at:
            next(iter(loader))
        assert (loader.state_dict(), loader.epoch) == (state_after(step + 1), 0)
    assert [seen, ids(loader)] == epochs(2)


def test_the_state_follows_the_iterator_that_last_handed_out_a_batch():
    loader = shuffling()
    first, second = iter(loader), iter(loader)
    next(second), next(second), next(first)
    assert (loader.state_dict(), loader.epoch) == (state_after(1), 0)
    ids(second)
    assert (loader.state_dict()["epoch"], loader.epoch) == (2, 2)


def test_a_peek_in_a_resumed_epoch_does_not_warn():
    loader = shuffling()
    loader.load_state_dict(state_after(1))
    assert [len(next(iter(loader)).ids) for _ in loader] == [4, 4]


@pytest.mark.parametrize("by_sampler", [False, True])
def test_leaving_a_resumed_epoch_warns_unless_another_is_chosen(by_sampler):
    def after_leaving(epoch):
        loader = shuffling()
        loader.load_state_dict(state_after(1))
        next(iter(loader))
        (loader.sampler if by_sampler else loader).set_epoch(epoch)
        return ids(loader)

    assert after_leaving(1) == epochs(2)[1]
    with pytest.warns(UserWarning, match="resumed epoch 0 was dropped"):
        assert after_leaving(0) == epochs(1)[0]


def test_iterators_made_in_advance_get_an_epoch_each():
    loader = shuffling()
    first, second = iter(loader), iter(loader)
    assert [ids(first), ids(iter(loader)), ids(second)] == [epochs(3)[n] for n in (0, 2, 1)]


@pytest.mark.parametrize("order", ["sequential", "random", "quasi_random"])
@pytest.mark.parametrize("drop_last", [False, True])
def test_skipping_equals_taking(order, drop_last):
    def make():
        return ty.Loader(numbers(23), 2, order, drop_last=drop_last, rank=1, world_size=3, workers=0)

    unbroken = make()
    steps = [(ids([batch]), unbroken.state_dict()) for _ in range(3) for batch in unbroken]
    for count in range(1, len(steps) - 1):
        loader = make()
        loader.skip(count // 2), loader.skip(count - count // 2)
        loader.set_epoch(loader.epoch)
        rest = [(ids([batch]), loader.state_dict()) for _ in range(loader.epoch, 3) for batch in loader]
        assert rest == steps[count:]


def test_a_skip_adds_to_a_resume_and_survives_set_epoch():
    loader = shuffling()
    loader.load_state_dict(state_after(1))
    loader.skip(1)
    assert (loader.state_dict(), ids(loader)) == (state_after(2), epochs(1)[0][8:])
    loader.skip(1), loader.set_epoch(3)
    assert ids(loader) == epochs(4)[3][4:]
    loader.skip(3 * 10**15 + 1)
    assert loader.epoch == 10**15 + 4
    with pytest.raises(ValueError, match="steps must be an integer from 0 up"):
        loader.skip(-1)


@pytest.mark.parametrize("iterate_again", [False, True])
@pytest.mark.parametrize(("resumed_steps", "epoch", "skipped"), [(0, 2, 0), (2, 0, 8), (2, 1, 0)])
def test_the_sampler_moves_an_iterator_that_has_not_begun(resumed_steps, epoch, skipped, iterate_again):
    loader = shuffling()
    loader.load_state_dict(state_after(resumed_steps))
    batches = iter(loader)
    loader.sampler.set_epoch(epoch)
    expected = epochs(4)[epoch][skipped:]
    assert (list(loader.sampler), len(loader.sampler)) == (expected, len(expected))
    assert ids(iter(loader) if iterate_again else batches) == expected
    del batches
    assert ids(loader) == epochs(4)[epoch + 1]


@pytest.mark.parametrize(("drop_last", "left"), [(False, [11, 7, 3, 0]), (True, [8, 4, 0])])
def test_an_iterator_tells_what_is_left(drop_last, left):
    batches = iter(ty.Loader(numbers(11), 2, drop_last=drop_last, rank=0, world_size=2))
    seen = [(batches.steps_left, batches.samples_left)]
    seen += [(batches.steps_left, batches.samples_left) for _ in batches]
    assert seen == list(zip(reversed(range(len(left))), left))


def test_only_transforms_may_be_assigned():
    loader = ty.Loader(numbers(4), 2, fields=iter(["x"]))
    running = iter(loader)
    loader.transforms = {"x": [torch.neg]}
    assert [batch["x"].tolist() for batch in running] == [[0, 1], [2, 3]]
    with pytest.raises(ValueError, match="'y'"):
        loader.transforms = {"y": []}
    assert [batch["x"].tolist() for batch in loader] == [[0, -1], [-2, -3]]
    for name in "batch_size", "order", "map", "indices", "batch_transforms":
        with pytest.raises(AttributeError, match=f"{name} cannot be changed"):
            setattr(loader, name, 1)


def test_a_loader_can_be_copied_and_pickled():
    loader = shuffling()
    ids(loader)
    for other in copy.deepcopy(loader), pickle.loads(pickle.dumps(loader)):
        assert ids(other) == epochs(2)[1]


def test_id_columns_survive_a_rebuilt_batch():
    *_, batch = ty.Loader(numbers(3), 1, id_columns=True, rank=1, world_size=2)
    rebuilt = type(batch)(dict(batch)).to("cpu")
    assert list(rebuilt) == ["x", "ids", "valid"]
    assert (rebuilt.ids.tolist(), rebuilt.valid.tolist()) == ([0], [False])
    (batch,) = ty.Loader(numbers(1), 1)
    with pytest.raises(AttributeError, match="id_columns=True"):
        _ = type(batch)(dict(batch)).valid
    assert not hasattr(batch, "source")
    with pytest.raises(ValueError, match="adds 'ids'"):
        next(iter(ty.Loader(numbers(1), 1, id_columns=True, map=lambda record, rng: {"ids": 0})))


def test_a_loader_made_before_the_process_group_warns(monkeypatch):
    unaware, alone = shuffling(), shuffling(world_size=1)
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    monkeypatch.setattr("torch.distributed.get_world_size", lambda: 2)
    with pytest.warns(UserWarning, match="before the process group"):
        iter(unaware)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        list(islice(alone, 1))


def test_an_empty_local_world_size_counts_as_one(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "")
    assert ids(shuffling()) == epochs(1)[0]
