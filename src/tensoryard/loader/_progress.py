"""Where a loader stands. Only batches that were handed out move it, whichever of its iterators are alive.

| An iterator's first batch | Is |
|---|---|
| The first since the loader was made or loaded | Counted, but served again if no second follows: a peek |
| Beside an open loop, with no `set_epoch` or `skip` for it | Set aside, until a second one follows |
| Any other | Counted |
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from tensoryard.loader.orders import Epoch, Order, Share


class Phase(Enum):
    OPEN = auto()
    LEFT = auto()  # Its iterator was closed or dropped, or has failed.
    FINISHED = auto()  # Its iterator has raised StopIteration.


@dataclass(eq=False)
class Choice:
    """What the next iterator is asked to serve. The first iterator to act on it uses it up."""

    start: Epoch
    skip: int = 0
    used_by: Progress | None = None

    @property
    def is_used(self) -> bool:
        return self.used_by is not None and self.used_by.has_begun

    @property
    def was_peeked_at(self) -> bool:
        return self.used_by is not None and self.used_by.steps == 1 and self.used_by.phase is Phase.LEFT


class Moment(NamedTuple):
    progress: Progress
    steps: int


@dataclass(eq=False)
class Progress:
    """One iterator's count. It is kept apart, so that the loader need not keep the iterator alive."""

    order: Order
    start: Epoch
    share: Share  # The steps from `start` on.
    choice: Choice
    has_history: bool  # Whether it goes on from a state, or from batches that were handed out.
    beside: Moment | None = None  # The open loop that it interrupts.
    drops: int | None = None  # A resumed epoch that only peeks have used up.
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


class Ticket(NamedTuple):
    """What held when an iterator was made. With it, the iterator takes its place at its first batch."""

    choice: Choice | None
    after_peek: bool
    redirects: int


@dataclass(frozen=True)
class Place:
    """All that a tracker knows. It is replaced in one assignment, which an interrupt cannot cut in two."""

    origin: Progress  # Where the loader was made or loaded.
    entry: Epoch  # A loaded position, for as long as `set_epoch` of its epoch leads there.
    choice: Choice  # The latest.
    chosen_at: Moment
    last: Progress  # The loop that last handed out a batch, or else `origin`.
    first: Progress | None = None  # The first to do so since `origin`.
    aside: Progress | None = None


