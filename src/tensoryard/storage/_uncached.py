"""Reading more from a disk than memory can keep."""

from __future__ import annotations

import errno
import os
import resource
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from tensoryard.runtime import for_each
from tensoryard.storage._local import LocalFolder
from tensoryard.storage._protocol import Range, Storage, pieces_of

_READS_AT_ONCE = 8
_READ_BYTES = 2 << 20
PAGE = 4096  # What the offset, size and memory of a direct read are aligned to.


def _cgroup_limits(root: str) -> Iterator[int]:
    """The memory limits of this process's control group and those above it, in either version."""
    with suppress(OSError):
        for line in Path(root, "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controllers)
            for folder in (Path(group), *Path(group).parents) if name else ():
                with suppress(OSError, ValueError):  # "max" is no limit.
                    yield int(Path(f"{root}/sys/fs/cgroup/{controllers}{folder}/{name}").read_text())


def usable_memory(root: str = "/") -> int:
    """The bytes of memory that this process may use, as far as the system tells."""
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    return min(limit for limit in (installed, *limits, *_cgroup_limits(root)) if limit > 0)


class _UncachedFolder(LocalFolder):
    """The page cache would cost CPU time and push out what others need, and never have a hit."""

    def map(self, name: str) -> None:
        return None

    def read_ranges(self, ranges: Sequence[Range]) -> None:
        for_each(self._read_range, pieces_of(ranges, _READ_BYTES), _READS_AT_ONCE)

    def _read_range(self, request: Range) -> None:
        try:
            if hasattr(os, "O_DIRECT") and self._read_directly(request):
                return
        except OSError as error:
            if error.errno != errno.EINVAL:  # This file system has no direct reads.
                raise
        super().read_ranges([request])

    def _read_directly(self, request: Range) -> bool:
        """False if the read came back short. Whole pages skip a copy if `into` is aligned as the file is."""
        name, start, into = request
        target, skipped = np.frombuffer(into, np.uint8), start % PAGE
        head = min(-start % PAGE, len(target))
        middle = (len(target) - head) // PAGE * PAGE if target.ctypes.data % PAGE == skipped else 0
        ends = aligned(-(-(skipped + len(target) - middle) // PAGE) * PAGE)
        pieces = [ends[: skipped + head], target[head : head + middle], ends[skipped + head :]]
        descriptor = os.open(self.where(name), os.O_RDONLY | os.O_DIRECT)
        try:
            count = os.preadv(
                descriptor, [each.data for each in (pieces if middle else [ends])], start - skipped
            )
        finally:
            os.close(descriptor)
        into[:head] = pieces[0][skipped:].data
        into[head + middle :] = pieces[2][: len(target) - head - middle].data
        return count >= skipped + len(target)


def aligned(size: int) -> np.ndarray:
    """Uninitialised bytes that start on a page."""
    memory = np.empty(size + PAGE, np.uint8)
    return memory[-memory.ctypes.data % PAGE :][:size]


def uncached(storage: Storage) -> Storage:
    """The same files, for bytes that are read once: many ranges at a time, and never mapped."""
    return _UncachedFolder(storage.path) if isinstance(storage, LocalFolder) else storage
