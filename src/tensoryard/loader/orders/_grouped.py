"""Steps whose batches are filled to a budget, or hold one key, and so differ in size.

The samples stand in a list of shuffled runs, which is cut into pools, and a pool into steps. The list and its
pools are the same in every epoch, so every epoch has the same number of steps; an epoch shuffles the pools,
their steps, and the samples among batches that could hold them. A resume with other limits makes a new list
of what is left. Saved states depend on every detail here.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from tensoryard.loader.orders._cutting import Cutter, Limits, Steps
from tensoryard.loader.orders._order import Epoch, Order, Picks, Share, Stint, Window
from tensoryard.table import ranges_of
from tensoryard.transforms import Draws, key_of, permuted

_POOL_SAMPLES, _LEAST_SAMPLES_EACH, _LEAST_STEPS = 1 << 20, 2048, 16  # "Each" is for each rank.
_RUNS_EACH, _LEAST_RUNS_EACH, _RANDOM_RUN = 256, 16, 16
_CACHED_POOLS, _CACHED_DEALS = 3, 4

_List = Callable[[int, int], np.ndarray]  # The places from one offset up to another.


class Grouped(Order):
    """Its shares give places as their positions. `run` is how many neighbours are best read together."""

    def __init__(
        self,
        name: str,
        size: int,
        seed: int,
        keys: np.ndarray | None,
        values: np.ndarray | None,
        budget: float,
        run: int,
        by_id: np.ndarray | None,
    ) -> None:
        self.name, self.size, self.seed, self.keys, self.values = name, size, seed, keys, values
        self.budget, self._run, self._by_id = budget, _RANDOM_RUN if name == "random" else run, by_id
        self.reads_runs = name == "quasi_random"

    def pick(self, epoch: Epoch, positions: np.ndarray) -> Picks:
        return Picks(positions, positions)

    def identity(self) -> dict[str, Any]:
        return {"order": self._description, "seed": self.seed}

    def settings(self) -> dict[str, Any]:
        return {**self.identity(), "budget": self.budget}

    def share(self, even: Share, batch_size: int | None) -> Share:
        limits = Limits(even.world_size, batch_size or 0, self.budget)
        return GroupedShare(self, limits, even.rank, even.drop_last, even.pad, Epoch(0), {})

    def windows(self, epoch: Epoch, share: Share) -> Iterator[Window]:
        assert isinstance(share, GroupedShare)
        for steps, spread in share.pools():
            if self.name == "random":
                yield Window(steps)
            else:
                yield Window(
                    steps,
                    self.run_within(share.limits),
                    spread,
                    partial(share.ranges, steps) if spread == 1 else None,
                )

    def places(self, limits: Limits, start: int, stop: int) -> np.ndarray:
        """A stretch of the list of all samples."""
        if self.name == "sequential":
            return np.arange(start, stop)
        run = self.run_within(limits)
        runs, whole_runs = np.arange(start // run, -(-stop // run)), self.size // run
        whole = runs < whole_runs
        runs[whole] = permuted(runs[whole], whole_runs, key_of(self.seed, "pools"))
        places = (runs[:, None] * run + np.arange(run)).ravel()[start % run :][: stop - start]
        return places if self._by_id is None else self._by_id[places]

    def pool_size(self, limits: Limits) -> int:
        """Every rank cuts the whole pool, so its size is bounded."""
        each = _POOL_SAMPLES // limits.world_size
        if self.name != "random":
            each = min(each, _RUNS_EACH * self._run)
        each = max(each, _LEAST_SAMPLES_EACH)
        if limits.batch_size and not limits.budget:
            each = max(-(-each // limits.batch_size), _LEAST_STEPS) * limits.batch_size
        return each * limits.world_size

    def run_within(self, limits: Limits) -> int:
        return max(min(self._run, self.pool_size(limits) // limits.world_size // _LEAST_RUNS_EACH), 1)

    @cached_property
    def _description(self) -> str:
        keys, values = (None if a is None else xxh3_64_hexdigest(a.data) for a in (self.keys, self.values))
        return f"{self.name}, group_by={keys}, bucket_by={values}"


class _Pool(NamedTuple):
    places: np.ndarray
    steps: Steps  # In the epoch's order.
    samples_before: np.ndarray  # Each step, and the end.


class _Layout:
    """A list of `size` samples in pools, and how many steps each pool gives within `limits`."""

    def __init__(self, order: Grouped, places: _List, size: int, limits: Limits, drop_last: bool) -> None:
        self.order, self.places, self.limits, self.drop_last = order, places, limits, drop_last
        self.cutter = Cutter(limits, order.name != "random", drop_last)
        pool_size = order.pool_size(limits)
        count = max(round(size / pool_size), min(size, 1))  # The last may be up to a half longer.
        self.borders = [*range(0, count * pool_size, pool_size), size]
        counts = [self.cutter.count(*self.columns(self.places_of(pool))) for pool in range(count)]
        self.steps, self.samples, pads = np.array(counts, np.int64).reshape(-1, 3).T
        self.pads = bool(pads.any())

    def places_of(self, pool: int) -> np.ndarray:
        return self.places(self.borders[pool], self.borders[pool + 1])

    def columns(self, places: np.ndarray) -> tuple[int, np.ndarray | None, np.ndarray | None]:
        keys, values = self.order.keys, self.order.values
        return len(places), None if keys is None else keys[places], None if values is None else values[places]


class _Deal:
    """A layout in the order of one epoch. `number` counts the resumes with other limits before it."""

    def __init__(self, layout: _Layout, epoch: int, number: int) -> None:
        self.layout, self._purpose = layout, (layout.order.seed, epoch, number)
        self._shuffles, count = layout.order.name != "sequential", len(layout.steps)
        self.pools = np.arange(count)
        if self._shuffles and count:
            self.pools = permuted(self.pools, count, key_of(*self._purpose, "pools"))
        self.steps_before = np.cumsum([0, *layout.steps[self.pools]])
        self._samples_before = np.cumsum([0, *layout.samples[self.pools]])
        self._cached: dict[int, _Pool] = {}
        self._lock = threading.Lock()

    def locate(self, step: int) -> tuple[int, int]:
        """The turn of the pool that holds `step`, and the step's number in it."""
        turn = int(self.steps_before.searchsorted(step, side="right")) - 1
        return turn, step - int(self.steps_before[turn])

    def samples_in(self, steps: int) -> int:
        turn, within = self.locate(steps)
        return int(self._samples_before[turn] + (self.pool(turn).samples_before[within] if within else 0))

    def pool(self, turn: int) -> _Pool:
        with self._lock:  # Or every worker would cut the same pool.
            if turn not in self._cached:
                if len(self._cached) >= _CACHED_POOLS:
                    del self._cached[next(iter(self._cached))]
                self._cached[turn] = self._cut(turn)
            return self._cached[turn]

    def left_after(self, steps: int) -> tuple[_List, int]:
        """The list of what these steps have not handed out, and its size."""
        turn, within = self.locate(steps)
        leftovers = np.zeros(0, np.int64)
        if within:
            places, (members, starts, sizes), _ = self.pool(turn)
            is_left = np.ones(len(places), np.bool_)
            for start, size in zip(starts[:within].ravel().tolist(), sizes[:within].ravel().tolist()):
                is_left[members[start : start + size]] = False
            leftovers, turn = places[is_left], turn + 1
        borders, places_of = np.array(self.layout.borders), self.layout.places
        firsts, sizes = borders[self.pools[turn:]], np.diff(borders)[self.pools[turn:]]
        offsets = np.cumsum([len(leftovers), *sizes])

        def between(start: int, stop: int) -> np.ndarray:
            pieces = [leftovers[start:stop]]
            for pool in np.flatnonzero((offsets[:-1] < stop) & (offsets[1:] > start)).tolist():
                shift = firsts[pool] - offsets[pool]
                pieces.append(
                    places_of(max(start, offsets[pool]) + shift, min(stop, offsets[pool + 1]) + shift)
                )
            return np.concatenate(pieces)

        return between, int(offsets[-1])

    def _cut(self, turn: int) -> _Pool:
        places = self.layout.places_of(int(self.pools[turn]))
        chance = Draws((*self._purpose, "batches"), places).uniform(2) if self._shuffles else None
        members, starts, sizes = self.layout.cutter.cut(*self.layout.columns(places), chance)
        order = np.arange(len(sizes))
        if self._shuffles:
            order = permuted(order, len(order), key_of(*self._purpose, "steps", turn))
        steps = Steps(members, starts[order], sizes[order])
        return _Pool(places, steps, np.cumsum([0, *steps.sizes.sum(1)]))


