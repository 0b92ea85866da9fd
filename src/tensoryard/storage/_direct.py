"""Reading from a disk past the page cache."""

from __future__ import annotations

import errno
import os

import numpy as np

from tensoryard.runtime import PAGE, aligned


def read_directly(path: str, start: int, into: memoryview) -> bool:
    """Fill `into`. False if the file system has no direct reads, or the read came back short.

    Whole pages are read straight into place if `into` lies in its pages as the bytes do in the file's.
    """
    if not hasattr(os, "O_DIRECT"):
        return False
    target, skipped = np.frombuffer(into, np.uint8), start % PAGE
    head = min(-start % PAGE, len(target))
    middle = (len(target) - head) // PAGE * PAGE if target.ctypes.data % PAGE == skipped else 0
    ends = aligned(-(-(skipped + len(target) - middle) // PAGE) * PAGE)
    before, after = ends[: skipped + head], ends[skipped + head :]
    buffers = [before.data, target[head : head + middle].data, after.data] if middle else [ends.data]
    try:
        with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
            count = os.preadv(file.fileno(), buffers, start - skipped)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    into[:head] = before[skipped:].data
    into[head + middle :] = after[: len(target) - head - middle].data
    return count >= skipped + len(target)
