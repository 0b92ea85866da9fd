"""Peeks, skips, and what frameworks do to a loader."""

import copy
import pickle
import sys
from contextlib import suppress
from itertools import chain, count, islice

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


@pytest.mark.parametrize("steps", [0, 1, 2])
@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_one_peek_before_the_loop_costs_nothing(steps, is_kept, sets_epoch):
    loader, seen = shuffling(), []
    if steps:
        loader.load_state_dict(state_after(steps))
    peeking = iter(loader)
    next(peeking)
    if not is_kept:
        del peeking
    while loader.epoch < 2:
        if sets_epoch:
            loader.set_epoch(loader.epoch)
        seen += ids(loader)
    assert seen == [*chain(*epochs(2))][4 * steps :]


@pytest.mark.parametrize("peeks", [2, 3])
def test_a_loop_refuses_to_lose_a_resumed_epoch_to_further_peeks(peeks):
    loader = shuffling()
    loader.load_state_dict(state_after(1))
    for _ in range(peeks):
        next(iter(loader))
    with pytest.raises(RuntimeError, match="resumed in epoch 0, more than one peek.*set_epoch"):
        list(loader)
    loader.set_epoch(0)
    assert ids(loader) == epochs(1)[0][4:]


def test_choosing_another_epoch_forgets_the_loaded_position():
    """The adapters for frameworks rely on this to serve a whole epoch."""
    loader = shuffling()
    loader.load_state_dict(state_after(1))
    loader.set_epoch(1), loader.set_epoch(0)
    assert ids(loader) == epochs(1)[0]


def test_a_peek_after_each_set_epoch_costs_nothing():
    loader = shuffling()
    for epoch, expected in enumerate(epochs(3)):
        loader.set_epoch(epoch)
        next(iter(loader))
        assert (ids(loader), loader.epoch) == (expected, epoch + 1)


def test_a_loop_of_peeks_gets_new_batches():
    for is_beside_a_loop in False, True:
        loader = shuffling()
        batches = iter(loader)
        ids(islice(batches, 2 * is_beside_a_loop))
        assert len({tuple(next(iter(loader)).ids.tolist()) for _ in range(5)}) >= 4


def test_a_peek_does_not_take_the_epoch_of_an_iterator_that_waits():
    loader = shuffling()
    for epoch in 0, 2:
        loader.set_epoch(epoch)
        batches = iter(loader)
        next(iter(loader))
        assert ids(batches) == epochs(3)[epoch]


def test_an_idle_iterator_moves_nothing():
    loader, idle = shuffling(), []
    for step, _ in enumerate(loader, 1):
        idle.append(iter(loader))
        assert (loader.state_dict(), loader.epoch) == (state_after(step), 0)
    assert ids(loader) == epochs(2)[1]


def test_the_state_is_right_wherever_an_interrupt_comes():
    def interrupted(loader, line):
        def trace(frame, event, _):
            if not frame.f_code.co_filename.endswith(("_iterator.py", "_progress.py")):
                return None
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return trace

        seen, lines, batches = [], count(), iter(loader)
        with suppress(KeyboardInterrupt):
            sys.settrace(trace)
            try:
                for batch in islice(batches, 2):
                    seen.append(batch)
            finally:
                sys.settrace(None)
        return len(seen)

    states = [state_after(steps) for steps in range(3)]
    for line in count():
        loader = shuffling(workers=0)
        steps = interrupted(loader, line)
        assert loader.state_dict() == states[steps]
        if steps == 2:
            break
    assert line > 20


def test_a_peek_in_a_resumed_epoch_changes_nothing():
    loader = shuffling()
    loader.load_state_dict(state_after(1))
    assert [len(next(iter(loader)).ids) for _ in loader] == [4, 4]


@pytest.mark.parametrize("by_sampler", [False, True])
@pytest.mark.parametrize("looks", [[1], [1, 1, 1], [2]])
def test_set_epoch_leads_back_to_the_loaded_position(by_sampler, looks):
    loader, unbroken = shuffling(numbers(20)), ids(shuffling(numbers(20)))
    ids(islice(loader, 2))
    loader.load_state_dict(loader.state_dict())
    for steps in looks:
        ids(islice(loader, steps))
    for expected in unbroken[8:], unbroken:
        (loader.sampler if by_sampler else loader).set_epoch(0)
        assert ids(loader) == expected


def test_iterators_take_their_epochs_as_they_begin():
    loader, expected = shuffling(), epochs(8)
    first, second = iter(loader), iter(loader)
    assert [ids(first), ids(iter(loader)), ids(second)] == expected[:3]
    assert list(map(ids, zip(*zip(loader, loader)))) == expected[3:5]
    loader.set_epoch(7)
    first = iter(loader)
    loader.set_epoch(0)
    assert [ids(loader), ids(first)] == [expected[0], expected[7]]


def test_two_endless_loops_over_one_loader_get_different_epochs():
    def endless(loader):
        while True:
            yield from loader

    loader, (first, second) = shuffling(), epochs(2)
    pairs = list(islice(zip(endless(loader), endless(loader)), 3))
    assert list(map(ids, zip(*pairs))) == [first, first[:4] + second[:8]]


@pytest.mark.parametrize("order", ["sequential", "random", "quasi_random"])
@pytest.mark.parametrize("drop_last", [False, True])
def test_skipping_equals_taking(order, drop_last):
    def make():
        return ty.Loader(numbers(23), 2, order, drop_last=drop_last, rank=1, world_size=3, workers=0)

    unbroken = make()
    steps = [(ids([batch]), unbroken.state_dict()) for _ in range(3) for batch in unbroken]
    for taken in range(1, len(steps) - 1):
        loader = make()
        loader.skip(taken // 2), loader.skip(taken - taken // 2)
        loader.set_epoch(loader.epoch)
        rest = [(ids([batch]), loader.state_dict()) for _ in range(loader.epoch, 3) for batch in loader]
        assert rest == steps[taken:]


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
    *_, batch = ty.Loader(numbers(3), 1, id_columns=True, pad=True, rank=1, world_size=2)
    rebuilt = type(batch)(dict(batch)).to("cpu")
    assert list(rebuilt) == ["x", "ids", "valid"]
    assert (rebuilt.ids.tolist(), rebuilt.valid.tolist()) == ([0], [False])
    (batch,) = ty.Loader(numbers(1), 1)
    with pytest.raises(AttributeError, match="id_columns=True"):
        _ = type(batch)(dict(batch)).valid
    assert not hasattr(batch, "source")
    with pytest.raises(ValueError, match="adds 'ids'"):
        next(iter(ty.Loader(numbers(1), 1, id_columns=True, map=lambda record, rng: {"ids": 0})))


def test_an_empty_local_world_size_counts_as_one(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "")
    assert ids(shuffling()) == epochs(1)[0]
