"""This process's share of the machine."""

from __future__ import annotations

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def local_ranks() -> int:
    """How many ranks the launcher has started on this machine."""
    text = os.environ.get("LOCAL_WORLD_SIZE", "").strip() or "1"
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"LOCAL_WORLD_SIZE is {text!r}; set it to the number of ranks on this machine")
    return int(text)


def usable_memory(root: str = "/") -> int:
    """The bytes of memory that this process may use, as far as the system tells."""
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    return min(limit for limit in (installed, *limits, *_cgroup_limits(root)) if limit > 0)


def _cgroup_limits(root: str) -> Iterator[int]:
    """The memory limits of this process's control group and those above it, in either version."""
    with suppress(OSError):
        for line in Path(root, "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controllers)
            for folder in (Path(group), *Path(group).parents) if name else ():
                with suppress(OSError, ValueError):  # "max" is no limit.
                    yield int(Path(f"{root}/sys/fs/cgroup/{controllers}{folder}/{name}").read_text())
