"""Waiting: for another thread's result, or by polling.

It is built on bare locks, which a KeyboardInterrupt cannot leave half-updated, as it can the conditions
inside concurrent.futures.
"""

from __future__ import annotations

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")


def polls(timeout: float) -> Iterator[None]:
    """Yield now, then ever more rarely, and once more when `timeout` is over."""
    start = time.monotonic()
    yield
    while (waited := time.monotonic() - start) < timeout:
        time.sleep(min(max(waited / 8, 0.0001), 0.05, timeout - waited))
        yield


class Latch:
    """Opens once, and lets any number of threads wait for that."""

    def __init__(self) -> None:
        self.is_open = False
        self._closed = threading.Lock()
        self._closed.acquire()
        self._process = os.getpid()

    def open(self) -> None:
        if not self.is_open:
            self.is_open = True
            self._closed.release()

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it opened within `timeout` seconds."""
        if self.is_open:
            return True
        if self._process != os.getpid():
            raise RuntimeError("the process forked during this work; only the parent can wait for it")
        if sys.is_finalizing():
            raise RuntimeError("Python is exiting, so this work will not end")
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        # In slices: a signal that comes just before the wait would not end it.
        # They are long, since the end of each takes the GIL.
        while not self.is_open and (left := deadline - time.monotonic()) > 0:
            if self._closed.acquire(timeout=min(left, 0.25)):
                self._closed.release()
        return self.is_open


class Task(Generic[Result]):
    """A job, and its result or exception once a thread has run it."""

    def __init__(self, job: Callable[[], Result]) -> None:
        self._pending = [job]
        self._result: Any = None
        self._error: BaseException | None = None
        self._finished = Latch()

    def run(self, check: Callable[[], None] = lambda: None) -> None:
        """Run the job, unless `check` raises."""
        try:
            check()
            self._result = self._pending.pop()()  # Popped, so that its memory is free before anyone wakes up.
        except BaseException as error:
            self._error = error
            self._pending.clear()
        finally:
            self._finished.open()
            del self  # An error holds this frame. With the task in it, only the collector could free both.

    def run_inline(self, check: Callable[[], None]) -> None:
        """Like `run`, on a thread that a Ctrl-C must reach at once."""
        self.run(check)
        if self._error is not None and not isinstance(self._error, Exception):
            raise self._error

    def done(self) -> bool:
        return self._finished.is_open

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the job ended within `timeout` seconds, with or without an exception."""
        return self._finished.wait(timeout)

    def result(self) -> Result:
        """Wait for the job, and return its result or raise its exception."""
        self._finished.wait()
        try:
            if self._error is not None:
                raise self._error
            return self._result
        finally:
            del self  # As in `run`.
