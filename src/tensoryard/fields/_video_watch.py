"""Noticing a stuck decoder. Nothing can interrupt FFmpeg, so it works on a thread that can be left behind."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial, wraps
from typing import ParamSpec, TypeVar

from tensoryard.errors import DecodeError
from tensoryard.runtime import Threads, stop_check

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_POLL_SECONDS = 0.2
_STUCK_POLLS = 300  # A minute. Polls are counted, since a job may be suspended.

_this_thread = threading.local()


def watched(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes `function` raise a DecodeError if a minute passes in which it does not `note_progress`."""

    @wraps(function)
    def call(*given: Arguments.args, **named: Arguments.kwargs) -> Result:
        return _watch(partial(function, *given, **named))

    return call


def _watch(job: Callable[[], Result]) -> Result:
    progress = [0]

    def run() -> Result:
        _this_thread.progress, _this_thread.check_wanted = progress, stop_check()
        return job()

    check_wanted = stop_check()
    with Threads(1, "video") as threads:
        task, seen, polls = threads.submit(run), 0, 0
        while not task.wait(_POLL_SECONDS):
            check_wanted()
            seen, polls = progress[0], polls + 1 if progress[0] == seen else 0
            if polls == _STUCK_POLLS:
                raise DecodeError("the video decoder is stuck: it has spent a minute on one packet")
        return task.result()


def note_progress() -> None:
    """For a `watched` job to call at each packet. It also ends a job that nobody waits for any more."""
    _this_thread.progress[0] += 1
    _this_thread.check_wanted()
