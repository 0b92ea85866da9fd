"""A background thread that runs jobs in order, and comes through Ctrl-C, fork and exit.

It is built on bare locks and SimpleQueue, which a KeyboardInterrupt cannot leave half-updated, as it can the
conditions inside concurrent.futures.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

Job = Callable[[], object]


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

    def wait(self) -> None:
        if self.is_open:
            return
        if self._process != os.getpid():
            raise RuntimeError("the process forked during this transfer; only the parent can wait for it")
        if sys.is_finalizing():
            raise RuntimeError("Python is exiting, so this transfer will not end")
        while not self.is_open:  # In slices: a signal that comes just before the wait would not end it.
            if self._closed.acquire(timeout=0.1):
                self._closed.release()


class Worker:
    """Runs jobs, which must not raise, in the order of submission. Dropping it cancels nothing."""

    def __init__(self) -> None:
        self._queues: dict[int, SimpleQueue[Job]] = {}  # By process, since fork copies no thread.

    def submit(self, job: Job) -> None:
        if sys.is_finalizing():  # Called from a __del__ at exit, when threads no longer run.
            job()
            return
        jobs = self._queues.get(os.getpid()) or self._start()
        jobs.put(lambda owner=self: job())  # type: ignore[misc]  # A busy worker must stay in _workers.

    def drain(self) -> None:
        """Wait for the jobs submitted so far."""
        if os.getpid() in self._queues:
            reached = Latch()
            self.submit(reached.open)
            reached.wait()

    def discard_queued(self) -> None:
        with suppress(KeyError, Empty):
            while True:
                self._queues[os.getpid()].get_nowait()

    def _start(self) -> SimpleQueue[Job]:
        jobs: SimpleQueue[Job] = SimpleQueue()
        dropped = weakref.ref(self, jobs.put)  # type: ignore[arg-type]
        threading.Thread(target=_serve, args=(jobs, dropped), name="tensoryard-transfer", daemon=True).start()
        _workers.add(weakref.ref(self, _workers.discard))
        # Of two threads that race to here, both use the first queue.
        return self._queues.setdefault(os.getpid(), jobs)


def _serve(jobs: SimpleQueue[Job], dropped: object) -> None:
    while (job := jobs.get()) is not dropped:
        job()
        del job  # Or its tensors would live until the next one comes.


_workers: set[weakref.ref[Worker]] = set()


def _each_worker(action: Callable[[Worker], None]) -> None:
    for reference in _workers.copy():
        if worker := reference():
            action(worker)


@atexit.register
def _finish_at_exit() -> None:
    """Let rows on their way to a file get there."""
    try:
        _each_worker(Worker.drain)
    except KeyboardInterrupt:
        # The running jobs must still end: torch aborts if a thread is inside it when the interpreter stops.
        _each_worker(Worker.discard_queued)
        _each_worker(Worker.drain)
        raise


os.register_at_fork(before=lambda: _each_worker(Worker.drain))  # So that a child starts with whole tables.
