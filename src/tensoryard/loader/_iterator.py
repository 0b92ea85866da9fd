"""Handing out an epoch's batches."""

from __future__ import annotations

import time
import weakref
from collections import deque
from collections.abc import Callable

from tensoryard.loader._batch import Batch, add_id_columns
from tensoryard.loader._device import Staged
from tensoryard.loader._prefetch import Prefetcher
from tensoryard.loader._progress import Progress, Tracker
from tensoryard.loader._stats import Stats


class LoaderIterator:
    """One epoch's batches. Its workers end with its last batch, or when it is closed or dropped."""

    def __init__(
        self,
        tracker: Tracker,
        prefetch: Callable[[Progress], Prefetcher],
        stats: Stats,
        id_columns: bool,
        uploads: bool,
    ) -> None:
        self._tracker, self._prefetch, self._stats = tracker, prefetch, stats
        self._id_columns, self._uploads = id_columns, uploads
        self._progress = tracker.begin()
        self._ready: deque[Staged] = deque()
        self._failed = False
        self._last_wait: float | None = None
        self._start()

    @property
    def steps_left(self) -> int:
        return self._progress.remaining

    @property
    def samples_left(self) -> int:
        """What all ranks together have yet to get, without padding."""
        progress, share = self._progress, self._progress.share
        unserved = share.size - share.taken - progress.steps * share.global_batch
        return max(0, min(unserved, progress.remaining * share.global_batch))

    def close(self) -> None:
        """End the epoch's work now."""
        self._close()

    def __iter__(self) -> LoaderIterator:
        return self

    def __next__(self) -> Batch:
        if self._failed:  # Going on would silently skip the batch that failed.
            raise RuntimeError(
                "this iterator has failed; to try that batch again, call "
                "loader.load_state_dict(loader.state_dict()) and make a new one"
            )
        progress = self._progress
        if progress.closed or progress.steps == progress.share.steps:
            progress.exhausted = not progress.remaining
            self._close()
            raise StopIteration
        if not self._ready:
            self._refill()
        batch = self._next_batch()
        self._tracker.count_batch(progress)
        self._stats.samples += len(batch._labels["ids"])
        return batch

    def _start(self) -> None:
        self._started_at, self._prefetcher = self._progress.start, self._prefetch(self._progress)
        self._close = weakref.finalize(self, _close, self._prefetcher, self._tracker, self._progress)

    def _refill(self) -> None:
        began = time.perf_counter()
        try:
            if self._progress.start != self._started_at:  # `sampler.set_epoch` has moved it.
                self._prefetcher.close()
                self._close.detach()
                self._start()
            self._ready.extend(self._prefetcher.take())
        except BaseException as error:
            self._failed = True
            self._close()
            if isinstance(error, StopIteration):  # It would look like the end of the epoch.
                raise RuntimeError("a transform or map raised StopIteration") from error
            raise
        stats, ended = self._stats, time.perf_counter()
        stats.wait_seconds += ended - began
        stats.loop_seconds += began - (self._last_wait or began)
        self._last_wait = ended
        stats.warn_of_python_steps()

    def _next_batch(self) -> Batch:
        staged = self._ready[0]
        if self._uploads:  # This batch and the next are all that the device holds for the loader.
            staged.start_upload()
            if len(self._ready) == 1 and self._prefetcher.can_take():
                self._refill()
            if len(self._ready) > 1:
                self._ready[1].start_upload()
        batch = staged.arrived()
        if self._id_columns:
            add_id_columns(batch)
        self._ready.popleft()
        return batch


def _close(prefetcher: Prefetcher, tracker: Tracker, progress: Progress) -> None:
    tracker.close(progress)
    prefetcher.close()
