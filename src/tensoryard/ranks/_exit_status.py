"""Telling the launcher of a loss that no call could raise: the process's exit status is 1."""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import threading

_failed: set[int] = set()  # Process ids, since a forked child has lost nothing.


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
