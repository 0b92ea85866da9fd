"""Global batches of similar samples, such as texts of about one length."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from tensoryard.loader.orders._order import Epoch, Order, Picks
from tensoryard.transforms import key_of, permuted

# A pool is sorted at once. It has this many global batches, or fewer if they are very large.
_MOST_STEPS, _LEAST_STEPS, _MOST_SAMPLES = 256, 16, 1 << 20
_CACHED_POOLS = 8


class _Queue(NamedTuple):
    """What one segment deals out, as positions of the base order: `leftovers`, and then all that follow."""

    segment: int
    start: int  # The position at which the segment begins.
    global_batch: int
    leftovers: np.ndarray  # From pools that earlier segments did not finish.

    @property
    def pool_size(self) -> int:
        return self.global_batch * max(_LEAST_STEPS, min(_MOST_STEPS, _MOST_SAMPLES // self.global_batch))

    def at(self, offsets: np.ndarray) -> np.ndarray:
        positions, left_over = self.start + offsets, offsets < len(self.leftovers)
        positions[left_over] = self.leftovers[offsets[left_over]]
        return positions


class Bucketed(Order):
    """Cuts `base` into pools, sorts each by `values`, cuts it into global batches, and shuffles those.

    A last batch that is not full stays out of the pools, or `drop_last` would always drop the longest.
    Unlike `Grouped`, it works on any base order, such as a weighted one, and its global batches do not depend
    on the ranks; but a rank's samples are not neighbours.
    """

    def __init__(self, base: Order, values: np.ndarray, seed: int) -> None:
        self.size, self._base, self._values, self._seed = base.size, base, values, seed
        self._digest = xxh3_64_hexdigest(values.data)
        self._pools: dict[tuple[Epoch, int, int], np.ndarray] = {}
        self._latest: tuple[Epoch, list[_Queue]] | None = None

    def pick(self, epoch: Epoch, positions: np.ndarray) -> Picks:
        in_base, stop = np.empty_like(positions), self.size
        for queue in reversed(self._queues(epoch)):
            ours = (positions >= queue.start) & (positions < stop)
            in_base[ours] = self._dealt(epoch, queue, positions[ours] - queue.start)
            stop = queue.start
        return self._base.pick(epoch, in_base)

    def partners(self, epoch: Epoch, positions: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        return self._base.partners(epoch, positions, uniform)

    def identity(self) -> dict[str, Any]:
        base = self._base.identity()
        return {**base, "order": f"{base['order']}, bucket_by={self._digest}"}

    def _queues(self, epoch: Epoch) -> list[_Queue]:
        latest = self._latest
        if latest is not None and latest[0] == epoch:
            return latest[1]
        queues, start, leftovers = [], 0, np.zeros(0, np.int64)
        for segment, (global_batch, steps) in enumerate(epoch.segments):
            queue = _Queue(segment, start, global_batch, leftovers)
            queues.append(queue)
            taken = global_batch * steps
            pool_stop = min(taken + -taken % queue.pool_size, self.size - start)
            unfinished = self._dealt(epoch, queue, np.arange(taken, pool_stop))
            start, leftovers = start + taken, np.concatenate([unfinished, leftovers[pool_stop:]])
        self._latest = epoch, queues
        return queues

    def _dealt(self, epoch: Epoch, queue: _Queue, offsets: np.ndarray) -> np.ndarray:
        """The positions of the base order that a segment hands out at `offsets`."""
        in_base = queue.at(offsets)
        pooled = offsets < self._pooled(queue)
        pools, within = np.divmod(offsets, queue.pool_size)
        for pool in set(pools[pooled].tolist()):
            ours = pooled & (pools == pool)
            in_base[ours] = self._pool(epoch, queue, pool)[within[ours]]
        return in_base

    def _pooled(self, queue: _Queue) -> int:
        """How many of a segment's samples are in full batches."""
        return (self.size - queue.start) // queue.global_batch * queue.global_batch

    def _pool(self, epoch: Epoch, queue: _Queue, number: int) -> np.ndarray:
        pool = self._pools.get((epoch, queue.segment, number))
        if pool is None:
            start = number * queue.pool_size
            in_base = queue.at(np.arange(start, min(start + queue.pool_size, self._pooled(queue))))
            values = self._values[self._base.pick(epoch, in_base).places]
            batches = in_base[np.argsort(values, kind="stable")].reshape(-1, queue.global_batch)
            key = key_of(self._seed, epoch.number, "buckets", queue.segment)
            pool = batches[permuted(np.arange(len(batches)), len(batches), key, number)].ravel()
            if len(self._pools) >= _CACHED_POOLS:
                self._pools = {}
            self._pools[epoch, queue.segment, number] = pool
        return pool
