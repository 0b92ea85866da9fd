"""What the engines share: tasks run anywhere, and their results and exceptions come back in order."""

from __future__ import annotations

import pickle
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple

from tensoryard.errors import Error
from tensoryard.storage import Storage

Work = Callable[[Any, Storage | None], Any]  # Takes a task, and the storage as that worker reaches it.
_TASKS_AHEAD = 4  # For each worker: how far the others may run ahead of a slow task.


class Engine(NamedTuple):
    # `map(work, tasks, workers, storage, may_fork)` gives `work(task, storage)` for each task, in order.
    # Closing it ends the tasks.
    map: Callable[[Work, Iterable[Any], int | None, Storage | None, bool], Generator[Any, None, None]]
    is_cluster: bool = False  # Whether its workers may be on other machines.
    join: Callable[[], None] = lambda: None  # Connects to a cluster that is running, and never starts one.


class WorkerLost(Error):
    """A worker is gone, or cannot do its work where it runs."""


class WorkerTraceback(Exception):
    """Where in a worker the exception below was raised."""


class Outcome(NamedTuple):
    value: Any
    failure: str | None = None  # A traceback; then `value` is the exception.

    @classmethod
    def of(cls, function: Callable[..., Any], *args: Any) -> Outcome:
        try:
            return cls(function(*args))
        except BaseException as error:
            return cls(_portable(error), traceback.format_exc())

    def result(self) -> Any:
        if self.failure is not None:
            raise self.value from WorkerTraceback(self.failure)
        return self.value


def _portable(error: BaseException) -> BaseException:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return Error(f"{type(error).__name__}: {error}")


def in_order(
    start: Callable[[Any], Future[Outcome]], tasks: Iterable[Any], at_once: Callable[[], int]
) -> Iterator[Any]:
    """Like `map`. A task is taken from `tasks` only when fewer than `at_once()` are running."""
    undelivered: deque[Future[Outcome]] = deque()
    running: set[Future[Outcome]] = set()
    for task in tasks:
        undelivered.append(start(task))
        running.add(undelivered[-1])
        limit = at_once()
        while len(running) >= limit or len(undelivered) >= limit * (1 + _TASKS_AHEAD):
            running = wait(running, return_when=FIRST_COMPLETED).not_done
            while undelivered and undelivered[0].done():
                yield undelivered.popleft().result().result()
    while undelivered:
        yield undelivered.popleft().result().result()
