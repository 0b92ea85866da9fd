"""Saves in the background, of which a process runs one at a time."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tensoryard.ranks import check_at_end, fail_at_exit
from tensoryard.runtime import Latch, start_thread


class _Job:
    """Unlike a Task, it exists before its thread does, so that an interrupt cannot lose track of it."""

    def __init__(self, work: Callable[[], None]) -> None:
        self.process, self.finished = os.getpid(), Latch()
        self.errors: list[BaseException] = []
        self._unclaimed = [work]

    def start(self) -> None:
        """May be called again. Only the first thread gets the work."""
        if self._unclaimed:
            start_thread(self._run, "checkpoint")

    def _run(self) -> None:
        with suppress(IndexError):
            work = self._unclaimed.pop()
            try:
                work()
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # They hold the copy of the state.
                self.errors.append(error)
            del work
            self.finished.open()

    def join(self) -> None:
        self.start()
        self.finished.wait()


_newest: _Job | None = None


def wait_for_background() -> None:
    """Saves and loads happen in the order of their calls, and only one copy of the state is held."""
    if _newest is not None and _newest.process == os.getpid():
        _newest.join()


class Saving:
    """A save that runs in the background. The process does not exit before it ends."""

    def __init__(self, work: Callable[[], None], where: str) -> None:
        # The work holds this handle, so that one which is dropped at once still hears of a failure.
        self._job = _Job(lambda handle=self: work())  # type: ignore[misc]
        self._unheard = check_at_end(self, partial(_report_unheard, self._job.errors, where))

    def _start(self) -> None:
        global _newest
        wait_for_background()  # A signal handler may have begun a save while the state was copied.
        _newest = self._job
        self._job.start()

    def _succeeds(self) -> bool:
        self._job.join()
        return not self._job.errors

    def done(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        return self._job.finished.is_open

    def wait(self) -> None:
        """Return once the checkpoint is committed; raise if any rank failed."""
        succeeded = self._succeeds()
        self._unheard.detach()
        if not succeeded:
            raise self._job.errors[0]


def _report_unheard(errors: list[BaseException], where: str) -> None:
    if errors:
        fail_at_exit(f"the save to {where} failed, and nothing waited for it: {errors[0]!r}")
