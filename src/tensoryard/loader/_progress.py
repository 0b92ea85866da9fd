"""Where a loader stands. Only batches that were handed out move it, whichever of its iterators are alive.

| State | A new iterator serves | Its first batch leads to | The loop's next batch, or its end, leads to |
|---|---|---|---|
| CHOSEN | The choice | PEEKED | QUEUED |
| QUEUED | The choice | PEEKED | QUEUED |
| PEEKED | The choice, again | RUNNING | RUNNING |
| RUNNING | The next epoch | RUNNING | RUNNING |

Making or loading the loader, `set_epoch` and `skip` lead to CHOSEN. Making or dropping an iterator changes
nothing. While the loop is open, another iterator's first batch is a side peek: it is not counted, unless it
was chosen or a second one follows.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from tensoryard.loader.orders import Epoch, Order, Share


class State(Enum):
    CHOSEN = auto()  # The next iterator's start has been chosen.
    QUEUED = auto()  # So it has, but the loop has gone on since.
    PEEKED = auto()  # One batch was taken from that start, and may have been a peek.
    RUNNING = auto()


class Phase(Enum):
    """Of one iterator."""

    OPEN = auto()
    LEFT = auto()  # It was closed or dropped, or has failed.
    FINISHED = auto()  # It has raised StopIteration.


@dataclass(eq=False)
class Choice:
    """A start, and steps to skip from there."""

    start: Epoch
    skip: int = 0
    is_taken: bool = False  # By an iterator that has begun. So is one that the program did not make.


@dataclass(eq=False)
class Progress:
    """One iterator's count. It is kept apart, so that the loader need not keep the iterator alive."""

    order: Order
    start: Epoch
    share: Share  # The steps from `start` on.
    choice: Choice
    has_history: bool  # Whether it goes on from a state, or from batches that were handed out.
    interrupts: Progress | None = None  # The loop that was open when it began.
    abandoned_epoch: int | None = None  # A resumed epoch before it, of which only peeks were taken.
    steps: int = 0  # Handed out since `start`.
    phase: Phase = Phase.OPEN

    @property
    def has_begun(self) -> bool:
        return self.steps > 0 or self.phase is Phase.FINISHED

    @property
    def remaining(self) -> int:
        return self.share.steps - self.steps

    @property
    def position(self) -> Epoch:
        """Where a resume goes on."""
        if not self.remaining and (self.has_begun or self.start.taken >= max(self.order.size, 1)):
            return Epoch(self.start.number + 1)
        return self.share.after(self.start, self.steps)

    def serves_the_same(self, other: Progress) -> bool:
        if (self.start, self.share) != (other.start, other.share):
            return False
        return self.order.state(self.start) == other.order.state(other.start)


@dataclass(frozen=True)
class Standing:
    """A tracker's state and what belongs to it. An iterator keeps the one from when it was made."""

    state: State
    choice: Choice  # The latest.
    loop: Progress  # The last to be counted. After making or loading, one of no steps at that position.
    loaded: Epoch  # `set_epoch` of its epoch leads to this position.
    resets: int  # How often the iterators that have not begun were told to forget their choices.
    before_peek: Progress | None = None  # When PEEKED: the loop before this one.
    side_peek: Progress | None = None  # The latest, since the loop's last batch.


class _Source(NamedTuple):
    choice: Choice
    follows: Progress


