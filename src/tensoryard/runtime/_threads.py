"""Every thread that tensoryard starts, and what becomes of it at Ctrl-C, at a fork and at exit.

| For | Use | When it is dropped, and at exit |
|---|---|---|
| Work that may turn out unwanted | `Threads` | It is cancelled. |
| Work that must happen, in order | `Worker` | It is finished, also before a fork. |
| One long job | `start_thread` | It is finished, unless it is a daemon. |
| Overlapping the waits of one call | `for_each` | None outlives the call. |
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from tensoryard.runtime._tasks import Result, Task

Item = TypeVar("Item")

_NAME_PREFIX = "tensoryard-"
# How long stopping waits for work in progress. It gives up then, so that stuck user code cannot hang an exit.
_PATIENCE_SECONDS = 2

_this_thread = threading.local()


class _Thread(threading.Thread):
    def run(self) -> None:
        # Torch sets a thread up at its first use, and after a fork two threads that do so at once can fail
        # ("Invalid thread pool!"). Unlike an operation, this call does it while it holds the GIL.
        with suppress(RuntimeError):  # It met a thread that is not ours. The first operation tries again.
            torch.get_num_threads()
        super().run()


def start_thread(job: Callable[[], Result], name: str, *, daemon: bool = False) -> Task[Result]:
    """Run `job` on a thread of its own."""
    task = Task(job)
    _Thread(target=_run_popped, args=([task],), name=_NAME_PREFIX + name, daemon=daemon).start()
    return task


def _run_popped(tasks: list[Task[Any]]) -> None:
    tasks.pop().run()  # The task's error holds the thread's frames, so they must not hold the task.


class _Pool:
    """A queue and the threads that serve it. They end at the first item that is no Task."""

    def __init__(self, count: int, name: str) -> None:
        self.count, self.name = count, name
        self.queue: SimpleQueue[object] = SimpleQueue()
        self.threads: list[threading.Thread] = []
        self.stopped = False
        self.on_drop: object = None

    def submit(self, job: Callable[[], Result]) -> Task[Result]:
        task = Task(job)
        if self.count == 0 or self.stopped or sys.is_finalizing():  # In a __del__ at exit, no thread runs.
            task.run_inline(self.check)
            return task
        self.grow()
        self.queue.put(task)
        return task

    def grow(self) -> None:
        if len(self.threads) < self.count:
            thread = _Thread(target=self._serve, name=_NAME_PREFIX + self.name, daemon=True)
            thread.start()
            self.threads.append(thread)

    def check(self) -> None:
        if self.stopped:
            raise CancelledError

    def stop(self, patience: float) -> None:
        """Cancel the jobs that have not begun, and wait for the others."""
        self.stopped = True
        self.queue.put(None)
        deadline = time.monotonic() + patience
        # The garbage collector may run this on any thread, also on one that the others wait for.
        if not threading.current_thread().name.startswith(_NAME_PREFIX):
            for thread in self.threads:
                thread.join(max(0, deadline - time.monotonic()))

    def _serve(self) -> None:
        _this_thread.check = self.check
        while isinstance(task := self.queue.get(), Task):
            task.run(self.check)
            del task  # Or its result would live until the next one comes.
        self.queue.put(None)  # For the next thread.


class Threads:
    """Begins jobs in order on `count` threads, or with 0 at once on the caller's.

    Closing or dropping it cancels the jobs that have not begun: their result is a CancelledError.
    """

    def __init__(self, count: int, name: str = "loader") -> None:
        self._pool = _Pool(count, name)
        self.close = weakref.finalize(self, self._pool.stop, _PATIENCE_SECONDS)

    @property
    def stopped(self) -> bool:
        return self._pool.stopped

    def submit(self, job: Callable[[], Result]) -> Task[Result]:
        return self._pool.submit(job)

    def __enter__(self) -> Threads:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()


def stop_check() -> Callable[[], None]:
    """A function that raises CancelledError, on any thread, once the calling job's `Threads` are closed."""
    return getattr(_this_thread, "check", lambda: None)


def while_wanted(items: Iterable[Item]) -> Iterator[Item]:
    """`items`, but end the calling job once its `Threads` are closed.

    Loops over slow work use this, since a thread that is inside torch when Python exits aborts the process.
    """
    check = stop_check()
    for item in items:
        check()
        yield item


class Worker:
    """Runs jobs one after the other on a background thread. Dropping it cancels nothing."""

    def __init__(self, name: str = "transfer") -> None:
        self._name = name
        self._pools: dict[int, _Pool] = {}  # By process, since fork copies no thread.

    def submit(self, job: Callable[[], Result]) -> Task[Result]:
        pool = self._pools.get(os.getpid()) or self._start()
        return pool.submit(lambda owner=self: job())  # type: ignore[misc]  # While busy, it stays in _workers.

    def drain(self) -> None:
        """Wait for the jobs submitted so far."""
        if os.getpid() in self._pools:
            self.submit(lambda: None).wait()

    def _start(self) -> _Pool:
        pool = _Pool(0 if sys.is_finalizing() else 1, self._name)
        # Callbacks written in C: one in Python would swallow each Ctrl-C that arrives while it runs.
        pool.on_drop = weakref.ref(self, pool.queue.put)
        _workers.add(weakref.ref(self, _workers.discard))
        pool.grow()
        return self._pools.setdefault(os.getpid(), pool)  # Of two threads that race, both use the first.

    def _cancel(self) -> None:
        if pool := self._pools.get(os.getpid()):
            pool.stop(threading.TIMEOUT_MAX / 2)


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
        _each_worker(Worker._cancel)
        raise


os.register_at_fork(before=lambda: _each_worker(Worker.drain))  # So that a child starts with whole tables.


def for_each(function: Callable[[Item], Result], items: Iterable[Item], at_once: int) -> list[Result]:
    """`function` of every item, in order, computed `at_once` at a time on this thread and on helpers.

    A failure drops the items that have not begun, and is raised once the others have ended.
    """
    todo = deque(enumerate(items))
    results: list[Any] = [None] * len(todo)

    def work() -> None:
        try:
            while True:
                try:
                    number, item = todo.popleft()
                except IndexError:
                    return
                results[number] = function(item)
        finally:
            todo.clear()

    helpers: list[Task[None]] = []
    try:
        with suppress(RuntimeError):  # Where no more threads can start, those that did do it all.
            while len(helpers) < at_once - 1 and len(todo) > 1:
                helpers.append(start_thread(work, "helper", daemon=True))
        work()
    finally:
        todo.clear()
        all(helper.wait() for helper in helpers)
    while helpers:
        helpers.pop().result()  # Popped, since its error holds this frame.
    return results
