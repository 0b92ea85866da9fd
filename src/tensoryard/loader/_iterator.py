"""Handing out an epoch's batches."""

from __future__ import annotations

import time
import weakref
from collections import deque
from collections.abc import Callable

from tensoryard.loader._batch import Batch, add_id_columns
from tensoryard.loader._device import Staged
from tensoryard.loader._prefetch import Prefetcher
from tensoryard.loader._progress import Phase, Progress, Tracker
from tensoryard.loader._rank_check import RankCheck
from tensoryard.loader._stats import Stats


class _Work:
    """What has to end with an iterator."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.prefetcher: Prefetcher | None = None
        self.rank_check: RankCheck | None = None

    def close(self) -> None:
        if self.progress.phase is Phase.OPEN:
            self.progress.phase = Phase.LEFT
        if self.rank_check is not None:
            self.rank_check.leave()
        if self.prefetcher is not None:
            self.prefetcher.close()


class LoaderIterator:
    """One epoch's batches. Its workers end with its last batch, or when it is closed or dropped.

    It takes its place in the order at its first batch. Until then it prepares what that would be.
    """

    def __init__(
        self,
        tracker: Tracker,
        prefetch: Callable[[Progress], Prefetcher],
        check_ranks: Callable[[Progress], RankCheck] | None,
        stats: Stats,
        id_columns: bool,
        uploads: bool,
    ) -> None:
        self._tracker, self._prefetch, self._check_ranks, self._stats = tracker, prefetch, check_ranks, stats
        self._id_columns, self._uploads = id_columns, uploads
        self._when_made = tracker.standing
        self._ready: deque[Staged] = deque()
        self._failed = False
        self._last_wait: float | None = None
        self._work = _Work(tracker.progress_for(self._when_made))
        self._close = weakref.finalize(self, self._work.close)
        try:
            self._start()
        except BaseException:
            self._close()  # The traceback would keep its workers alive.
            raise

    @property
    def steps_left(self) -> int:
        return self._progress().remaining

    @property
    def samples_left(self) -> int:
        """What all ranks together have yet to get, without padding."""
        progress = self._progress()
        return progress.share.samples_in(progress.share.steps) - progress.share.samples_in(progress.steps)

    def close(self) -> None:
        """End the epoch's work now."""
        self._close()

    def __iter__(self) -> LoaderIterator:
        return self

    def __next__(self) -> Batch:
        progress, before = self._work.progress, None
        try:
            if progress.phase is Phase.OPEN:
                if progress.steps < 2 or progress.interrupts:
                    progress = self._settle(progress)
                if progress.steps < progress.share.steps:
                    batch = self._next_batch(progress)
                    before = self._tracker.standing, progress.steps
                    self._tracker.count_batch(progress)
                    return batch
                self._finish(progress)
        except BaseException:
            if before is not None:  # An interrupt came after the count, so the loop never got this batch.
                self._tracker.uncount_batch(progress, *before)
            self._failed = True
            self._close()
            raise
        if self._failed:  # Going on would silently skip the batch that failed.
            raise RuntimeError(
                "this iterator has failed; to try that batch again, call "
                "loader.load_state_dict(loader.state_dict()) and make a new one"
            )
        raise StopIteration

    def _progress(self) -> Progress:
        progress = self._work.progress
        return progress if progress.has_begun else self._tracker.progress_for(self._when_made)

    def _start(self) -> None:
        work = self._work
        if work.prefetcher is not None:
            work.prefetcher.close()
        self._ready.clear()
        work.prefetcher = self._prefetcher = self._prefetch(work.progress)
        self._prefetcher.start()

    def _settle(self, prepared: Progress) -> Progress:
        """Take a place in the order before the first batch, and later check that it still holds."""
        if prepared.steps:
            self._tracker.check_going_on(prepared)
            if not self._tracker.must_begin_again(prepared):
                return prepared
        work = self._work
        progress = work.progress = self._tracker.progress_for(self._when_made)
        prepared.phase = Phase.LEFT
        progress.share.check_steps()
        if not progress.has_history:
            progress.order.check_start(progress.start)
        if prepared.steps or not progress.serves_the_same(prepared):
            self._start()
        return progress

    def _rank_check(self, progress: Progress) -> RankCheck | None:
        if self._work.rank_check is None and self._check_ranks is not None:
            self._work.rank_check = self._check_ranks(progress)
        return self._work.rank_check

    def _finish(self, progress: Progress) -> None:
        if check := self._rank_check(progress):
            check.wait()
        self._tracker.finish(progress)
        self._close()

    def _refill(self) -> None:
        began = time.perf_counter()
        try:
            self._ready.extend(self._prefetcher.take())
        except StopIteration as error:  # It would look like the end of the epoch.
            raise RuntimeError("a transform or map raised StopIteration") from error
        stats, ended = self._stats, time.perf_counter()
        stats.wait_seconds += ended - began
        stats.loop_seconds += began - (self._last_wait or began)
        self._last_wait = ended
        stats.warn_of_python_steps()

    def _next_batch(self, progress: Progress) -> Batch:
        # From the second batch on, so that one rank alone may peek.
        if self._check_ranks is not None and progress.steps and (check := self._rank_check(progress)):
            if progress.remaining > 1:
                check.raise_if_failed()
            else:  # A loop that counts its steps never asks beyond the last.
                check.wait()
        if not self._ready:
            self._refill()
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
        self._stats.samples += len(batch._labels["ids"])
        return batch
