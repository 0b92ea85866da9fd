"""Warnings that name the user's line, however deep in the library they arise."""

from __future__ import annotations

import sys
import warnings

_OURS = ("tensoryard", "contextlib")  # The second has a frame around each function that it decorates.


def warn_caller(text: str) -> None:
    """A fixed `stacklevel` would not do: it differs by the way here, and between Pythons."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _OURS:
        frame, level = frame.f_back, level + 1
    warnings.warn(text, stacklevel=level)
