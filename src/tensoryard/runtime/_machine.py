"""What the machine allows this process, and one rank's share of that."""

from __future__ import annotations

import math
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

# Of torchrun (also Accelerate, DeepSpeed and Ray), Open MPI, and MPICH or Intel MPI.
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def usable_cores(root: str = "/") -> int:
    """The cores that this process may run on, or its CPU quota if that is less."""
    return min([_cores_of(0), *_cpu_quotas(root)])


def usable_memory(root: str = "/") -> int:
    """The bytes of memory that this process may use, as far as the system tells."""
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    return min(limit for limit in (installed, *limits, *_memory_limits(root)) if limit > 0)


def local_ranks() -> int:
    """How many ranks of this job run on this machine."""
    return _launched_ranks() or _slurm_tasks() or _inferred_ranks()


def rank_cores(root: str = "/") -> int:
    """This rank's share of the job's cores. One that is bound to some may have its share already."""
    own = of_job = _cores_of(0)
    if _launched_ranks():
        with suppress(OSError):
            of_job = _cores_of(os.getppid())  # A launcher binds its ranks, and not itself.
    elif _slurm_tasks():
        of_job = _number("SLURM_CPUS_ON_NODE") or own
    shared = min([max(of_job, own), *_cpu_quotas(root)])
    return max(1, min(own, shared // local_ranks()))


def _cores_of(process: int) -> int:
    return len(os.sched_getaffinity(process)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _number(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else None


def _launched_ranks() -> int | None:
    for name in _LOCAL_SIZES:
        if text := os.environ.get(name, "").strip():
            if not _number(name):
                raise ValueError(f"{name} is {text!r}; set it to the number of ranks on this machine")
            return int(text)
    return None


def _slurm_tasks() -> int | None:
    """The tasks that `srun` has started on this node, if they are several. It lists them as "4(x2),3"."""
    node = _number("SLURM_NODEID") or 0
    for entry in os.environ.get("SLURM_STEP_TASKS_PER_NODE", "").split(","):
        tasks, _, nodes = entry.removesuffix(")").partition("(x")
        if not tasks.isdecimal():
            break
        node -= int(nodes or 1)
        if node < 0:
            return int(tasks) if int(tasks) > 1 else None  # A single task may start ranks of its own.
    return None


def _inferred_ranks() -> int:
    """For launchers that do not tell, such as Lightning's and torch.multiprocessing.spawn."""
    if dist.is_available() and dist.is_initialized():
        rank, world_size = dist.get_rank(), dist.get_world_size()
    else:
        rank, world_size = _number("RANK") or 0, _number("WORLD_SIZE") or 1
    if world_size == 1:
        return 1
    node, local_rank = _number("NODE_RANK"), _number("LOCAL_RANK")
    if node and local_rank is not None and rank > local_rank:
        return max(1, (rank - local_rank) // node)
    # The first node cannot tell how many others there are, but it runs no more ranks than it has GPUs.
    return min(world_size, torch.cuda.device_count() or world_size)


def _cgroups(root: str, controller: str) -> Iterator[Path]:
    """The folders of this process's control group and those above it, in either version."""
    with suppress(OSError):
        for line in Path(root, "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                for folder in Path(group), *Path(group).parents:
                    yield Path(f"{root}/sys/fs/cgroup/{controllers}{folder}")


def _memory_limits(root: str) -> Iterator[int]:
    for folder in _cgroups(root, "memory"):
        for name in "memory.max", "memory.limit_in_bytes":
            with suppress(OSError, ValueError):  # "max" is no limit.
                yield int((folder / name).read_text())


def _cpu_quotas(root: str) -> Iterator[int]:
    """In cores, rounded up."""
    for folder in _cgroups(root, "cpu"):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:  # "max" and -1 are no limit.
                    yield math.ceil(quota / period)
