"""A mixture in quasi-random order, whose state is still one cursor for each source.

A pass through a source is a list of shuffled runs, cut into lanes that take turns. Any few turns in a row
fall evenly over the lanes, and a global batch is sorted by lane. So each rank gets about the same lanes in
every step, on any number of ranks, and reads their runs alone. Saved states depend on every detail here.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensoryard.loader import Epoch, Picks, Share, Window
from tensoryard.mixture._order import MixtureOrder, Source
from tensoryard.table import ranges_of
from tensoryard.transforms import key_of, permuted

_LANES = 256
_LANE_OF_TURN = np.array([int(f"{turn:08b}"[::-1], 2) for turn in range(_LANES)])  # It is its own inverse.
_STEPS_AT_ONCE = 256


class QuasiRandomMixture(MixtureOrder):
    reads_runs = True

    def __init__(
        self, sources: Sequence[Source], runs: Sequence[int], size: int, seed: int, multiple: int
    ) -> None:
        super().__init__(sources, size, True, seed, multiple)
        self._runs = np.array(runs)
        each, longer = np.divmod(self._lengths[:, None], _LANES)
        lane_lengths = each + (longer > _LANE_OF_TURN)
        self._lane_starts = np.cumsum(lane_lengths, axis=1) - lane_lengths

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "order": "quasi_random"}

    def pick(self, epoch: Epoch, positions: np.ndarray) -> Picks:
        global_batch, steps_before = epoch.segments[-1]
        start = epoch.taken - global_batch * steps_before
        ours = positions >= start  # Padding may come from an earlier segment.
        step, slot = np.divmod(positions[ours] - start, global_batch)
        steps, which = np.unique(step, return_inverse=True)
        batches = start + steps[:, None] * global_batch + np.arange(min(global_batch, self.size))
        _, _, in_pass = self._in_streams(epoch, batches.ravel())
        lanes = np.where(batches < self.size, _LANE_OF_TURN[in_pass % _LANES].reshape(batches.shape), _LANES)
        in_blend = positions.copy()
        in_blend[ours] = batches[which, np.argsort(lanes, axis=1, kind="stable")[which, slot]]
        return super().pick(epoch, in_blend)

    def partners(self, epoch: Epoch, positions: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        anywhere = (uniform * self.size).astype(np.int64)
        return super().pick(epoch, anywhere.ravel()).places.reshape(uniform.shape)

    def windows(self, epoch: Epoch, share: Share) -> Iterator[Window]:
        """Steps in which the lanes get about a run further, all sources together."""
        run = max(1, round(np.average(self._runs, weights=[source.weight for source in self._sources])))
        count = max(_LANES * run // share.global_batch, 4 * run)
        for start in range(0, share.steps, count):
            steps = range(start, min(start + count, share.steps))
            yield Window(
                steps, max(run // len(self._sources), 1), 1, partial(self._ranges, epoch, share, steps)
            )

    def _shuffled_ids(self, sources: np.ndarray, passes: np.ndarray, in_pass: np.ndarray) -> np.ndarray:
        lengths, run, streams = self._lengths[sources], self._runs[sources], self._streams[sources] + passes
        step, turn = np.divmod(in_pass, _LANES)
        runs, within = np.divmod(self._lane_starts[sources, _LANE_OF_TURN[turn]] + step, run)
        whole = runs < lengths // run
        runs[whole] = permuted(runs[whole], (lengths // run)[whole], self._key, streams[whole])
        # The shift moves the borders between runs, and the short last run, from pass to pass.
        shift = permuted(np.zeros_like(runs), lengths, key_of(self._seed, "shift"), streams)
        return (runs * run + within + shift) % lengths

    def _ranges(self, epoch: Epoch, share: Share, steps: range) -> np.ndarray:
        pieces = (steps[at : at + _STEPS_AT_ONCE] for at in range(0, len(steps), _STEPS_AT_ONCE))
        return ranges_of(
            np.concatenate([self.pick(epoch, share.positions(piece)[0]).places for piece in pieces])
        )
