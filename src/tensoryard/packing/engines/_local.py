"""The local engine: forked processes, so that any dataset object works, whether it pickles or not.

A forked process cannot use S3. It writes there through its parent, and workers that must read from there are
fresh interpreters instead.
"""

from __future__ import annotations

import fcntl
import gc
import importlib
import multiprocessing
import os
import signal
import socket
import stat
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from importlib.util import find_spec
from itertools import chain, islice
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NoReturn

import torch

from tensoryard.packing.engines._engine import Engine, Outcome, Work, WorkerLost, in_order
from tensoryard.runtime import Threads, start_thread, usable_cores
from tensoryard.storage import Buffer, Range, Storage

_MESSAGE_BYTES = 1 << 20
# Not multiprocessing's "spawn", which would run the user's script again.
_FRESH_WORKER = """
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:] = sys.argv[3:]
from tensoryard.packing.engines._local import Connection
from tensoryard.packing.engines._local import _serve
parent = Connection(int(sys.argv[1]))
_serve(parent, int(sys.argv[2]), *parent.recv())
"""


class _ThroughParent:
    """A worker's view of a storage that only its parent can use."""

    is_remote, is_local, in_ram, is_fork_safe = True, False, False, False

    def __init__(self, parent: Connection) -> None:
        self._parent = parent

    def __getattr__(self, method: str) -> Any:
        return partial(self._call, method)

    def _call(self, method: str, *args: Any) -> Any:
        self._parent.send((method, args))
        return self._parent.recv().result()

    # The parent would answer these with its own storage, or could not be sent the check.
    origin, uncached, read_checked = Storage.origin, Storage.uncached, Storage.read_checked

    def read_ranges(self, ranges: Sequence[Range]) -> None:
        found = self._call("read_ranges", *((name, start, len(into)) for name, start, into in ranges))
        for request, data in zip(ranges, found):
            request.into[:] = data

    def write(self, name: str, chunks: Iterable[Buffer], size: int) -> None:
        views = [memoryview(chunk) for chunk in chunks]  # Nothing may raise once the parent waits for bytes.
        self._parent.send(("write", (name, size)))
        for view in views:
            for start in range(0, len(view), _MESSAGE_BYTES):
                self._parent.send_bytes(view[start : start + _MESSAGE_BYTES])
        self._parent.send_bytes(b"")
        self._parent.recv().result()


def _exit_without(parent_id: int) -> NoReturn:
    while os.getppid() == parent_id:
        time.sleep(0.1)
    os._exit(1)


def _own_file_positions() -> None:
    """After a fork, workers that seek and read in a dataset's open file would get each other's bytes."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if flags & os.O_ACCMODE == os.O_RDONLY and stat.S_ISREG(os.fstat(descriptor).st_mode):
                own = os.open(f"/proc/self/fd/{descriptor}", flags & ~os.O_NOFOLLOW)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
                os.close(own)


def _serve(parent: Connection, parent_id: int, work: Work, storage: Any) -> NoReturn:
    gc.freeze()  # Finalizing the parent's garbage may wait for threads that are not here.
    gc.enable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears it too, and ends us.
    start_thread(partial(_exit_without, parent_id), "pack", daemon=True)
    torch.set_num_threads(1)  # The parent's OpenMP threads are not here.
    _own_file_positions()
    try:
        while True:
            parent.send(Outcome.of(work, parent.recv(), storage))
    except (EOFError, ConnectionError):
        os._exit(1)


def _pickled(value: Any) -> bytes:
    """Only cloudpickle can send a function of the user's script. Sources themselves need none."""
    return importlib.import_module("cloudpickle" if find_spec("cloudpickle") else "pickle").dumps(value)


