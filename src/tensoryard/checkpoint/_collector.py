"""Pausing Python's cycle collector while we make many objects, none of them in a cycle.

Each of its full passes walks all of torch's objects too, which doubled the time for 20,000 tensors.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_OBJECTS = 20_000
_paused = False


@contextmanager
def collector_paused() -> Iterator[None]:
    global _paused
    if not gc.isenabled():
        yield
        return
    try:
        _paused = True
        gc.disable()
        yield
    finally:
        _resume()


def _resume() -> None:
    global _paused
    if _paused:
        _paused = False
        if gc.get_count()[0] > _MANY_OBJECTS and not gc.get_freeze_count():
            gc.freeze()  # These two move them to the oldest generation without a pass over them.
            gc.unfreeze()
        gc.enable()


os.register_at_fork(after_in_child=_resume)  # The thread that would end the pause is not copied.
