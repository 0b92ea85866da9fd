"""The order of a mixture, and its part of a loader's state. Both are stored formats: see MIXTURE_VERSION."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensoryard.errors import MismatchError
from tensoryard.loader import Epoch, Order, Picks
from tensoryard.mixture._blend import Blend
from tensoryard.transforms import key_of, permuted

MIXTURE_VERSION = 1


class Source(NamedTuple):
    name: str
    length: int
    weight: float
    records: str  # Their number and digest.


class _Cursor(NamedTuple):
    name: str
    records: str
    given: int  # The samples that the source has given, through all of its passes.


class _Anchor(NamedTuple):
    """The place at which the present weights took over, or an epoch went on from one that was left early."""

    epoch: int
    taken: int  # In that epoch.
    drawn: int  # From all sources, since the job began.


class MixtureOrder(Order):
    """A sample's number in the blend says which source gives it, and that source's cursor which record.

    The blend's numbers run on through a change of weights. Starting them again would starve a source of
    little weight, if the job were resumed more often than its turn comes.
    """

    is_stream = True

    def __init__(
        self, sources: Sequence[Source], size: int, shuffled: bool, seed: int, multiple: int
    ) -> None:
        self._sources, self.size, self._shuffled, self._seed = sources, size, shuffled, seed
        self._multiple = multiple
        self._blend = Blend([source.weight for source in sources])
        self._lengths = np.array([source.length for source in sources])
        self._first_ids = np.cumsum(self._lengths) - self._lengths
        self._key = key_of(seed, "mixture")
        self._streams = np.array([key_of(source.name) >> 2 for source in sources])
        self._anchor = _Anchor(0, 0, 0)
        self._leads = np.zeros(len(sources), np.int64)  # Each cursor, less the blend's count for that source.
        self._absent: list[_Cursor] = []  # Of sources that were left out, in case they return.

    def identity(self) -> dict[str, Any]:
        order = "random" if self._shuffled else "sequential"
        return {"mixture": MIXTURE_VERSION, "order": order, "seed": self._seed}

    def settings(self) -> dict[str, Any]:
        weights = {source.name: source.weight for source in self._sources}
        return {**self.identity(), "weights": weights, "size": self.size}

    def _drawn_before(self, epoch: int) -> int:
        """The blend's number at an epoch's start. What `drop_last` leaves over goes to the next epoch."""
        anchor, whole = self._anchor, self.size - self.size % self._multiple
        if epoch <= anchor.epoch:
            return max(0, anchor.drawn - anchor.taken - (anchor.epoch - epoch) * whole)
        rest = self.size - anchor.taken
        return anchor.drawn + rest - rest % self._multiple + (epoch - anchor.epoch - 1) * whole

    def continued(self, reached: Epoch, start: Epoch) -> Order:
        """The streams go on from their last sample. Only an earlier epoch is served again."""
        if start.number < reached.number:
            return self
        order = copy.copy(self)
        order._anchor = _Anchor(start.number, start.taken, self._drawn_at(reached))
        return order

    def check_start(self, start: Epoch) -> None:
        if self._drawn_at(start):
            raise ValueError(
                f"the mixture is to start {self._drawn_at(start):,} samples in, at epoch {start.number}, but "
                "only a state knows where each source stood; call loader.load_state_dict first, or count "
                "epochs from 0. If no state was saved, and the mixture has never changed and no epoch was "
                "left early, call loader.load_state_dict(loader.state_dict()) after set_epoch or skip"
            )

    def _drawn_at(self, epoch: Epoch) -> int:
        return self._drawn_before(epoch.number) + epoch.taken

    def pick(self, epoch: Epoch, positions: np.ndarray) -> Picks:
        sources, passes, in_pass = self._in_streams(epoch, positions)
        ids = self._shuffled_ids(sources, passes, in_pass) if self._shuffled else in_pass
        return Picks(self._first_ids[sources] + ids, positions)

    def _in_streams(self, epoch: Epoch, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each sample's source, the pass through that source, and its number in the pass."""
        sources, earlier = self._blend.sources(self._drawn_before(epoch.number) + positions)
        passes, in_pass = np.divmod(earlier + self._leads[sources], self._lengths[sources])
        return sources, passes, in_pass

    def _shuffled_ids(self, sources: np.ndarray, passes: np.ndarray, in_pass: np.ndarray) -> np.ndarray:
        return permuted(in_pass, self._lengths[sources], self._key, self._streams[sources] + passes)

    def labels(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        sources = np.searchsorted(self._first_ids, ids, side="right") - 1
        return {"ids": ids - self._first_ids[sources], "source": sources}

    def state(self, epoch: Epoch) -> dict[str, Any]:
        drawn = self._drawn_at(epoch)
        cursors = (self._blend.counts(drawn) + self._leads).tolist()
        ours = [_Cursor(source.name, source.records, at) for source, at in zip(self._sources, cursors)]
        # Lists, since checkpoint formats that flatten dicts would refuse a state with other sources.
        return {"drawn": drawn, "sources": [list(cursor) for cursor in ours + self._absent]}

    def resumed(self, state: Mapping[str, Any], epoch: Epoch) -> tuple[Order, Epoch]:
        saved, cursors = {entry[0]: _Cursor(*entry) for entry in state["sources"]}, []
        for source in self._sources:
            cursor = saved.pop(source.name, _Cursor(source.name, source.records, 0))
            if cursor.records != source.records:
                raise MismatchError(
                    f"source {source.name!r} has changed: the state has records={cursor.records!r}, and the "
                    f"mixture {source.records!r}; pass the same records (for sequences, the same length, "
                    "method, eos and mask too), or a new name to start it afresh"
                )
            cursors.append(cursor)
        known = {entry[0] for entry in state["sources"]}
        _refuse_renamed([source for source in self._sources if source.name not in known], saved.values())
        if epoch.taken and self.size - epoch.taken < self._multiple:  # Nothing is left of a shorter epoch.
            epoch = Epoch(epoch.number + 1)
        order = copy.copy(self)
        order._anchor = _Anchor(epoch.number, epoch.taken, operator.index(state["drawn"]))
        given = np.array([operator.index(cursor.given) for cursor in cursors])
        order._leads = given - self._blend.counts(order._anchor.drawn)
        order._absent = list(saved.values())
        return order, epoch


def _refuse_renamed(new: Iterable[Source], absent: Iterable[_Cursor]) -> None:
    old_names = {cursor.records: cursor.name for cursor in absent if cursor.given}
    for source in new:
        if old := old_names.get(source.records):
            raise MismatchError(
                f"source {source.name!r} has the records that the state knows as {old!r}, and would repeat "
                f"them; keep the name {old!r} to go on where it stood. To start afresh, keep {old!r} in the "
                "mixture too, with a weight of 0"
            )
