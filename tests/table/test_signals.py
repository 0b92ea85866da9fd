"""A Ctrl-C, or a signal handler that calls the writer, at every line of its calls."""

import itertools
import os
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import tensoryard as ty
from tensoryard.format import _commit, _markers
from tensoryard.table import _part_buffer, _part_writer

SCHEMA = {"text": ty.Text()}
# The code that keeps a writer's state. A line of a call that it makes is as good as the line after that call.
STATEFUL = ("_writer", "_rank_writer", "_part_writer", "_part_buffer", "_catalog", "_resumable", "_gather")
FILES = {str(Path(_part_writer.__file__).with_name(f"{name}.py")) for name in STATEFUL}
FILES |= {_commit.__file__, _markers.__file__}


@pytest.fixture(autouse=True)
def tiny_parts(monkeypatch):
    """Parts of three records, of which one may be loose, so that a few take every path."""
    monkeypatch.setattr(_part_writer, "PART_BYTES", 30)
    monkeypatch.setattr(_part_buffer, "_LOOSE_BYTES", 0)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@contextmanager
def interrupted(at, handler):
    """Call `handler` before line number `at`, as Python would for a signal. Yields whether it came."""
    lines, came = itertools.count(), []

    def trace(frame, event, _):
        if came or frame.f_code.co_filename not in FILES:
            return None
        if event == "line" and next(lines) == at:
            came.append(True)
            handler()
        return trace

    sys.settrace(trace)
    try:
        yield came
    finally:
        sys.settrace(None)


class Job:
    """Puts numbers, and knows which of them must be stored, and which may be."""

    def __init__(self, path, mode):
        self.path, self.mode = path, mode
        self.is_rank = mode in ("resume", "gather")
        self.writer = (ty.RankWriter if self.is_rank else ty.TableWriter)(
            path, SCHEMA, "create" if mode == "gather" else mode
        )
        self.numbers, self.done, self.begun = itertools.count(), [], []

    def put(self, count=None):
        numbers = list(itertools.islice(self.numbers, count or 1))
        self.begun.append(numbers)
        if count is None:
            self.writer.put([str(numbers[0])], **{"id": numbers[0]} if self.is_rank else {})
        else:
            self.writer.put_batch([[*map(str, numbers)]], **{"ids": numbers} if self.is_rank else {})
        self.done += numbers

    def flush(self):
        before = set(self.done)
        self.writer.flush()
        return before

    def close(self):
        return self.writer.gather() if self.is_rank else self.writer.close()

    def stored(self):
        table = ty.open(self.path)
        return [int(text) for text in table.take(range(len(table)))["text"]]

    def check(self):
        stored = self.stored()
        assert len(stored) == len(set(stored)) and set(stored) >= set(self.done)
        assert all(len({number in stored for number in numbers}) == 1 for numbers in self.begun)


CALLS = {
    "put": lambda job: (job.put(), job.put()),  # One that settles the loose cells, and one that spills.
    "put_batch": lambda job: job.put(2),  # One record fills a part, and one begins the next.
    "flush": Job.flush,
    "close": Job.close,
}


def ctrl_c(job):
    raise KeyboardInterrupt


def flush(job):
    assert job.flush() <= set(job.stored())  # At once, since the handler may end the process next.


def flush_and_exit(job):
    flush(job)
    raise KeyboardInterrupt


def put_and_flush(job):
    with suppress(ValueError):  # The writer is closed.
        job.put()
    flush(job)


def cases():
    for call in CALLS:
        yield from (("create", call, handler) for handler in (ctrl_c, put_and_flush))
        yield from (("resume", call, handler) for handler in (ctrl_c, flush))
    yield from [
        ("gather", "close", ctrl_c),
        ("overwrite", "flush", ctrl_c),
        ("append", "flush", flush_and_exit),
    ]
    yield "create", "put", Job.close


@pytest.mark.parametrize("mode, call, handler", list(cases()))
def test_each_record_is_stored_once(tmp_path, mode, call, handler):
    for at in itertools.count():
        job = Job(tmp_path / str(at), mode)
        job.put(), job.put()
        with suppress(KeyboardInterrupt, ValueError), interrupted(at, lambda: handler(job)) as came:  # noqa: B023
            CALLS[call](job)
        with suppress(FileNotFoundError):
            job.stored()  # No moment looks like a lost manifest.
        if not job.writer._closed:
            job.put()
        if not (job.is_rank and job.writer._closed):
            job.close()
        job.check()
        if not came:
            break
    assert at > 50 and {path.suffix for path in job.path.iterdir()} == {".json", ".safetensors"}


def test_an_empty_table_that_was_interrupted_is_not_taken_for_anothers(tmp_path):
    for at in itertools.count():
        job = Job(tmp_path / str(at), "create")
        with suppress(KeyboardInterrupt), interrupted(at, lambda: ctrl_c(None)) as came:
            job.close()
        assert len(job.close()) == 0
        if not came:
            break


@pytest.mark.parametrize("mode", ["create", "resume"])
def test_an_interrupt_that_leaves_with_deletes_nothing_that_is_committed(tmp_path, mode):
    for at in itertools.count():
        job = Job(tmp_path / str(at), mode)
        with suppress(KeyboardInterrupt), job.writer:
            job.put(), job.flush(), job.put(4)
            with interrupted(at, lambda: ctrl_c(None)) as came:
                job.flush()
        assert job.stored() in ([0], [0, 1, 2, 3, 4])
        if not came:
            break
