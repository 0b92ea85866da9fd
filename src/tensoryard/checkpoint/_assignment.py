"""Cutting tensors into chunks, and giving each chunk to one of the ranks that hold it.

A large job has millions of chunks, so they are rows of arrays. Layers repeat, so tensors share a `Sharding`.
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tensoryard.checkpoint._boxes import Shape, cover_fault, cut_into_slabs, origin
from tensoryard.checkpoint._grouping import sorted_rows, split_by
from tensoryard.errors import MismatchError

_SMALLEST_CUT_BYTES = 64 << 10
_CUTS_PER_RANK = 16  # Leaves ranks within about a sixteenth of each other.
_NO_LIMIT = np.iinfo(np.int64).max


@dataclass(eq=False, slots=True)
class Sharding:
    """The boxes that cover a tensor, and who holds each."""

    itemsize: int
    boxes: np.ndarray  # (boxes, 2, dimensions): offsets and sizes.
    holders: np.ndarray  # For each box, the Assigner's number for the ranks that hold it.

    def nbytes(self) -> np.ndarray:
        return self.boxes[:, 1].prod(1) * self.itemsize

    def cut(self, most_bytes: np.ndarray) -> Sharding:
        """With no box above its entry in `most_bytes`, unless it is a single element."""
        if (self.nbytes() <= most_bytes).all():
            return self
        slabs, sources = cut_into_slabs(self.boxes, most_bytes // self.itemsize)
        return Sharding(self.itemsize, slabs, self.holders[sources])


class Assignment(NamedTuple):
    """All chunks, tensor by tensor."""

    tensors: np.ndarray
    writers: np.ndarray
    is_small: np.ndarray  # Enough to be bundled.
    boxes: np.ndarray  # Flat: each chunk's offsets and then its sizes, one for each dimension.


class Assigner:
    """Makes the shardings of one save, and then assigns their chunks."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        # A rank that holds a box alone stands for itself. Sets of several have the numbers after those.
        self._sets: dict[tuple[int, ...], int] = {}

    def _number_of(self, ranks: Sequence[int]) -> int:
        if len(ranks) == 1:
            return ranks[0]
        return self._sets.setdefault(tuple(ranks), self._world_size + len(self._sets))

    def whole(self, shape: Shape, itemsize: int, ranks: Sequence[int]) -> Sharding:
        """Of a tensor that each of `ranks` has all of."""
        boxes = 0 if 0 in shape else 1
        box = np.array([(origin(shape), shape)], np.int64)
        return Sharding(itemsize, box[:boxes], np.full(boxes, self._number_of(ranks)))

    def sharded(
        self, name: str, shape: Shape, itemsize: int, ranks: np.ndarray, boxes: np.ndarray
    ) -> Sharding:
        """Of a tensor of which `ranks[i]` holds `boxes[i]`. Equal boxes are copies, and none is empty."""
        order, starts = sorted_rows(boxes.reshape(len(boxes), 2 * len(shape)))
        distinct, holders = boxes[order[starts]], ranks[order]
        if fault := cover_fault(shape, distinct):
            raise cover_error(name, shape, fault)
        if len(distinct) < len(boxes):
            listed, bounds = holders.tolist(), [*starts.tolist(), len(boxes)]
            holders = np.array([self._number_of(listed[start:stop]) for start, stop in pairwise(bounds)])
        return Sharding(itemsize, distinct, holders)

    def assign(self, shardings: Sequence[Sharding], most_bytes: int | None, bundle_bytes: int) -> Assignment:
        """Spread the tensors so that all ranks write about equal bytes, in chunks of at most `most_bytes`.

        Small chunks that follow each other go to one rank, in bundles of about `bundle_bytes`.
        """
        uses = Counter(shardings)
        limits = np.minimum(self._limits_for_balance(uses), min(most_bytes or _NO_LIMIT, _NO_LIMIT))
        cut = {sharding: sharding.cut(limits[sharding.holders]) for sharding in uses}
        nbytes = {sharding: cut[sharding].nbytes() for sharding in uses}
        holders = _flat([cut[sharding].holders for sharding in shardings])
        weights = _flat([nbytes[sharding] for sharding in shardings])
        writers = self._writers(holders, weights, bundle_bytes)
        counts = np.array([len(nbytes[sharding]) for sharding in shardings], np.int64)
        boxes = _flat([cut[sharding].boxes for sharding in shardings])
        tensors = np.repeat(np.arange(len(shardings)), counts)
        return Assignment(tensors, writers, _is_small(weights, bundle_bytes), boxes)

    def _limits_for_balance(self, uses: Counter[Sharding]) -> np.ndarray:
        """For each set of holders, the size of a chunk that is small enough to spread evenly among them."""
        totals = np.zeros(self._world_size + len(self._sets), np.int64)
        for sharding, times in uses.items():
            np.add.at(totals, sharding.holders, times * sharding.nbytes())
        limits = np.full(len(totals), _NO_LIMIT)
        for ranks, number in self._sets.items():
            limits[number] = max(totals[number] // (len(ranks) * _CUTS_PER_RANK), _SMALLEST_CUT_BYTES)
        return limits

    def _writers(self, holders: np.ndarray, nbytes: np.ndarray, bundle_bytes: int) -> np.ndarray:
        totals = np.zeros(self._world_size + len(self._sets), np.int64)
        np.add.at(totals, holders, nbytes)
        loads = totals[: self._world_size].tolist()
        shared = np.flatnonzero(holders >= self._world_size)
        by_set = split_by(holders[shared] - self._world_size, len(self._sets))
        writers = holders.copy()
        # Those with the least choice go first, and the rest even them out.
        for ranks, own in sorted(zip(self._sets, by_set), key=lambda pair: len(pair[0])):
            chunks = shared[own]
            bundles, weights = _bundled(nbytes[chunks], bundle_bytes)
            writers[chunks] = _to_the_lightest(weights, ranks, loads)[bundles]
        return writers


def cover_error(name: str, shape: Shape, fault: str) -> MismatchError:
    return MismatchError(
        f"cannot save {name!r} of shape {tuple(shape)}: {fault}; "
        "every rank that holds a shard of it must be in the group and save it under this key"
    )


def _flat(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *arrays], axis=None)


def _is_small(nbytes: np.ndarray, bundle_bytes: int) -> np.ndarray:
    return nbytes <= bundle_bytes // 4


def _bundled(nbytes: np.ndarray, bundle_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    """Each chunk's bundle, and each bundle's bytes. A large chunk is a bundle by itself."""
    is_small = _is_small(nbytes, bundle_bytes)
    small_bundles = (np.cumsum(nbytes[is_small]) - 1) // max(bundle_bytes, 1)
    large_count = len(nbytes) - len(small_bundles)
    bundles = np.empty_like(nbytes)
    bundles[~is_small], bundles[is_small] = np.arange(large_count), large_count + small_bundles
    return bundles, np.bincount(bundles, nbytes).astype(np.int64)


def _to_the_lightest(weights: np.ndarray, ranks: Sequence[int], loads: list[int]) -> np.ndarray:
    """A rank for each weight: from the heaviest on, the one with the least load so far. Adds to `loads`."""
    order = np.argsort(-weights, kind="stable")
    lightest = sorted((loads[rank], rank) for rank in ranks)
    chosen = []
    for weight in weights[order].tolist():
        load, rank = lightest[0]
        heapq.heapreplace(lightest, (load + weight, rank))
        chosen.append(rank)
    for load, rank in lightest:
        loads[rank] = load
    writers = np.empty_like(weights)
    writers[order] = chosen
    return writers
