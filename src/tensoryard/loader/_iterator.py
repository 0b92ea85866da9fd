"""Handing out an epoch's batches, and counting them."""

from __future__ import annotations

import weakref
from collections import deque
from dataclasses import dataclass

from tensoryard.loader._batch import Batch
from tensoryard.loader._plan import Prepared
from tensoryard.loader._prefetch import Prefetcher
from tensoryard.loader.orders import Epoch


@dataclass
class Progress:
    """How far an epoch has got. Its iterator counts here, so that the loader need not keep that alive."""

    start: Epoch
    steps: int = 0  # Taken since.
    remaining: int | None = None  # None until an iterator takes this epoch on.
    exhausted: bool = False  # The iterator has raised StopIteration.


class LoaderIterator:
    def __init__(self, prefetcher: Prefetcher, progress: Progress) -> None:
        self._prefetcher, self._progress = prefetcher, progress
        self._ready: deque[Prepared] = deque()
        self._failed = False
        self.close = weakref.finalize(self, prefetcher.close)

    def __iter__(self) -> LoaderIterator:
        return self

    def __next__(self) -> Batch:
        if self._failed:  # Going on would silently skip the batch that failed.
            raise RuntimeError(
                "this iterator has failed; to try that batch again, call "
                "loader.load_state_dict(loader.state_dict()) and make a new one"
            )
        progress = self._progress
        if not progress.remaining or not self.close.alive:
            self.close()
            progress.exhausted = True
            raise StopIteration
        if not self._ready:
            self._refill()
        batch = self._ready.popleft().arrived()
        progress.steps += 1
        progress.remaining -= 1
        return batch

    def _refill(self) -> None:
        try:
            self._ready.extend(self._prefetcher.take())
        except BaseException as error:
            self._failed = True
            self.close()
            if isinstance(error, StopIteration):  # It would look like the end of the epoch.
                raise RuntimeError("a transform or map raised StopIteration") from error
            raise
