"""Telling the launcher of a loss that no call could raise: the process's exit status is 1."""

from __future__ import annotations

import atexit
import ctypes
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_failed: set[int] = set()  # Process ids, since a forked child has lost nothing.
_last_checks: dict[int, list[weakref.finalize[Any, Any]]] = {}  # Of a child of multiprocessing, by its id.


def check_at_end(owner: object, check: Callable[[], None]) -> weakref.finalize[Any, Any]:
    """Call `check`, which may `fail_at_exit`, when `owner` is dropped or this process ends, not a fork."""
    process = os.getpid()
    finalizer = weakref.finalize(owner, lambda: check() if os.getpid() == process else None)
    if multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn":
        if process not in _last_checks:
            multiprocessing.util.Finalize(None, _end_forked_child, exitpriority=-1000)
        _last_checks[process] = [*(each for each in _last_checks.get(process, ()) if each.alive), finalizer]
    return finalizer


def _end_forked_child() -> None:
    """It is about to wait for its threads, and to end by `os._exit`, with no exit hook."""
    threading._shutdown()  # type: ignore[attr-defined]
    for finalizer in _last_checks[os.getpid()]:
        finalizer()
    if os.getpid() in _failed:
        for stream in sys.stdout, sys.stderr:
            with suppress(AttributeError, ValueError):
                stream.flush()
        os._exit(1)


def fail_at_exit(cause: str) -> None:
    """Print `cause` now. The program runs on, and ends with all its own clean-up."""
    _failed.add(os.getpid())
    if not threading.main_thread().is_alive():  # Python is exiting, and may be past our hook.
        _set_status()
    print(f"tensoryard: {cause}. The exit status will be 1.", file=sys.stderr)


@atexit.register
def _set_status() -> None:
    """Python's hooks cannot change the status, and `os._exit` would skip the rest. C's run after them all."""
    if os.getpid() in _failed:
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
