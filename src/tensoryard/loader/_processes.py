"""Worker processes, for pipelines with Python steps.

They are forks, so closures need no pickling. They never touch storage, which may not survive a fork: the
parent reads and checks the records, sends their stored cells, and gets finished batches back.
"""

from __future__ import annotations

import gc
import os
import pickle
import selectors
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from multiprocessing.connection import Pipe
from queue import SimpleQueue
from typing import NamedTuple, NoReturn

import torch

from tensoryard.fields import LazyColumn
from tensoryard.format import Output, Spans
from tensoryard.loader._batch import Batch
from tensoryard.loader._channel import Channel, SharedMemory
from tensoryard.loader._plan import Group, Samples
from tensoryard.runtime import BufferPool, start_thread
from tensoryard.transforms import Pipeline, cells_in_memory

_CHANNELS_EACH = 2  # So that a process has its next job while the parent collects the last.
_POLL_SECONDS = 0.2
_ON_THREADS = "pass processes=0 to run the steps on threads"


class _Job(NamedTuple):
    cells: dict[str, list[Spans]]
    samples: Samples


class _Done(NamedTuple):
    batches: list[Batch]
    seconds: list[float]


class _Failed(NamedTuple):
    error: BaseException
    traceback: str


class WorkerTraceback(Exception):
    """Where in a worker process an error was raised."""


class Processes:
    """`count` processes that run `pipeline`, for one iterator at a time. They end when this is dropped.

    Unless they are `lasting`, they serve only one iterator.
    """

    def __init__(self, count: int, pipeline: Pipeline, batch_size: int, lasting: bool) -> None:
        self.channels, self._parent, self._lasting = count * _CHANNELS_EACH, os.getpid(), lasting
        self.in_use, self._pipeline = False, pipeline
        self._pids: list[int] = []
        self._kill = weakref.finalize(self, _kill, self._pids, self._parent)
        channels = [self._fork(pipeline, batch_size) for _ in range(count)]
        self._free: SimpleQueue[tuple[int, Channel]] = SimpleQueue()
        for one_of_each in zip(*channels):
            for pid, channel in zip(self._pids, one_of_each):
                self._free.put((pid, channel))

    @property
    def available(self) -> bool:
        return self._kill.alive and not self.in_use and os.getpid() == self._parent

    def acquire(self) -> None:
        self.in_use = True

    def release(self, idle: bool) -> None:
        """Keep the processes for the next iterator if they are `idle`, and else end them."""
        if not (idle and self._lasting):
            self._kill()
            self._free = SimpleQueue()  # Which frees the shared memory.
        self.in_use = False

    def make_batches(
        self,
        sources: Mapping[str, LazyColumn],
        samples: Samples,
        rows: slice,
        output: Output,
        seconds: list[float],
    ) -> list[Batch]:
        """Have a process make some rows. No more threads than there are `channels` may call this."""
        each = samples.records.shape[1]
        records = slice(rows.start * each, rows.stop * each)
        samples = samples.cut(rows)
        cells = cells_in_memory(self._pipeline, sources, records, samples.ids, samples.draws)
        free = self._free
        pid, channel = free.get_nowait()
        try:
            channel.send(_Job(cells, samples))
            while not channel.wait(_POLL_SECONDS):
                if _fate(pid):  # Its own children may keep its end of the channel open.
                    raise EOFError
            reply: _Done | _Failed = channel.receive(output.allocate)
        except (EOFError, ConnectionError):
            raise RuntimeError(
                f"the loader's worker process {pid} {_fate(pid, block=True)} while it made a batch; "
                "to debug a crash, pass processes=0 and workers=0"
            ) from None
        finally:
            free.put((pid, channel))
        if isinstance(reply, _Failed):
            cause = WorkerTraceback(f"in worker process {pid} ({_ON_THREADS}):\n{reply.traceback}")
            if isinstance(reply.error, RuntimeError) and "fork" in str(reply.error):  # As CUDA and S3 say.
                raise RuntimeError(
                    f"a Python step uses what a forked worker process cannot; {_ON_THREADS}. It said: "
                    f"{reply.error}"
                ) from cause
            raise reply.error from cause
        for step, its_seconds in enumerate(reply.seconds):
            seconds[step] += its_seconds
        return reply.batches

    def _fork(self, pipeline: Pipeline, batch_size: int) -> list[Channel]:
        ours, theirs = [], []
        for _ in range(_CHANNELS_EACH):
            (near, far), memory = Pipe(), SharedMemory()
            ours.append(Channel(near, memory))
            theirs.append(Channel(far, memory))
        _flush_output()  # Or the child would print it again.
        # A handler that ran in the new child would carry it off into the parent's code.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            pid = os.fork()
            if pid == 0:
                _live(theirs, pipeline, batch_size, self._parent)
            self._pids.append(pid)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return ours


