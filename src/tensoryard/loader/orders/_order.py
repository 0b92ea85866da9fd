"""The Order seam: which sample stands at each position of an epoch, computed from the position alone.

A position counts samples as global batches hand them out. A place is a row of the table, or of `indices`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tensoryard.table import Table
from tensoryard.transforms import key_of, permuted


class Segment(NamedTuple):
    """Steps of an epoch that were taken with one global batch size."""

    global_batch: int
    steps: int

    @property
    def samples(self) -> int:
        return self.global_batch * self.steps


class Stint(NamedTuple):
    """A segment of an order whose batches differ in size, with all that decided them. 0 is no limit."""

    samples: int
    steps: int
    world_size: int
    batch_size: int
    budget: float
    drop_last: int


class Epoch(NamedTuple):
    """An epoch, and the steps taken in it. An iterator's last segment goes on to the epoch's end."""

    number: int
    segments: tuple[Any, ...] = ()  # Of `Segment` or, in one order, of `Stint`.

    @property
    def taken(self) -> int:
        return sum(segment.samples for segment in self.segments)

    def after(self, steps: int, global_batch: int) -> Epoch:
        earlier = self.segments
        if earlier and isinstance(earlier[-1], Segment) and earlier[-1].global_batch == global_batch:
            earlier, steps = earlier[:-1], earlier[-1].steps + steps
        return Epoch(self.number, (*earlier, Segment(global_batch, steps)))


class Picks(NamedTuple):
    places: np.ndarray
    keys: np.ndarray  # Samples with equal keys get equal random draws.


class Window(NamedTuple):
    """Steps of one rank whose records are best read together."""

    steps: range
    run: int = 1  # How many neighbours lie together.
    spread: float = 1  # How many records those runs hold for each one that these steps take.
    ranges: Callable[[], np.ndarray] | None = None  # Of their places, if quicker than to pick each.
    holds_partners: bool = False  # Whether its samples' partners are among them too.


@dataclass(frozen=True)
class Share:
    """One rank's part of the steps that remain of an epoch after `taken` samples."""

    size: int
    taken: int
    batch_size: int
    rank: int
    world_size: int
    drop_last: bool
    pad: bool = True

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    @cached_property
    def short_steps(self) -> tuple[int, ...]:
        """The samples of each step after the full ones, over all ranks and without padding."""
        full, rest = divmod(max(self.size - self.taken, 0), self.global_batch)
        if not rest or self.drop_last:
            return ()
        if self.pad or rest >= self.world_size or not full or self.batch_size == 1:
            return (rest,)
        # The step before gives up enough samples for every rank to have one in the last.
        return self.global_batch + rest - self.world_size, self.world_size

    @cached_property
    def full_steps(self) -> int:
        return (max(self.size - self.taken, 0) - sum(self.short_steps)) // self.global_batch

    @cached_property
    def steps(self) -> int:
        return self.full_steps + len(self.short_steps)

    @property
    def mean_batch_size(self) -> int:
        return self.batch_size

    def starting_at(self, start: Epoch) -> Share:
        return replace(self, taken=start.taken)

    def count(self) -> int:
        """This rank's samples, with padding."""
        return self.full_steps * self.batch_size + len(self.positions(range(self.full_steps, self.steps))[0])

    def check_steps(self) -> None:
        if not self.pad and any(samples < self.world_size for samples in self.short_steps):
            raise ValueError(
                f"{self.world_size} ranks cannot share {self.size - self.taken} samples in equal numbers of "
                f"batches of at most {self.batch_size}; pass pad=True to repeat some, which batch.valid then "
                "marks, or drop_last=True to leave some out"
            )

    def samples_in(self, steps: int) -> int:
        """What all ranks together get in the first `steps`, without padding."""
        full = min(steps, self.full_steps)
        return full * self.global_batch + sum(self.short_steps[: steps - full])

    def after(self, start: Epoch, steps: int) -> Epoch:
        """The position after `steps` of this share, which begins at `start`."""
        full = min(steps, self.full_steps)
        reached = start.after(full, self.global_batch) if full else start
        for samples in self.short_steps[: steps - full]:
            reached = reached.after(1, samples)
        return reached

    def stretches(self, steps: range) -> Iterator[range]:
        """`steps` in pieces within which only the last batch may be short."""
        border = min(max(self.full_steps + 1, steps.start), steps.stop)
        if steps.start < border:
            yield range(steps.start, border)
        for step in range(border, steps.stop):
            yield range(step, step + 1)

    def positions(self, steps: range) -> tuple[np.ndarray, np.ndarray]:
        """This rank's positions in `steps`, and which of them are not padding."""
        full = np.arange(steps.start, min(steps.stop, self.full_steps))[:, None] * self.global_batch
        slots = np.arange(self.batch_size if len(full) else 0)
        positions = (self.taken + self.rank * self.batch_size + full + slots).ravel()
        if steps.stop <= self.full_steps:
            return positions, np.ones(len(positions), np.bool_)
        short = [self._short_positions(step) for step in range(max(steps.start, self.full_steps), steps.stop)]
        positions = np.concatenate([positions, *short])
        return positions % self.size, positions < self.size

    def _short_positions(self, step: int) -> np.ndarray:
        samples = self.short_steps[step - self.full_steps]
        if self.pad:
            samples += -samples % self.world_size
        each, longer = divmod(samples, self.world_size)
        first = self.taken + self.samples_in(step) + self.rank * each + min(self.rank, longer)
        return first + np.arange(each + (self.rank < longer))


