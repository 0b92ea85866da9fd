"""Random programs on a loader and on a plain model of its position."""

import copy
import random
from dataclasses import dataclass

import pytest

import tensoryard as ty
from tests.samples import numbers

STEPS = 4


@dataclass
class Model:
    """A position is (epoch, step). `start` is where the next loop would begin, before `skipped` steps."""

    start: tuple = (0, 0)
    skipped: int = 0
    loaded: tuple | None = None
    state: tuple = (0, 0)
    is_chosen: bool = True
    is_new: bool = True
    before_peek: "Model | None" = None

    def next_position(self):
        step = self.start[1] + self.skipped
        epochs = max(step - 1, 0) // STEPS
        return self.start[0] + epochs, step - epochs * STEPS

    def take_back_peek(self):
        if self.before_peek is not None:
            self.start, self.skipped = self.before_peek.start, self.before_peek.skipped
            self.loaded, self.is_new = self.before_peek.loaded, self.before_peek.is_new

    def reach(self, epoch, step):
        self.state = (epoch + 1, 0) if step == STEPS else (epoch, step)

    def loop(self, calls):
        """The positions that a loop gets from so many calls of `next`."""
        self.take_back_peek()
        before, (epoch, first) = copy.copy(self), self.next_position()
        served = [(epoch, step) for step in range(first, min(first + calls, STEPS))]
        self.before_peek = before if self.is_chosen and calls == len(served) == 1 else None
        self.start, self.skipped, self.is_chosen, self.is_new = (epoch + 1, 0), 0, False, False
        self.reach(epoch, first + len(served))
        if first + len(served) == STEPS:
            self.loaded = None
        return served

    def set_epoch(self, epoch):
        if self.before_peek is not None:
            later = epoch - self.before_peek.next_position()[0]
            if later < 1 or (later > 1 and self.before_peek.is_new):
                self.take_back_peek()
        if self.loaded is not None and self.loaded[0] != epoch:
            self.loaded = None
        if self.start[1] == self.skipped == 0 or self.next_position()[0] != epoch:
            if self.next_position()[0] != self.start[0]:
                self.skipped = 0
            self.start = self.loaded or (epoch, 0)
        self.chosen()

    def skip(self, steps):
        self.take_back_peek()
        self.skipped += steps
        self.chosen()

    def chosen(self):
        self.reach(*self.next_position())
        self.is_chosen, self.before_peek = True, None


def make():
    return ty.Loader(numbers(2 * STEPS), 2, "random", workers=0)


@pytest.fixture(scope="module")
def batch_at():
    loader = make()
    return {(epoch, step): batch.ids.tolist() for epoch in range(60) for step, batch in enumerate(loader)}


def position_of(loader):
    state = loader.state_dict()
    return state["epoch"], sum(steps for _, steps in state["segments"])


def run_loop(loader, calls, rng, kept):
    """Within the loop, other iterators are made and peeked at, which must change nothing."""
    batches, seen = iter(loader), []
    for _, batch in zip(range(calls), batches):
        seen.append(batch.ids.tolist())
        position = position_of(loader)
        if rng.random() < 0.2:
            kept.append(iter(loader))
        if rng.random() < 0.2 and calls > 1:
            kept.append(iter(loader))
            next(kept[-1], None)
        assert position_of(loader) == position
    return seen


@pytest.mark.parametrize("seed", range(150))
def test_the_position_follows_the_model(seed, batch_at):
    rng, loader, model, states, kept = random.Random(seed), make(), Model(), [], []
    for _ in range(14):
        action = rng.choice(["peek", "peek", "loop", "idle", "set_epoch", "set_epoch", "skip", "load"])
        if action in ("peek", "loop"):
            calls = 1 if action == "peek" else rng.randint(2, STEPS + 1)
            if calls > 1 and loader._tracker.upcoming().abandoned_epoch is not None:  # It would be refused.
                continue
            assert run_loop(loader, calls, rng, kept) == [batch_at[each] for each in model.loop(calls)]
        elif action == "idle":
            kept.append(iter(loader))
        elif action == "set_epoch":
            epoch = max(0, model.state[0] + rng.choice([-1, 0, 0, 1, 2]))
            loader.set_epoch(epoch), model.set_epoch(epoch)
        elif action == "skip":
            steps = rng.choice([1, 2, STEPS + 1])
            loader.skip(steps), model.skip(steps)
        elif states:
            state, position = rng.choice(states)
            loader.load_state_dict(state)
            model = Model(start=position, loaded=position, state=position, is_new=False)
        assert position_of(loader) == model.state
        states.append((loader.state_dict(), model.state))


@pytest.mark.parametrize("seed", range(60))
def test_a_mixture_hands_out_one_unbroken_stream(seed):
    def make():
        return ty.Loader(ty.mix({"a": (numbers(1000), 1)}, size=2 * STEPS), 2, workers=0)

    rng, loader, kept, stream = random.Random(seed), make(), [], []
    for _ in range(12):
        epoch = loader.state_dict()["epoch"]
        if rng.random() < 0.3:
            state, loader = loader.state_dict(), make()
            loader.load_state_dict(state)
            if rng.random() < 0.5:
                next(iter(loader))
                loader.set_epoch(epoch)
        if stream and rng.random() < 0.5:
            loader.set_epoch(epoch + rng.randint(0, 2))
            if rng.random() < 0.5:
                next(iter(loader))
        stream += [
            record for batch in run_loop(loader, rng.randint(2, STEPS + 1), rng, kept) for record in batch
        ]
    assert stream == list(range(len(stream)))
