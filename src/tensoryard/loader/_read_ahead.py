"""Reading one portion of an epoch while batches are made from the one before."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

from tensoryard.loader._batches import EpochPlan, Prepared
from tensoryard.loader._portions import Portion
from tensoryard.runtime import Threads

Task = Callable[[], list[Prepared]]


def _after(reading: Future[Any], task: Task) -> list[Prepared]:
    reading.result()
    return task()


class ReadAhead:
    """An iterator of the tasks of the two open portions. It runs dry until `advance` opens another."""

    def __init__(self, plan: EpochPlan, portions: Iterator[Portion], workers: int) -> None:
        self._plan, self._portions = plan, portions
        self.reader = Threads(min(workers, 1))
        self._open: deque[tuple[range, Future[Any] | None, Iterator[Task]]] = deque()
        self.advance(0)

    def advance(self, steps_made: int) -> None:
        """Free the portions whose batches have all been made, and begin to read as many new ones."""
        while self._open and self._open[0][0].stop <= steps_made:
            self._open.popleft()
        while len(self._open) < 2 and (portion := next(self._portions, None)):
            reading = self.reader.submit(portion.read) if portion.read else None
            self._open.append((portion.steps, reading, self._plan.tasks(portion.steps)))

    def __iter__(self) -> ReadAhead:
        return self

    def __next__(self) -> Task:
        for _, reading, tasks in self._open:
            for task in tasks:
                return partial(_after, reading, task) if reading else task
        raise StopIteration
