"""The bar of `pack(progress=True)`."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Progress = Callable[[int, int | None], Any]  # Takes the inputs done, and all inputs if that is known.
_WIDTH = 30


@contextmanager
def progress_for(progress: bool | Progress | None) -> Iterator[Progress]:
    if callable(progress):
        yield progress
    elif not progress:
        yield lambda done, total: None
    else:
        start = time.monotonic()
        try:
            yield lambda done, total: _draw(done, total, time.monotonic() - start)
        finally:
            print(file=sys.stderr)


def _draw(done: int, total: int | None, seconds: float) -> None:
    count = f"{done:,}"
    if total:
        count = f"[{'#' * (_WIDTH * min(done, total) // total):<{_WIDTH}}] {count}/{total:,}"
    print(f"\rPacking {count} in {seconds:.0f} s", end="", file=sys.stderr, flush=True)
