"""Calls on a torch Store that end in time.

They have no timeout of their own: a TCPStore waits for ever for a host that is frozen, and a FileStore for
the lock that a frozen process holds. So a thread makes them, and its caller can give up.
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from tensoryard.runtime import Task, Threads

Result = TypeVar("Result")

LEAST_PATIENCE = 2.0  # A busy host is not a frozen one.


class NoAnswer(Exception):
    """The store is silent. The call may or may not take effect later."""


class StoreThread:
    """Runs jobs one at a time, so they need no lock. A job may call `run` itself."""

    def __init__(self) -> None:
        self._threads, self._process = Threads(1, "store"), os.getpid()
        self._running_on: int | None = None
        self._silent_since = math.inf
        self._submit(lambda: None)  # Starts the thread. Two first callers at once could start one each.

    def note_answer(self) -> None:
        """For a job of many calls: the store is alive."""
        self._silent_since = time.monotonic()

    def run(self, job: Callable[[], Result], patience: float) -> Result:
        """`job()`, or NoAnswer once this job or one before it has waited `patience` seconds for an answer."""
        if self._process != os.getpid():
            self.__init__()  # type: ignore[misc]  # A fork copies no thread.
        if self._running_on == threading.get_ident():
            return job()
        wanted = [job]
        try:
            task = self._submit(lambda: self._watched(wanted.pop()))
            while not task.wait(0.05):
                if (silence := time.monotonic() - self._silent_since) > max(patience, LEAST_PATIENCE):
                    raise NoAnswer(f"{silence:.0f} s")
            return task.result()
        finally:
            wanted.clear()  # A job that was given up must not begin later.

    def _submit(self, job: Callable[[], Result]) -> Task[Result]:
        if not self._threads.stopped:
            with suppress(RuntimeError):
                return self._threads.submit(job)
        return Threads(0).submit(job)  # Python is exiting, and runs no more threads.

    def _watched(self, job: Callable[[], Result]) -> Result:
        self._running_on, self._silent_since = threading.get_ident(), time.monotonic()
        try:
            return job()
        finally:
            self._running_on, self._silent_since = None, math.inf