class Tracker:
    def __init__(self, order: Order, whole_share: Share) -> None:
        self.whole_share, self._redirects = whole_share, 0
        self.load(order, Epoch(0), from_state=False)

    @property
    def current(self) -> Progress:
        """What the state reports: the last loop, or a choice, unless an open loop has gone on since that."""
        place, last = self.place, self.place.last
        has_gone_on = last.phase is Phase.OPEN and place.chosen_at != (last, last.steps)
        return last if place.choice.is_used or has_gone_on else self.upcoming()

    def upcoming(self) -> Progress:
        """What the next iterator will serve."""
        return self.progress_for(self.ticket())

    def load(self, order: Order, start: Epoch, from_state: bool = True) -> None:
        choice = Choice(start)
        origin = Progress(order, start, self._share(start), choice, from_state, phase=Phase.LEFT)
        self.place = Place(origin, start, choice, Moment(origin, 0), origin)
        self._redirects += 1

    def set_epoch(self, number: int) -> None:
        asked, entry, skip = self._asked(self.ticket()), self._entry(), 0
        if entry.number != number:
            entry = Epoch(0)
        if asked is not None:
            reached = self._skipped(asked).number
            if reached == number:
                self._choose(asked, entry)
                return
            is_spent = self._follows_peek(number) and self.place.choice.is_used
            if reached == asked.start.number and not is_spent:
                skip = asked.skip
        self._choose(Choice(entry if entry.number == number else Epoch(number), skip), entry)

    def redirect(self, number: int) -> None:
        """As `set_epoch`, but also for the iterators that have handed out nothing yet."""
        self.set_epoch(number)
        self._redirects += 1

    def skip(self, steps: int) -> None:
        if steps:
            asked = self.upcoming().choice
            self._choose(Choice(asked.start, asked.skip + steps), self._entry())

    def ticket(self) -> Ticket:
        choice = self.place.choice
        return Ticket(None if choice.is_used else choice, self._has_only_peeked(), self._redirects)

    def progress_for(self, ticket: Ticket) -> Progress:
        """What an iterator would serve if it began now."""
        place, last = self.place, self.place.last
        if ticket.redirects != self._redirects:
            ticket = self.ticket()
        choice, drops = self._asked(ticket), None
        if choice is None:
            before = self._aside() or last
            choice, drops = Choice(Epoch(before.start.number + 1)), self._dropped_after(before)
        elif self._has_only_peeked() and not self._follows_peek(choice.start.number):
            before = place.origin
        else:
            before = last
        has_history = before.has_history or before is not place.origin
        order = before.order.continued(before.position, choice.start) if has_history else before.order
        interrupts = last.phase is Phase.OPEN and choice is not ticket.choice
        beside = Moment(last, last.steps) if interrupts else None
        start = self._skipped(choice)
        return Progress(order, start, self._share(start), choice, has_history, beside, drops)

    def is_displaced(self, progress: Progress) -> bool:
        """Whether it began as the repeat of a peek, which has gone on to be a loop after all."""
        if progress.beside is None or progress.beside.progress.steps == progress.beside.steps:
            return False
        if progress.order.is_stream:
            raise RuntimeError(
                "two iterators of one mixture take turns, and would repeat each other's samples; take both "
                "batches from one iterator, or make a second loader with another seed"
            )
        return progress.steps == 1 and progress.start == progress.beside.progress.start

    def count_batch(self, progress: Progress) -> None:
        if progress is not self.place.last:
            progress.choice.used_by = progress
            if progress.beside is not None and not progress.steps:
                self.place = replace(self.place, aside=progress)
            else:
                self._follow(progress)
        progress.steps += 1

    def finish(self, progress: Progress) -> None:
        progress.choice.used_by = progress
        self._follow(progress)
        progress.phase = Phase.FINISHED

    def _follow(self, progress: Progress) -> None:
        if progress.beside is not None and progress.beside.progress.phase is not Phase.OPEN:
            progress.beside = None  # Or each loop would keep all earlier ones alive.
        first, entry = self.place.first or progress, self._entry()
        self.place = replace(self.place, last=progress, first=first, entry=entry, aside=None)

    def _choose(self, choice: Choice, entry: Epoch) -> None:
        self._skipped(choice)  # So that an impossible skip raises now.
        now = Moment(self.place.last, self.place.last.steps)
        self.place = replace(self.place, choice=choice, chosen_at=now, entry=entry)

    def _asked(self, ticket: Ticket) -> Choice | None:
        if ticket.choice is not None and (not ticket.choice.is_used or ticket.choice.was_peeked_at):
            return ticket.choice
        if ticket.after_peek and self._has_only_peeked():
            return replace(self.place.last.choice, used_by=None)
        return None

    def _has_only_peeked(self) -> bool:
        last = self.place.last
        is_lone = last.steps == 1 and last.phase is not Phase.FINISHED
        return is_lone and last is self.place.first and self._aside() is None

    def _follows_peek(self, number: int) -> bool:
        """To choose the epoch after a lone batch shows that the batch was a loop's only step."""
        return self._has_only_peeked() and number == self.place.last.start.number + 1

    def _aside(self) -> Progress | None:
        """The batch that was set aside since the open loop's last one, if any."""
        aside, last = self.place.aside, self.place.last
        if aside is None or not aside.steps or last.phase is not Phase.OPEN:
            return None
        return aside if aside.beside == (last, last.steps) else None

    def _dropped_after(self, before: Progress) -> int | None:
        """The resumed epoch that a loop would lose by following `before`, if that was a further peek."""
        if before.steps != 1 or before is self.place.first or before.order.is_stream:
            return None
        is_resumed = before.start.taken and before.start == self.place.entry
        return before.start.number if is_resumed and before.remaining else before.drops

    def _entry(self) -> Epoch:
        last = self.place.last
        has_ended_an_epoch = last.has_begun and not last.remaining and not self._has_only_peeked()
        return Epoch(0) if has_ended_an_epoch else self.place.entry

    def _share(self, start: Epoch) -> Share:
        return self.whole_share.starting_at(start)

    def _skipped(self, choice: Choice) -> Epoch:
        if not choice.skip:
            return choice.start
        start, share, whole = choice.start, self._share(choice.start), self.whole_share
        if choice.skip <= share.steps:
            return share.after(start, choice.skip)
        if not whole.steps:
            raise ValueError(f"cannot skip {choice.skip} steps, since this loader's epochs have none")
        epochs, last_step = divmod(choice.skip - share.steps - 1, whole.steps)
        later = Epoch(start.number + 1 + epochs)
        return self._share(later).after(later, last_step + 1)