def _fate(pid: int, block: bool = False) -> str | None:
    """How a child ended, or None if it has not. Only `_kill` reaps it, so that its id is not reused."""
    try:
        status = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT | (0 if block else os.WNOHANG))
    except ChildProcessError:
        return "ended"
    if status is None:
        return None
    if status.si_code == os.CLD_EXITED:
        return f"exited with code {status.si_status}"
    if status.si_status == signal.SIGKILL:
        return "was killed by SIGKILL (which usually means that memory ran out)"
    return f"was killed by {signal.Signals(status.si_status).name}"


def _kill(pids: list[int], parent: int) -> None:
    if os.getpid() != parent:
        return
    for pid in pids:
        if not _fate(pid):
            os.kill(pid, signal.SIGKILL)
    for pid in pids:
        with suppress(ChildProcessError):
            os.waitpid(pid, 0)


def _flush_output() -> None:
    for stream in sys.stdout, sys.stderr:
        with suppress(AttributeError, ValueError, OSError):
            stream.flush()


def _live(channels: list[Channel], pipeline: Pipeline, batch_size: int, parent: int) -> NoReturn:
    """All that a worker process does."""
    try:
        gc.freeze()  # The parent's garbage is the parent's to finalize.
        # Ctrl-C and a scheduler's warning reach the whole job. The parent decides what they mean.
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals() - {signal.SIGCHLD}:
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        _unlock_cached_properties()
        # On a new thread, since this one has the loop's own modes, such as autocast and a default device.
        serving = start_thread(lambda: _serve(channels, pipeline, batch_size), "loader", daemon=True)
        while os.getppid() == parent:
            if serving.wait(_POLL_SECONDS):
                serving.result()
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _unlock_cached_properties() -> None:
    """Before Python 3.12 each has one lock for all objects, which another loader's thread may have held."""
    ours = [module for name, module in sys.modules.items() if name.startswith("tensoryard.")]
    classes = {value for module in ours for value in vars(module).values() if isinstance(value, type)}
    for member in (member for kind in classes for member in vars(kind).values()):
        if type(member) is cached_property and hasattr(member, "lock"):
            member.lock = threading.RLock()


def _serve(channels: list[Channel], pipeline: Pipeline, batch_size: int) -> NoReturn:
    torch.set_num_threads(1)
    pool, selector = BufferPool(), selectors.DefaultSelector()
    for channel in channels:
        selector.register(channel.connection, selectors.EVENT_READ, channel)
    while True:
        for ready, _ in selector.select():
            # A Python step might keep a tensor, whose place the channel would give to the next batch.
            allocate = pool.take if pipeline.runs_python else ready.data.allocate
            _answer(ready.data, pipeline, batch_size, Output(allocate))


def _answer(channel: Channel, pipeline: Pipeline, batch_size: int, output: Output) -> None:
    cells, samples = channel.receive()
    try:
        seconds = [0.0] * len(pipeline.steps)
        records = samples.records.ravel()
        sources = {name: field.lazy_column(cells[name], records) for name, field in pipeline.fields.items()}
        planned = pipeline.plan(sources, samples.ids, samples.draws, batch_size, output, seconds)
        batches = Group(planned, samples, seconds).make_batches(slice(0, len(samples.ids)))
        _flush_output()
        try:
            channel.send(_Done(batches, seconds))
        except ConnectionError:
            raise
        except Exception as error:
            raise TypeError(
                f"a batch comes from a worker process, so all of it must pickle ({error}); {_ON_THREADS}"
            ) from error
    except BaseException as error:
        channel.send(_Failed(_portable(error), traceback.format_exc()))


def _portable(error: BaseException) -> BaseException:
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return copy
