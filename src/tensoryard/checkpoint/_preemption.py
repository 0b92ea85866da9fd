"""From a signal on any rank to one step at which all ranks stop."""

from __future__ import annotations

import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from tensoryard.errors import PeerError
from tensoryard.ranks import Agreement
from tensoryard.runtime import polls, start_thread

_LOOK_SECONDS = 0.1


def checked_signals(signals: Iterable[int]) -> set[int]:
    catchable = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
    if not isinstance(signals, Iterable) or not (numbers := set(signals)) <= catchable:
        raise ValueError(
            f"signals must list ones that can be caught, as in [signal.SIGTERM], not {signals!r}"
        )
    return numbers


class Preemption:
    """A thread on each rank watches the group's store for the notice that some rank got a signal.

    Each thread then reports the last step that its rank has asked about, and holds back the next answer until
    all have. No rank is past the highest of these, so all can stop at the first step after it.
    """

    def __init__(self, signals: set[int], agreement: Agreement) -> None:
        self._agreement, self._process = agreement, os.getpid()
        self._signalled = False
        self._lock = threading.Lock()  # Held while the ranks agree.
        self._last_asked = -1
        self._last_to_run: int | None = None
        self._error: PeerError | None = None
        if threading.current_thread() is not threading.main_thread():
            raise ValueError("only the main thread can handle signals; make Checkpoints(signals=...) there")
        for number in signals:
            signal.signal(number, partial(_handle, weakref.ref(self), signal.getsignal(number)))
        if agreement.size > 1:
            start_thread(partial(_watch, weakref.ref(self)), "preemption")

    def stop_requested(self, step: int) -> bool:
        if self._agreement.size == 1:
            return self._signalled
        with self._lock:
            if self._signalled:  # The thread may sleep for many quick steps yet.
                self._agree()
            if self._error is not None:
                raise self._error
            self._last_asked = step
            return self._last_to_run is not None and step > self._last_to_run

    def look(self) -> bool:
        """Agree on the step if a signal has come, and say whether there is nothing more to watch for."""
        ranks = self._agreement
        try:
            if not self._signalled and not (ranks.mailbox.join(0) and ranks.mailbox.has(ranks.key("notice"))):
                return False
        except PeerError:  # The store is gone, which the job's own next call will report.
            return True
        with self._lock:
            self._agree()
        return True

    def _agree(self) -> None:
        if self._last_to_run is not None or self._error is not None:
            return
        ranks, mailbox = self._agreement, self._agreement.mailbox
        try:
            self._await(lambda: mailbox.join(0))
            mailbox.post(ranks.key("notice"), b"1")
            mailbox.post(ranks.key("step", ranks.rank), b"%d" % self._last_asked)
            if mailbox.count(ranks.key("reports")) == ranks.size:
                highest = max(int(mailbox.read(ranks.key("step", rank))) for rank in range(ranks.size))
                mailbox.post(ranks.key("highest"), b"%d" % highest)
            self._await(lambda: mailbox.has(ranks.key("highest")))
            self._last_to_run = int(mailbox.read(ranks.key("highest")))
        except PeerError as error:
            self._error = error

    def _await(self, condition: Callable[[], bool]) -> None:
        for _ in polls(self._agreement.timeout):
            if condition():
                return
            if not threading.main_thread().is_alive():
                break
        raise PeerError(
            f"a signal came, but not all ranks answered within {self._agreement.timeout:g} s: "
            "one is dead, or has no Checkpoints with `signals`"
        )


def _watch(reference: weakref.ref[Preemption]) -> None:
    """Ends with its owner or the main thread. It is no daemon, since killing one inside torch aborts."""
    while threading.main_thread().is_alive() and (owner := reference()) and not owner.look():
        del owner
        time.sleep(_LOOK_SECONDS)


def _handle(reference: weakref.ref[Preemption], earlier: Any, number: int, frame: Any) -> None:
    owner = reference()
    if owner is None or owner._process != os.getpid():  # Nothing will stop this process, so the signal does.
        signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
        signal.raise_signal(number)
        return
    owner._signalled = True
    while isinstance(earlier, partial) and earlier.func is _handle and earlier.args[0]() is None:
        earlier = earlier.args[1]  # That of a Checkpoints which is gone.
    if callable(earlier) and earlier is not signal.default_int_handler:
        earlier(number, frame)
