"""Reading and writing a disk past the page cache."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from tensoryard._native.files import fill_buffer
from tensoryard.runtime import PAGE, BufferPool, aligned
from tensoryard.storage._protocol import Buffer

_WRITE_BYTES = 4 << 20
_LONGEST_COPY_WITH_GIL = 256 << 10  # To let go of it can cost more than such a copy.
_O_DIRECT = getattr(os, "O_DIRECT", 0)
# The types that statfs gives for ext4, XFS, F2FS, btrfs, ZFS, and the overlay that is a container's root.
_DISK_FILE_SYSTEMS = (0xEF53, 0x58465342, 0xF2F52010, 0x9123683E, 0x2FC12FC1, 0x794C7630)

_buffers = BufferPool()


def read_directly(path: str, start: int, into: memoryview) -> bool:
    """Fill `into`. False if the file system has no direct reads, or the read came back short.

    Whole pages are read straight into place if `into` lies in its pages as the bytes do in the file's.
    """
    if not _O_DIRECT:
        return False
    target, skipped = np.frombuffer(into, np.uint8), start % PAGE
    head = min(-start % PAGE, len(target))
    middle = (len(target) - head) // PAGE * PAGE if target.ctypes.data % PAGE == skipped else 0
    ends = aligned(-(-(skipped + len(target) - middle) // PAGE) * PAGE)
    before, after = ends[: skipped + head], ends[skipped + head :]
    buffers = [before.data, target[head : head + middle].data, after.data] if middle else [ends.data]
    try:
        with open(os.open(path, os.O_RDONLY | _O_DIRECT), "rb", buffering=0) as file:
            count = os.preadv(file.fileno(), buffers, start - skipped)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    into[:head] = before[skipped:].data
    into[head + middle :] = after[: len(target) - head - middle].data
    return count >= skipped + len(target)


def suits_direct_writes(folder: str) -> bool:
    """A network disk does better with buffered writes, which its client gathers and overlaps."""
    status = (ctypes.c_ulong * 32)()  # Room for a struct statfs, which begins with the type.
    return ctypes.CDLL(None).statfs(os.fsencode(folder), status) == 0 and status[0] in _DISK_FILE_SYSTEMS


def write_directly(descriptor: int, chunks: Iterable[Buffer]) -> None:
    """Fill an empty file. Only its last page is cached, unless the file system has no direct writes.

    The bytes go through a buffer, since they seldom lie in their pages as they will in the file's.
    """
    buffer, filled = _buffers.take(_WRITE_BYTES), 0
    _set_direct(descriptor, True)
    view = buffer.data
    for chunk in chunks:
        rest = memoryview(chunk)
        while piece := rest[: _WRITE_BYTES - filled]:
            if len(piece) > _LONGEST_COPY_WITH_GIL:
                fill_buffer(buffer, filled, piece)
            else:
                view[filled : filled + len(piece)] = piece
            rest, filled = rest[len(piece) :], filled + len(piece)
            if filled == _WRITE_BYTES:
                _write(descriptor, view)
                filled = 0
    whole_pages = filled - filled % PAGE
    _write(descriptor, view[:whole_pages])
    _set_direct(descriptor, False)
    _write(descriptor, view[whole_pages:filled])


def _set_direct(descriptor: int, is_direct: bool) -> None:
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    with suppress(OSError):  # The file system has no direct writes.
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | _O_DIRECT if is_direct else flags & ~_O_DIRECT)


def _write(descriptor: int, data: memoryview) -> None:
    while data:
        try:
            count = os.write(descriptor, data)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            _set_direct(descriptor, False)  # The disk's blocks are larger than a page, or a write was short.
            count = os.write(descriptor, data)
        data = data[count:]