class GroupedShare(Share):
    """One rank's part of the steps from `start` on. The shares of one loader have their `deals` in common."""

    _order: Grouped
    limits: Limits
    _start: Epoch
    _deals: dict[Any, Any]

    def __init__(
        self,
        order: Grouped,
        limits: Limits,
        rank: int,
        drop_last: bool,
        pad: bool,
        start: Epoch,
        deals: dict[Any, Any],
    ) -> None:
        # No batch is larger than this batch size, so each stretch is one short batch.
        super().__init__(order.size, start.taken, order.size + 1, rank, limits.world_size, drop_last, pad)
        vars(self).update(_order=order, limits=limits, _start=start, _deals=deals)  # It is frozen.

    def __reduce__(self) -> tuple[Any, ...]:
        return GroupedShare, (self._order, self.limits, self.rank, self.drop_last, self.pad, self._start, {})

    def starting_at(self, start: Epoch) -> Share:
        return GroupedShare(self._order, self.limits, self.rank, self.drop_last, self.pad, start, self._deals)

    @cached_property
    def steps(self) -> int:
        return int(self._deal.steps_before[-1]) - self._steps_before

    @cached_property
    def mean_batch_size(self) -> int:
        return -(-self.samples_in(self.steps) // max(self.steps * self.world_size, 1)) or 1

    def check_steps(self) -> None:
        if self.size and not self.steps and not self._start.segments:
            raise ValueError(
                f"no group fills a global batch of {self.limits.batch_size * self.world_size}, so drop_last "
                "would leave nothing; leave it out, or use smaller batches or fewer keys"
            )
        if self._deal.layout.pads and not self.pad:
            raise ValueError(
                f"{self.world_size} ranks cannot take equal numbers of batches, since a group has too few "
                "samples for them; pass pad=True to repeat some, which batch.valid then marks"
            )

    def samples_in(self, steps: int) -> int:
        return self._deal.samples_in(self._steps_before + steps) - self._deal.samples_in(self._steps_before)

    def after(self, start: Epoch, steps: int) -> Epoch:
        if not steps:
            return start
        total = self._steps_before + steps
        stint = Stint(self._deal.samples_in(total), total, *self.limits, int(self.drop_last))
        return Epoch(start.number, (*self._earlier, stint))

    def stretches(self, steps: range) -> Iterator[range]:
        return (range(step, step + 1) for step in steps)

    def positions(self, steps: range) -> tuple[np.ndarray, np.ndarray]:
        places, valid = [np.zeros(0, np.int64)], [np.zeros(0, np.bool_)]
        for step in steps:
            turn, within = self._deal.locate(self._steps_before + step)
            pool = self._deal.pool(turn)
            start, size = pool.steps.starts[within, self.rank], pool.steps.sizes[within, self.rank]
            places.append(pool.places[pool.steps.members[start : start + max(size, 1)]])
            valid.append(np.full(max(size, 1), size > 0))
        return np.concatenate(places), np.concatenate(valid)

    def count(self) -> int:
        return sum(len(self.positions(steps)[0]) for steps, _ in self.pools())

    def pools(self) -> Iterator[tuple[range, float]]:
        """The steps of each pool, and how many of its samples there are for each one that they take."""
        deal = self._deal
        borders = (deal.steps_before - self._steps_before).tolist()
        for start, stop in pairwise(borders):
            if stop > max(start, 0):
                yield range(max(start, 0), stop), (stop - start) / (stop - max(start, 0))

    def ranges(self, steps: range) -> np.ndarray:
        return ranges_of(self.positions(steps)[0])

    @cached_property
    def _earlier(self) -> tuple[Any, ...]:
        """The stints before the one that this share begins or goes on with."""
        stints = self._start.segments
        goes_on = stints and stints[-1][2:] == (*self.limits, self.drop_last)
        return stints[:-1] if goes_on else stints

    @cached_property
    def _steps_before(self) -> int:
        return sum(stint.steps for stint in self._start.segments[len(self._earlier) :])

    @cached_property
    def _deal(self) -> _Deal:
        return self._deal_after(self._earlier, self.limits, self.drop_last)

    def _deal_after(self, earlier: tuple[Stint, ...], limits: Limits, drop_last: bool) -> _Deal:
        deals, epoch = self._deals, self._start.number
        if (deal := deals.get((epoch, earlier, limits, drop_last))) is not None:
            return deal
        if earlier:
            last = earlier[-1]
            last_limits = Limits(last.world_size, last.batch_size, last.budget)
            before = self._deal_after(earlier[:-1], last_limits, bool(last.drop_last))
            layout = _Layout(self._order, *before.left_after(last.steps), limits, drop_last)
        elif (limits, drop_last) in deals:
            layout = deals[limits, drop_last]
        else:  # It holds for every epoch.
            places = partial(self._order.places, limits)
            layout = deals[limits, drop_last] = _Layout(self._order, places, self.size, limits, drop_last)
        for key in [key for key in deals if isinstance(deals[key], _Deal)][:-_CACHED_DEALS]:
            del deals[key]
        deal = deals[epoch, earlier, limits, drop_last] = _Deal(layout, epoch, len(earlier))
        return deal
