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


def while_wanted(items: Iterable[Item]) -> Iterator[Item]:
    """`items`, but end the calling task if its prefetcher has stopped.

    Loops over slow work use this, since a thread that is inside torch when Python exits aborts the process.
    """
    stopped = getattr(_this_thread, "stopped", None)
    for item in items:
        if stopped is not None and stopped.is_set():
            raise CancelledError
        yield item


def _serve(todo: SimpleQueue[Any], stopped: threading.Event) -> None:
    _this_thread.stopped = stopped
    while item := todo.get():
        future, task = item
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)
        del item, future, task  # Or an idle thread would keep a batch from being recycled.


def _stop(
    todo: SimpleQueue[Any],
    pending: deque[Future[Any]],
    threads: list[threading.Thread],
    stopped: threading.Event,
) -> None:
    stopped.set()
    while pending:
        pending.pop().cancel()
    for _ in threads:
        todo.put(None)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    if threading.current_thread() not in threads:  # The garbage collector may run this on any thread.
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))


class Prefetcher(Generic[Result]):
    """Runs `tasks` on `workers` threads, or on the caller's for 0. The threads end when it is dropped."""

    def __init__(self, tasks: Iterator[Callable[[], Result]], workers: int) -> None:
        self._tasks, self._workers, self._process = tasks, workers, os.getpid()
        self._todo: SimpleQueue[Any] = SimpleQueue()
        self._pending: deque[Future[Result]] = deque()
        self._threads: list[threading.Thread] = []
        self._stopped = threading.Event()
        self.close = weakref.finalize(self, _stop, self._todo, self._pending, self._threads, self._stopped)
        for _ in range(workers + 1 if workers else 0):
            self._submit()

    def _submit(self) -> None:
        if (task := next(self._tasks, None)) is None:
            return
        self._pending.append(Future())
        self._todo.put((self._pending[-1], task))
        if len(self._threads) < self._workers:
            thread = threading.Thread(
                target=_serve, args=(self._todo, self._stopped), name="tensoryard-loader", daemon=True
            )
            thread.start()
            self._threads.append(thread)

    def take(self) -> Result:
        """The next task's result, or its exception. The caller knows that there is a next one."""
        if not self._workers:
            return next(self._tasks)()
        if os.getpid() != self._process:
            raise RuntimeError("a loader's iterator cannot cross a fork; make a new one in the child")
        result = self._pending.popleft().result()
        self._submit()
        return result
