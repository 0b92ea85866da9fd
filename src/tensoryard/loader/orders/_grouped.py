"""Steps whose batches are filled to a budget, or hold one key, and so differ in size.

The samples stand in a list of shuffled runs, which is cut into pools, and a pool into steps. The list and its
pools are the same in every epoch, so every epoch has the same number of steps; an epoch shuffles the pools,
their steps, and the samples among batches that could hold them. A resume with other limits makes a new list
of what is left. Saved states depend on every detail here.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from tensoryard.loader.orders._cutting import Cutter, Limits, Steps
from tensoryard.loader.orders._order import Epoch, Order, Picks, Share, Stint, Window
from tensoryard.runtime import warn_caller
from tensoryard.table import ranges_of
from tensoryard.transforms import Draws, key_of, permuted

_POOL_SAMPLES, _LEAST_SAMPLES_EACH, _LEAST_STEPS = 1 << 20, 2048, 16  # "Each" is for each rank.
_RUNS_EACH, _LEAST_RUNS_EACH, _RANDOM_RUN = 256, 16, 16
_CACHED_POOLS, _CACHED_EPOCHS = 3, 4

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
        if even.drop_last and self.keys is not None:
            _warn_of_small_groups(self.keys, limits.batch_size * limits.world_size)
        return GroupedShare(self, limits, even.rank, even.drop_last, even.pad, Epoch(0), _Cache(self))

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


def _warn_of_small_groups(keys: np.ndarray, global_batch: int) -> None:
    counts = np.bincount(keys)
    if 0 < (unused := int(counts[counts < global_batch].sum())) < len(keys):
        warn_caller(
            f"{unused} samples are never used, since their groups are smaller than a global batch of "
            f"{global_batch}, and drop_last leaves those out"
        )


class _Pool(NamedTuple):
    places: np.ndarray
    steps: Steps  # In the epoch's order.
    samples_before: np.ndarray  # Each step, and the end.


class _Pools:
    """A list of `size` samples in pools, and how many steps each pool gives within `limits`.

    What a key has too few of for a step in one pool goes to a last pool of rests, or a rare key would be
    dropped or padded in every pool.
    """

    def __init__(self, order: Grouped, places: _List, size: int, limits: Limits, drop_last: bool) -> None:
        self.order, self._places, self._limits, self._drop_last = order, places, limits, drop_last
        self.cutter = Cutter(limits, order.name != "random", drop_last)
        pool_size = order.pool_size(limits)
        count = max(round(size / pool_size), min(size, 1))  # The last may be up to a half longer.
        self._borders = [*range(0, count * pool_size, pool_size), size]
        self._moved = [np.zeros(0, np.int64)] * count  # Each pool's offsets that went to the rests.
        self._rests = np.zeros(0, np.int64)
        if order.keys is not None and count > 1:
            self._move_rests(order.keys)
        kept = np.diff(self._borders) - np.array([len(moved) for moved in self._moved], np.int64)
        self.sizes = np.append(kept, len(self._rests)) if len(self._rests) else kept
        counts = [self.cutter.count(*self.columns(self.places_of(pool))) for pool in range(len(self.sizes))]
        self.steps, self.samples, pads = np.array(counts, np.int64).reshape(-1, 3).T
        self.pads = bool(pads.any())

    def places_of(self, pool: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        stop = int(self.sizes[pool]) if stop is None else stop
        if pool == len(self._moved):
            return self._rests[start:stop]
        moved, first = self._moved[pool], self._borders[pool]
        if not len(moved):
            return self._places(first + start, first + stop)
        before, within = np.searchsorted(moved - np.arange(len(moved)), [start, stop], side="right").tolist()
        places = self._places(first + start + before, first + stop + within)
        return np.delete(places, moved[before:within] - start - before)

    def columns(self, places: np.ndarray) -> tuple[int, np.ndarray | None, np.ndarray | None]:
        keys, values = self.order.keys, self.order.values
        return len(places), None if keys is None else keys[places], None if values is None else values[places]

    def _move_rests(self, keys: np.ndarray) -> None:
        """A key that has rests also brings along all of its richest pool, so that they fill steps."""
        spans, kinds = list(pairwise(self._borders)), int(keys.max()) + 1
        has_rests, most, richest = (
            np.zeros(kinds, np.bool_),
            np.zeros(kinds, np.int64),
            np.zeros(kinds, np.int64),
        )
        for pool, span in enumerate(spans):
            counts = np.bincount(keys[self._places(*span)], minlength=kinds)
            has_rests |= self._rests_of(counts) > 0
            richest[counts > most], most = pool, np.maximum(most, counts)
        rests = []
        for pool, span in enumerate(spans):
            places = self._places(*span)
            counts, by_key = (
                np.bincount(keys[places], minlength=kinds),
                np.argsort(keys[places], kind="stable"),
            )
            moving = np.where(has_rests & (richest == pool), counts, self._rests_of(counts))
            first_moved = np.repeat(np.cumsum(counts) - moving, counts)
            self._moved[pool] = np.sort(by_key[np.arange(len(places)) >= first_moved])
            rests.append(places[self._moved[pool]])
        self._rests = np.concatenate(rests)

    def _rests_of(self, counts: np.ndarray) -> np.ndarray:
        ranks, batch_size, _ = self._limits
        return counts % (ranks * batch_size) if self._drop_last else np.where(counts < ranks, counts, 0)


class _ShuffledPools:
    """The pools in the order of one epoch. `number` counts the resumes with other limits before it."""

    def __init__(self, pools: _Pools, epoch: int, number: int) -> None:
        self.pools, self._purpose = pools, (pools.order.seed, epoch, number)
        self._shuffles, count = pools.order.name != "sequential", len(pools.steps)
        self._turns = np.arange(count)
        if self._shuffles and count:
            self._turns = permuted(self._turns, count, key_of(*self._purpose, "pools"))
        self.steps_before = np.cumsum([0, *pools.steps[self._turns]])
        self._samples_before = np.cumsum([0, *pools.samples[self._turns]])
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
        untouched, places_of = self._turns[turn:].tolist(), self.pools.places_of
        offsets = np.cumsum([len(leftovers), *self.pools.sizes[untouched]])

        def between(start: int, stop: int) -> np.ndarray:
            pieces = [leftovers[start:stop]]
            for at in np.flatnonzero((offsets[:-1] < stop) & (offsets[1:] > start)).tolist():
                first, last = offsets[at : at + 2].tolist()
                pieces.append(places_of(untouched[at], max(start, first) - first, min(stop, last) - first))
            return np.concatenate(pieces)

        return between, int(offsets[-1])

    def _cut(self, turn: int) -> _Pool:
        places = self.pools.places_of(int(self._turns[turn]))
        chance = Draws((*self._purpose, "batches"), places).uniform(2) if self._shuffles else None
        members, starts, sizes = self.pools.cutter.cut(*self.pools.columns(places), chance)
        order = np.arange(len(sizes))
        if self._shuffles:
            order = permuted(order, len(order), key_of(*self._purpose, "steps", turn))
        steps = Steps(members, starts[order], sizes[order])
        return _Pool(places, steps, np.cumsum([0, *steps.sizes.sum(1)]))


class _Cache:
    """The pools that the shares of one loader have in common, since counting their steps is dear."""

    def __init__(self, order: Grouped) -> None:
        self._order = order
        self._whole: dict[tuple[Limits, bool], _Pools] = {}  # They hold for every epoch.
        self.shuffled = lru_cache(_CACHED_EPOCHS)(self._shuffled)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Cache, (self._order,)

    def _shuffled(
        self, epoch: int, earlier: tuple[Stint, ...], limits: Limits, drop_last: bool
    ) -> _ShuffledPools:
        order = self._order
        if earlier:
            last = earlier[-1]
            before = self.shuffled(epoch, earlier[:-1], _limits_of(last), bool(last.drop_last))
            pools = _Pools(order, *before.left_after(last.steps), limits, drop_last)
        elif (limits, drop_last) in self._whole:
            pools = self._whole[limits, drop_last]
        else:
            pools = _Pools(order, partial(order.places, limits), order.size, limits, drop_last)
            self._whole[limits, drop_last] = pools
        return _ShuffledPools(pools, epoch, len(earlier))


def _limits_of(stint: Stint) -> Limits:
    return Limits(stint.world_size, stint.batch_size, stint.budget)


class GroupedShare(Share):
    """One rank's part of the steps from `start` on."""

    _order: Grouped
    limits: Limits
    _start: Epoch
    _cache: _Cache

    def __init__(
        self,
        order: Grouped,
        limits: Limits,
        rank: int,
        drop_last: bool,
        pad: bool,
        start: Epoch,
        cache: _Cache,
    ) -> None:
        # No batch is larger than this batch size, so each stretch is one short batch.
        super().__init__(order.size, start.taken, order.size + 1, rank, limits.world_size, drop_last, pad)
        vars(self).update(_order=order, limits=limits, _start=start, _cache=cache)  # It is frozen.

    def __reduce__(self) -> tuple[Any, ...]:
        return GroupedShare, (
            self._order,
            self.limits,
            self.rank,
            self.drop_last,
            self.pad,
            self._start,
            self._cache,
        )

    def starting_at(self, start: Epoch) -> Share:
        return GroupedShare(self._order, self.limits, self.rank, self.drop_last, self.pad, start, self._cache)

    @cached_property
    def steps(self) -> int:
        return int(self._epoch.steps_before[-1]) - self._steps_before

    @cached_property
    def mean_batch_size(self) -> int:
        return -(-self.samples_in(self.steps) // max(self.steps * self.world_size, 1)) or 1

    def check_steps(self) -> None:
        if self.size and not self.steps and not self._start.segments:
            raise ValueError(
                f"no group fills a global batch of {self.limits.batch_size * self.world_size}, so drop_last "
                "would leave nothing; leave it out, or use smaller batches or fewer keys"
            )
        if self._epoch.pools.pads and not self.pad:
            raise ValueError(
                f"{self.world_size} ranks cannot take equal numbers of batches, since a group has too few "
                "samples for them; pass pad=True to repeat some, which batch.valid then marks"
            )

    def samples_in(self, steps: int) -> int:
        return self._epoch.samples_in(self._steps_before + steps) - self._epoch.samples_in(self._steps_before)

    def after(self, start: Epoch, steps: int) -> Epoch:
        if not steps:
            return start
        total = self._steps_before + steps
        stint = Stint(self._epoch.samples_in(total), total, *self.limits, int(self.drop_last))
        return Epoch(start.number, (*self._earlier, stint))

    def stretches(self, steps: range) -> Iterator[range]:
        return (range(step, step + 1) for step in steps)

    def positions(self, steps: range) -> tuple[np.ndarray, np.ndarray]:
        places, valid = [np.zeros(0, np.int64)], [np.zeros(0, np.bool_)]
        for step in steps:
            turn, within = self._epoch.locate(self._steps_before + step)
            pool = self._epoch.pool(turn)
            start, size = pool.steps.starts[within, self.rank], pool.steps.sizes[within, self.rank]
            places.append(pool.places[pool.steps.members[start : start + max(size, 1)]])
            valid.append(np.full(max(size, 1), size > 0))
        return np.concatenate(places), np.concatenate(valid)

    def count(self) -> int:
        return sum(len(self.positions(steps)[0]) for steps, _ in self.pools())

    def pools(self) -> Iterator[tuple[range, float]]:
        """The steps of each pool, and how many of its samples there are for each one that they take."""
        borders = (self._epoch.steps_before - self._steps_before).tolist()
        for start, stop in pairwise(borders):
            if stop > max(start, 0):
                yield range(max(start, 0), stop), (stop - start) / (stop - max(start, 0))

    def ranges(self, steps: range) -> np.ndarray:
        return ranges_of(self.positions(steps)[0])

    @cached_property
    def _earlier(self) -> tuple[Any, ...]:
        """The stints before the one that this share begins or goes on with."""
        stints = self._start.segments
        goes_on = stints and _limits_of(stints[-1]) == self.limits and stints[-1].drop_last == self.drop_last
        return stints[:-1] if goes_on else stints

    @cached_property
    def _steps_before(self) -> int:
        return sum(stint.steps for stint in self._start.segments[len(self._earlier) :])

    @cached_property
    def _epoch(self) -> _ShuffledPools:
        return self._cache.shuffled(self._start.number, self._earlier, self.limits, self.drop_last)
