"""Reading more from a disk than memory can keep."""

from __future__ import annotations

import errno
import os
import resource
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from tensoryard.storage._local import LocalFolder
from tensoryard.storage._protocol import Range, Storage
from tensoryard.storage._threads import for_each, pieces_of

_READS_AT_ONCE = 8
_READ_BYTES = 1 << 20
_ALIGNMENT = 4096  # Of a direct read's offset, size and memory.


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
        """False if the read came back short, whatever the reason."""
        name, start, into = request
        skipped = start % _ALIGNMENT
        size = -(-(skipped + len(into)) // _ALIGNMENT) * _ALIGNMENT
        scratch = np.empty(size + _ALIGNMENT, np.uint8)
        scratch = scratch[-scratch.ctypes.data % _ALIGNMENT :][:size]
        descriptor = os.open(self.where(name), os.O_RDONLY | os.O_DIRECT)
        try:
            count = os.preadv(descriptor, [scratch.data], start - skipped)
        finally:
            os.close(descriptor)
        np.frombuffer(into, np.uint8)[:] = scratch[skipped : skipped + len(into)]  # Without the GIL.
        return count >= skipped + len(into)


def uncached(storage: Storage) -> Storage:
    """The same files, for bytes that are read once: many ranges at a time, and never mapped."""
    return _UncachedFolder(storage.path) if isinstance(storage, LocalFolder) else storage