class Tracker:
    def __init__(self, order: Order, whole_share: Share) -> None:
        self.whole_share = whole_share
        self.standing = self._standing_at(order, Epoch(0), has_history=False, resets=0)

    @property
    def current(self) -> Progress:
        """What the loader's state reports."""
        state, loop = self.standing.state, self.standing.loop
        if state is State.CHOSEN or (state is State.QUEUED and loop.phase is not Phase.OPEN):
            return self.upcoming()
        return loop

    def upcoming(self) -> Progress:
        """What the next iterator will serve."""
        return self.progress_for(self.standing)

    # What the program asks for.

    def load(self, order: Order, start: Epoch, has_history: bool = True) -> None:
        self.standing = self._standing_at(order, start, has_history, self.standing.resets + 1)

    def set_epoch(self, number: int) -> None:
        standing, loaded = self.standing, self._loaded()
        if loaded.number != number:
            loaded = Epoch(0)
        start = loaded if loaded.number == number else Epoch(number)
        if standing.state is State.RUNNING or self._was_an_only_step(number):
            self._choose(Choice(start), standing.loop, loaded)
            return
        earlier, follows = self._source(standing)
        reached = self._skipped(earlier).number
        if reached == number:
            self._choose(replace(earlier, is_taken=False) if earlier.is_taken else earlier, follows, loaded)
        elif reached == earlier.start.number:  # A skip within an epoch moves along.
            self._choose(Choice(start, earlier.skip), follows, loaded)
        else:
            self._choose(Choice(start), follows, loaded)

    def set_epoch_of_all(self, number: int) -> None:
        """As `set_epoch`, but also for the iterators that have not begun."""
        self.set_epoch(number)
        self.standing = replace(self.standing, resets=self.standing.resets + 1)

    def skip(self, steps: int) -> None:
        if steps:
            earlier, follows = self._source(self.standing)
            self._choose(Choice(earlier.start, earlier.skip + steps), follows, self._loaded())

    # What iterators ask and report.

    def progress_for(self, when_made: Standing) -> Progress:
        """What an iterator would serve if it began now."""
        standing = self.standing
        choice, follows = self._source(when_made if when_made.resets == standing.resets else standing)
        has_history = follows.has_history or follows.has_begun
        order = follows.order.continued(follows.position, choice.start) if has_history else follows.order
        start = self._skipped(choice)
        progress = Progress(order, start, self.whole_share.starting_at(start), choice, has_history)
        is_chosen = not choice.is_taken
        if not is_chosen and standing.loop.phase is Phase.OPEN:
            progress.interrupts = standing.loop
        if not is_chosen and standing.state is State.RUNNING:
            progress.abandoned_epoch = self._abandoned_by(follows)
        return progress

    def check_going_on(self, progress: Progress) -> None:
        """Raise if an iterator that has begun would lose or repeat samples with a further batch."""
        if progress.abandoned_epoch is not None:
            raise RuntimeError(
                f"after the loader was resumed in epoch {progress.abandoned_epoch}, more than one peek used "
                "up that epoch, and this loop would leave the rest of it out; call loader.set_epoch(epoch) "
                "before the loop, with the epoch from before the peeks"
            )
        if progress.order.is_stream and self._is_overtaken(progress):
            raise RuntimeError(
                "two iterators of one mixture take turns, and would repeat each other's samples; take both "
                "batches from one iterator, or make a second loader with another seed"
            )

    def must_begin_again(self, progress: Progress) -> bool:
        """Whether it took an open loop's first batch for a peek and repeated it, and that loop went on."""
        is_twin = progress.steps == 1 and progress.start == self.standing.loop.start
        return is_twin and self._is_overtaken(progress)

    def count_batch(self, progress: Progress) -> None:
        standing = self.standing
        if standing.loop is not progress or standing.state is not State.RUNNING or standing.side_peek:
            self.standing = self._after(progress, is_first_batch=not progress.steps)
        progress.steps += 1

    def uncount_batch(self, progress: Progress, standing: Standing, steps: int) -> None:
        """Go back to what held before `count_batch`, wherever that was interrupted."""
        self.standing, progress.steps = standing, steps
        if standing.state in (State.CHOSEN, State.QUEUED):
            standing.choice.is_taken = False

    def finish(self, progress: Progress) -> None:
        self.standing = self._after(progress, is_first_batch=False)
        progress.phase = Phase.FINISHED

    def _after(self, progress: Progress, is_first_batch: bool) -> Standing:
        """The table at the top of this file."""
        standing = self.standing
        is_waiting = standing.state in (State.CHOSEN, State.QUEUED)
        progress.choice.is_taken = True
        if is_waiting and progress.choice is not standing.choice:
            state = State.QUEUED
        elif is_waiting and is_first_batch:
            state = State.PEEKED
        else:
            state = State.RUNNING
        if is_first_batch and progress.interrupts is not None:
            state = standing.state if is_waiting else state
            return replace(standing, state=state, before_peek=None, side_peek=progress)
        if progress.interrupts is not None and progress.interrupts.phase is not Phase.OPEN:
            progress.interrupts = None  # Or each loop would keep all earlier ones alive.
        before_peek = standing.loop if state is State.PEEKED else None
        return Standing(state, standing.choice, progress, self._loaded(), standing.resets, before_peek)

    def _source(self, when_made: Standing) -> _Source:
        """What an iterator serves, and which loop it goes on from."""
        standing, choice = self.standing, when_made.choice
        if not choice.is_taken:
            return _Source(choice, standing.loop)
        # Of two iterators that were made together, as by zip, the first is no peek.
        follows_peek = when_made.state is State.PEEKED or standing.loop.phase is Phase.LEFT
        if standing.before_peek is not None and choice is standing.choice and follows_peek:
            return _Source(choice, standing.before_peek)
        is_open = standing.loop.phase is Phase.OPEN
        follows = standing.side_peek if standing.side_peek and is_open else standing.loop
        return _Source(Choice(Epoch(follows.start.number + 1), is_taken=True), follows)

    def _choose(self, choice: Choice, follows: Progress, loaded: Epoch) -> None:
        self._skipped(choice)  # So that an impossible skip raises now.
        self.standing = Standing(State.CHOSEN, choice, follows, loaded, self.standing.resets)

    def _standing_at(self, order: Order, start: Epoch, has_history: bool, resets: int) -> Standing:
        choice = Choice(start)
        loop = Progress(
            order, start, self.whole_share.starting_at(start), choice, has_history, phase=Phase.LEFT
        )
        return Standing(State.CHOSEN, choice, loop, start, resets)

    def _was_an_only_step(self, next_epoch: int) -> bool:
        """Whether choosing this epoch shows that the possible peek was a loop of one step."""
        loop = self.standing.loop
        if self.standing.state is not State.PEEKED:
            return False
        # A new loader that jumps further is being resumed without a state, which its order may refuse.
        return next_epoch > loop.start.number if loop.has_history else next_epoch == loop.start.number + 1

    def _is_overtaken(self, progress: Progress) -> bool:
        """Whether the loop that it interrupts has had a batch since its own last one."""
        return progress.interrupts is self.standing.loop and progress is not self.standing.side_peek

    def _abandoned_by(self, peek: Progress) -> int | None:
        if peek.steps != 1 or peek.order.is_stream:
            return None
        is_resumed = peek.start.taken and peek.start == self.standing.loaded
        return peek.start.number if is_resumed and peek.remaining else peek.abandoned_epoch

    def _loaded(self) -> Epoch:
        """The loaded position, or else the very beginning once a loop has ended an epoch."""
        loop = self.standing.loop
        has_ended = loop.has_begun and not loop.remaining and self.standing.state is not State.PEEKED
        return Epoch(0) if has_ended else self.standing.loaded

    def _skipped(self, choice: Choice) -> Epoch:
        start, whole = choice.start, self.whole_share
        if not choice.skip:
            return start
        share = whole.starting_at(start)
        if choice.skip <= share.steps:
            return share.after(start, choice.skip)
        if not whole.steps:
            raise ValueError(f"cannot skip {choice.skip} steps, since this loader's epochs have none")
        epochs, last_step = divmod(choice.skip - share.steps - 1, whole.steps)
        later = Epoch(start.number + 1 + epochs)
        return whole.starting_at(later).after(later, last_step + 1)
