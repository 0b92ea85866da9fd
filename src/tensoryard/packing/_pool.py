"""Running tasks in forked processes, so that any dataset object works, whether it pickles or not."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import threading
import traceback
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar, cast

import torch

from tensoryard.errors import Error

Task = TypeVar("Task")
Result = TypeVar("Result")
_TASKS_AHEAD = 4  # For each worker: how far the others may run ahead of a slow task.


class WorkerTraceback(Exception):
    """Where in a worker the exception below was raised."""


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _portable(error: BaseException) -> BaseException:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return Error(f"{type(error).__name__}: {error}")


def _serve(work: Callable[[Any], Any], parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears it too, and ends us.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(1)  # The parent's OpenMP threads are not here.
    while True:
        task = parent.recv()
        try:
            parent.send((work(task), None))
        except BaseException as error:
            parent.send((_portable(error), traceback.format_exc()))


def _outcome(connection: Connection, process: BaseProcess) -> tuple[Any, str | None]:
    try:
        return connection.recv()
    except (EOFError, OSError):
        process.join()
        code = process.exitcode or 0
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        raise Error(
            f"a packing worker {how}; use fewer workers if memory ran out, or workers=0 to debug"
        ) from None


def map_in_processes(
    work: Callable[[Task], Result], tasks: Iterable[Task], workers: int
) -> Generator[Result, None, None]:
    """Like `map`, results and exceptions in order. Closing the iterator ends the workers."""
    if workers == 0:
        yield from map(work, tasks)
        return
    context, todo = multiprocessing.get_context("fork"), enumerate(tasks)
    processes: dict[Connection, BaseProcess] = {}
    busy: dict[Connection, int] = {}
    outcomes: dict[int, tuple[Any, str | None]] = {}

    def idle_worker() -> Connection:
        if len(busy) == len(processes):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(work, theirs), daemon=True)
            process.start()
            processes[ours] = process
            theirs.close()
        return next(connection for connection in processes if connection not in busy)

    try:
        delivered = 0
        while True:
            while (
                len(busy) < workers and len(outcomes) < _TASKS_AHEAD * workers and (task := next(todo, None))
            ):
                connection = idle_worker()
                busy[connection] = task[0]
                with suppress(ConnectionError):  # Reading its answer will tell how it died.
                    connection.send(task[1])
            if not busy:
                return
            for connection in cast("list[Connection]", wait(list(busy))):
                outcomes[busy.pop(connection)] = _outcome(connection, processes[connection])
            while delivered in outcomes:
                result, failure = outcomes.pop(delivered)
                if failure is not None:
                    raise result from WorkerTraceback(failure)
                delivered += 1
                yield result
    finally:
        for connection, process in processes.items():
            process.kill()
            process.join()
            connection.close()
