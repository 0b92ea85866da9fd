"""Work done ahead on threads, and handed over in order."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# How long stopping waits for work in progress. It gives up then, so that stuck user code cannot hang an exit.
_PATIENCE_SECONDS = 2


_this_thread = threading.local()


def stop_check() -> Callable[[], None]:
    """A function that ends the calling task, from any thread, if its threads have been stopped."""
    stopped = getattr(_this_thread, "stopped", None)

    def check() -> None:
        if stopped is not None and stopped.is_set():
            raise CancelledError

    return check


def while_wanted(items: Iterable[Item]) -> Iterator[Item]:
    """`items`, but end the calling task if its threads have been stopped.

    Loops over slow work use this, since a thread that is inside torch when Python exits aborts the process.
    """
    check = stop_check()
    for item in items:
        check()
        yield item


def _serve(todo: SimpleQueue[Any], stopped: threading.Event) -> None:
    _this_thread.stopped = stopped
    while True:
        future, task = todo.get()
        if future is None:
            return
        try:
            stop_check()()
            result, task = task(), None  # What it read ahead is free for use as soon as its result is in.
            future.set_result(result)
        except BaseException as error:
            if stopped.is_set():
                future.cancel()  # The error's frames would hold on to memory until the next collection.
            else:
                future.set_exception(error)
        future = task = result = None  # Or an idle thread would keep a batch from being recycled.


def _stop(todo: SimpleQueue[Any], threads: list[threading.Thread], stopped: threading.Event) -> None:
    stopped.set()
    for _ in threads:
        todo.put((None, None))
    deadline = time.monotonic() + _PATIENCE_SECONDS
    # The garbage collector may run this on any thread, also on one that the others wait for.
    if not threading.current_thread().name.startswith("tensoryard-"):
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))


class Threads:
    """Begins tasks in order on `count` threads, which end when it is dropped. With 0, at once."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._todo: SimpleQueue[Any] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self.stopped = threading.Event()
        self.close = weakref.finalize(self, _stop, self._todo, self._threads, self.stopped)

    def submit(self, task: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        if not self._count:
            try:
                future.set_result(task())
            except Exception as error:
                future.set_exception(error)
            return future
        self._todo.put((future, task))
        if len(self._threads) < self._count:
            thread = threading.Thread(
                target=_serve, args=(self._todo, self.stopped), name="tensoryard-loader", daemon=True
            )
            thread.start()
            self._threads.append(thread)
        return future


class Prefetcher(Generic[Result]):
    """Runs `tasks` on `workers` threads, a few ahead of the caller, or on the caller's when asked for 0."""

    def __init__(self, tasks: Iterator[Callable[[], Result]], workers: int) -> None:
        self._tasks, self._workers, self._process = tasks, workers, os.getpid()
        self._threads = Threads(workers)
        self._pending: deque[Future[Result]] = deque()
        self.close = self._threads.close
        self.fill()

    def fill(self) -> None:
        while self._workers and len(self._pending) <= self._workers and (task := next(self._tasks, None)):
            self._pending.append(self._threads.submit(task))

    def take(self) -> Result:
        """The next task's result, or its exception. The caller knows that there is one, and then `fill`s."""
        if not self._workers:
            return next(self._tasks)()
        if os.getpid() != self._process:
            raise RuntimeError("a loader's iterator cannot cross a fork; make a new one in the child")
        return self._pending.popleft().result()