class Order(ABC):
    """An order of `size` samples for every epoch. It never changes, and threads share it.

    Saved states depend on every detail of an order, so a change to one needs a new identity.
    """

    size: int
    reads_runs = False  # Whether reading ahead pays even for a table that fits in the page cache.
    is_stream = False  # Whether an epoch goes on where the one before it was left.

    @abstractmethod
    def pick(self, epoch: Epoch, positions: np.ndarray) -> Picks: ...

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """JSON values that go into a state, and must be equal when it is loaded."""

    def share(self, even: Share, batch_size: int | None) -> Share:
        """A rank's share of a whole epoch, given what it is if all full batches have one size."""
        return even

    def partners(self, epoch: Epoch, positions: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        """The places to combine each position with: one for each number in its row of `uniform`."""
        anywhere = (uniform * self.size).astype(np.int64)
        return self.pick(epoch, anywhere.ravel()).places.reshape(uniform.shape)

    def windows(self, epoch: Epoch, share: Share) -> Iterator[Window]:
        """All of `share`'s steps, in order."""
        yield Window(range(share.steps))

    def state(self, epoch: Epoch) -> dict[str, Any]:
        """More JSON values for a state, which `resumed` gets back."""
        return {}

    def resumed(self, state: Mapping[str, Any], epoch: Epoch) -> tuple[Order, Epoch]:
        """The order that goes on from a state which stopped at `epoch`, and where it does so."""
        return self, epoch

    def continued(self, reached: Epoch, start: Epoch) -> Order:
        """The order for an iterator that begins at `start`, when the loader had got to `reached`."""
        return self

    def check_start(self, start: Epoch) -> None:  # noqa: B027
        """Raise if a new loader cannot begin at `start` without a state."""

    def settings(self) -> dict[str, Any]:
        """JSON values that must be equal on all ranks."""
        return self.identity()

    def labels(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        """The attributes of a batch of these records, apart from `valid`."""
        return {"ids": ids}


@dataclass(frozen=True)
class Sequential(Order):
    size: int
    seed: int
    adjacent: bool  # Whether neighbouring places are neighbouring records.

    def pick(self, epoch: Epoch, positions: np.ndarray) -> Picks:
        return Picks(positions, positions)

    def identity(self) -> dict[str, Any]:
        return {"order": "sequential", "seed": self.seed}

    def windows(self, epoch: Epoch, share: Share) -> Iterator[Window]:
        yield Window(range(share.steps), run=share.batch_size if self.adjacent else 1)


@dataclass(frozen=True)
class Random(Order):
    size: int
    seed: int

    def pick(self, epoch: Epoch, positions: np.ndarray) -> Picks:
        places = permuted(positions, self.size, key_of(self.seed, epoch.number, "order"))
        return Picks(places, places)

    def identity(self) -> dict[str, Any]:
        return {"order": "random", "seed": self.seed}


class Dataset(ABC):
    """A table that brings its own order, as a mixture does. A loader takes one in place of a table."""

    table: Table

    @abstractmethod
    def order(self, name: str, seed: int, multiple: int) -> Order:
        """`multiple` is the global batch under `drop_last`, else 1: an epoch hands out a multiple of it."""