class _Worker:
    def __init__(self, work: Work, storage: Storage | None, fresh: bool) -> None:
        self._storage = storage
        self._connection, theirs = multiprocessing.Pipe()
        self._unsent = [_pickled((work, storage))] if fresh else []
        self._process: Any
        with theirs:
            if fresh:
                arguments = map(str, [theirs.fileno(), os.getpid(), *sys.path])
                command = [sys.executable, "-c", _FRESH_WORKER, *arguments]
                self._process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
                )
                return
            reached = storage if storage is None or storage.is_fork_safe else _ThroughParent(theirs)
            self._process = multiprocessing.get_context("fork").Process(
                target=_serve, args=(theirs, os.getpid(), work, reached), daemon=True
            )
            collects = gc.isenabled()
            gc.disable()  # In the child, until it has set the parent's garbage aside.
            try:
                self._process.start()
            finally:
                if collects:
                    gc.enable()

    def run(self, task: Any) -> Outcome:
        try:
            while self._unsent:
                self._connection.send_bytes(self._unsent.pop())
            self._connection.send(task)
            while not isinstance(message := self._connection.recv(), Outcome):
                self._connection.send(Outcome.of(self._answer, *message))
            return message
        except (EOFError, OSError):
            code = self._exit_code()
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            raise WorkerLost(
                f"a packing worker {how}; use fewer workers if memory ran out, or workers=0 to debug"
            ) from None

    def kill(self) -> None:
        self._process.kill()
        with suppress(OSError), socket.socket(fileno=os.dup(self._connection.fileno())) as pipe:
            pipe.shutdown(socket.SHUT_RDWR)  # Ends `run` even if a child of the worker holds the other end.

    def close(self) -> None:
        self._exit_code()
        self._connection.close()

    def _exit_code(self) -> int:
        if isinstance(self._process, subprocess.Popen):
            return self._process.wait()
        self._process.join()
        return self._process.exitcode or 0

    def _answer(self, method: str, args: Any) -> Any:
        assert self._storage is not None
        if method == "read_ranges":
            buffers = [bytearray(size) for _, _, size in args]
            self._storage.read_ranges([Range(at[0], at[1], memoryview(b)) for at, b in zip(args, buffers)])
            return buffers
        if method != "write":
            return getattr(self._storage, method)(*args)
        chunks: Iterator[bytes] = iter(self._connection.recv_bytes, b"")
        try:
            return self._storage.write(args[0], chunks, args[1])
        finally:
            for _ in chunks:  # After a failure, the worker is still sending.
                pass


def _started(threads: Threads, run: Callable[[Any], Outcome], task: Any) -> Future[Outcome]:
    future: Future[Outcome] = Future()

    def job() -> None:
        try:
            future.set_result(run(task))
        except BaseException as error:
            future.set_exception(error)

    threads.submit(job)
    return future


def map_on_threads(
    work: Work, tasks: Iterable[Any], workers: int | None, storage: Storage | None
) -> Generator[Any, None, None]:
    """For work that hardly holds the GIL, which forks and the copying of their pages would only slow."""
    count = 2 * (usable_cores() if workers is None else workers)  # Each waits for the disk half of the time.
    with Threads(count, "pack") as threads:
        start = partial(_started, threads, lambda task: Outcome(work(task, storage)))
        yield from in_order(start, tasks, lambda: count)


def _map_in_processes(
    work: Work, tasks: Iterable[Any], workers: int | None, storage: Storage | None, may_fork: bool
) -> Generator[Any, None, None]:
    workers = usable_cores() if workers is None else workers
    if workers == 0:
        yield from (work(task, storage) for task in tasks)
        return
    idle: SimpleQueue[_Worker] = SimpleQueue()

    def run(task: Any) -> Outcome:
        worker = idle.get()
        try:
            return worker.run(task)
        finally:
            idle.put(worker)

    # Left in reverse: workers are killed, which ends the threads, and only then are their pipes closed.
    with ExitStack() as pipes, ExitStack() as waiting, ExitStack() as processes:
        tasks = iter(tasks)
        first = list(islice(tasks, workers))
        for _ in first:  # All forks come before the first thread.
            worker = _Worker(work, storage, fresh=not may_fork)
            processes.callback(worker.kill)
            pipes.callback(worker.close)
            idle.put(worker)
        threads = waiting.enter_context(Threads(len(first), "pack"))
        tasks = chain((first.pop(0) for _ in range(len(first))), tasks)
        yield from in_order(partial(_started, threads, run), tasks, lambda: workers)


def call_in_worker(function: Callable[[Any], Any], fork: bool, storage: Storage | None = None) -> Any:
    """`function(storage)`, in a child if `fork`: later workers must not share what a dataset opens lazily."""
    (result,) = _map_in_processes(lambda _, reached: function(reached), [None], int(fork), storage, True)
    return result


ENGINE = Engine(_map_in_processes)
