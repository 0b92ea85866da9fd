"""Which epoch a loader is in and how far it has got, whichever of its iterators are alive."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tensoryard.loader.orders import Epoch, Order, Share
from tensoryard.runtime import warn_caller


@dataclass(eq=False)
class Progress:
    """One iterator's count. It is kept apart, so that the loader need not keep the iterator alive."""

    order: Order
    start: Epoch
    share: Share  # The steps from `start` on.
    steps: int = 0  # Handed out since.
    begun: bool = False  # An iterator has taken it on.
    exhausted: bool = False  # That has raised StopIteration.
    closed: bool = False  # That is exhausted, has failed or was dropped.
    interrupts: Progress | None = None  # The epoch that was under way when it began.

    @property
    def remaining(self) -> int:
        return self.share.steps - self.steps

    @property
    def position(self) -> Epoch:
        """Where a resume goes on."""
        if not self.remaining and (self.begun or self.start.taken >= max(self.order.size, 1)):
            return Epoch(self.start.number + 1)
        return self.start.after(self.steps, self.share.global_batch)


class Tracker:
    """`current` is what the state reports: the latest to be chosen, to begin, or to hand out a batch."""

    def __init__(self, order: Order, share: Share) -> None:
        self.order, self._whole_share = order, share
        self.current = self._progress_from(Epoch(0))
        self._chosen: Progress | None = self.current  # For the next iterator.
        self._skip = 0  # The steps of `_chosen` that were skipped, and that `set_epoch` carries along.
        self._unstarted: Progress | None = None  # The newest iterator, until it hands out a batch.
        self._redirected = False  # Whether `_chosen` was given to that iterator too.
        self._resumed: Progress | None = None  # The newest iterator that began in mid-epoch.
        self._last = replace(self.current)  # The last to hand out a batch, or a copy of what was loaded.

    def share(self, taken: int = 0) -> Share:
        return replace(self._whole_share, size=self.order.size, taken=taken)

    def upcoming(self) -> Progress:
        """What the next iterator will serve."""
        if self._chosen is not None:
            return self._chosen
        latest = self.current if self._unstarted is None or self._unstarted.closed else self._unstarted
        return self._progress_from(Epoch(latest.start.number + 1))

    def load(self, order: Order, start: Epoch) -> None:
        self.order, self._resumed, self._unstarted = order, None, None
        self._choose(start)
        self._last = replace(self.current)

    def set_epoch(self, number: int) -> None:
        if self._resumed is not None and self._resumed.start.number != number:
            self._resumed = None  # Its epoch is left on purpose.
        if self._chosen is None or self._chosen.start.number != number:
            skip = self._skip
            self._choose(Epoch(number))
            self.skip(skip)

    def redirect(self, number: int) -> None:
        """As `set_epoch`, but also for an iterator that has handed out nothing yet."""
        progress = self._unstarted
        if progress is None or progress.closed:
            self.set_epoch(number)
            return
        if progress.start.number != number:
            progress.start, progress.share = Epoch(number), self.share()
        self._choose(progress.start)
        self._redirected, self._resumed = True, None

    def skip(self, steps: int) -> None:
        if not steps:
            return
        upcoming, whole, skipped = self.upcoming(), self.share(), self._skip + steps
        start = upcoming.start
        if steps > upcoming.remaining:
            if not whole.steps:
                raise ValueError(f"cannot skip {steps} steps, since this loader's epochs have none")
            epochs, last_step = divmod(steps - upcoming.remaining - 1, whole.steps)
            start, steps, skipped = Epoch(start.number + 1 + epochs), last_step + 1, 0
        self._choose(start.after(steps, whole.global_batch))
        self._skip = skipped

    def begin(self) -> Progress:
        progress = self.upcoming()
        progress.begun = True
        if self.current.steps and not self.current.closed:
            progress.interrupts, self.current.interrupts = self.current, None
        if progress.start.taken:
            self._resumed = progress
        self.current = self._unstarted = progress
        self._chosen, self._skip, self._redirected = None, 0, False
        return progress

    def count_batch(self, progress: Progress) -> None:
        if not progress.steps:
            progress.order.check_start(self._last.position, progress.start)
            self._start(progress)
        progress.steps += 1
        self.current = self._last = progress

    def close(self, progress: Progress) -> None:
        """A peek, which is dropped after one batch at most, leaves the loader where it was."""
        if progress.exhausted and not progress.steps:
            self._start(progress)
            self.current = self._chosen or progress
        progress.closed = True
        interrupted, progress.interrupts = progress.interrupts, None
        is_peek = self.current is progress and progress.steps <= 1 and not progress.exhausted
        if is_peek and interrupted is not None and not interrupted.closed:
            self.current = interrupted

    def _start(self, progress: Progress) -> None:
        if progress is self._unstarted:
            self._unstarted = None
            self._chosen = None if self._redirected else self._chosen
        resumed = self._resumed
        if resumed is not None and resumed is not progress and resumed.closed:
            self._resumed = None
            if resumed.remaining:
                warn_caller(
                    f"the iterator that resumed epoch {resumed.start.number} was dropped with "
                    f"{resumed.remaining} steps left, and a new one starts an epoch from its beginning"
                )

    def _choose(self, start: Epoch) -> None:
        self.current = self._chosen = self._progress_from(start)
        self._skip, self._redirected = 0, False

    def _progress_from(self, start: Epoch) -> Progress:
        return Progress(self.order, start, self.share(start.taken))
