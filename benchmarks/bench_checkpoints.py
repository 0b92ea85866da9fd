"""Saving and loading beside torch.distributed.checkpoint (DCP), both with fsync; ours with checksums."""

import math
import os
import shutil
import statistics
import threading
import time
import warnings
from collections import defaultdict
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import tensoryard as ty
from benchmarks.harness import Figure, timed
from tensoryard.checkpoint.save import _plan_cache
from tensoryard.checkpoint.save._chunk_writer import DISK_WRITERS
from tensoryard.checkpoint.save._freeing import wait_for_freeing
from tensoryard.format import PART_BYTES
from tensoryard.runtime import PAGE, for_each, zeroed_pages
from tensoryard.storage import LocalFolder
from tests.launch import run_alone, run_ranks
from tests.support import memory_mb, reset_peak_memory

_BLOCK = [(768,)] * 6 + [(2304,), (3072,), (2304, 768), (768, 768), (3072, 768), (768, 3072)]
_GPT2 = [(50257, 768), (1024, 768), (768,), (768,), *_BLOCK * 12]
LARGE = _GPT2 * 3  # GPT-2 with Adam's two moments: 1.5 GB in 444 tensors.
MANY = [(1024,)] * 20_000


def make_state(shapes):
    """Plain tensors on one rank. On more, each holds its rows of a large state, and all of a small one."""
    if not dist.is_initialized() or shapes is MANY:
        return {f"t{n}": torch.full(shape, float(n)) for n, shape in enumerate(shapes)}
    mesh, state = init_device_mesh("cpu", (dist.get_world_size(),)), {}
    for n, shape in enumerate(shapes):
        whole = torch.empty(shape, device="meta")
        local = torch.full(whole.chunk(mesh.size())[dist.get_rank()].shape, float(n))
        state[f"t{n}"] = DTensor.from_local(local, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())
    return state


def together(work):
    """Seconds from the first rank's start to the last one's end."""
    barrier = dist.barrier if dist.is_initialized() else lambda: None
    barrier()
    return timed(lambda: (work(), barrier()))


def extra_mb(work):
    reset_peak_memory()
    before = memory_mb("VmRSS")
    work()
    return memory_mb("VmHWM") - before


def locals_of(state):
    return [value.to_local() if isinstance(value, DTensor) else value for value in state.values()]


def write_plainly(data, folder, flags):
    """What the disk takes: as many files and writers as in a save, with a sync and nothing else."""
    folder.mkdir(parents=True)

    def write(start):
        descriptor = os.open(folder / str(start), os.O_WRONLY | os.O_CREAT | flags)
        part = data[start : start + PART_BYTES]
        for at in range(0, len(part), 4 << 20):
            os.write(descriptor, part[at : at + (4 << 20)])
        os.fsync(descriptor)
        os.close(descriptor)

    for_each(write, range(0, len(data), PART_BYTES), DISK_WRITERS)


def plain_writers(state, folder):
    """Buffered and direct. They get the state's bytes in one run of huge pages, which needs no copy."""
    tensors = [tensor.flatten().view(torch.uint8) for tensor in locals_of(state)]
    size = sum(map(len, tensors))
    data = zeroed_pages(size + -size % PAGE)
    torch.cat(tensors, out=torch.from_numpy(data[:size]))
    ways = {"buffered": 0, "direct": os.O_DIRECT}
    return {name: partial(write_plainly, data, folder / name, flags) for name, flags in ways.items()}


def remove(folder):
    """The sync is so that the next writer does not pay for this."""
    shutil.rmtree(folder, ignore_errors=True)
    descriptor = os.open(folder.parent, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def forget(folder):
    """Drop its files from the page cache."""
    for path in folder.iterdir():
        with open(path) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cache(folder):
    for path in folder.iterdir():
        with open(path, "rb", buffering=0) as file:
            while file.read(4 << 20):
                pass


def measure(rank, scratch, workload):
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    torch.set_num_threads(1 if dist.is_initialized() else 2)
    is_large = workload == "large"
    state = make_state(LARGE if is_large else MANY)
    ours, theirs, plain = scratch / "ours", scratch / "theirs", scratch / f"plain {rank}"
    writers = plain_writers(state, plain) if is_large else {}
    samples = defaultdict(list)

    def on_first(work, *arguments):
        together(lambda: rank == 0 and work(*arguments))

    def save_and_load(who, folder, save, load):
        samples[f"{who} save"].append(together(save))
        if is_large:
            on_first(forget, folder)
            samples[f"{who} cold load"].append(together(load))
            on_first(cache, folder)
        samples[f"{who} load"].append(together(load))
        on_first(remove, folder)

    for round_ in range(3):
        for name, write in writers.items():
            samples[name].append(together(write))
            together(partial(remove, plain))
        _plan_cache._last = None  # As in a job's first save.
        save_and_load("our", ours, lambda: ty.save(state, ours), lambda: ty.load(ours, into=state))
        if is_large or round_ == 0:
            save_and_load(
                "DCP",
                theirs,
                lambda: dcp.save(state, storage_writer=dcp.FileSystemWriter(theirs, thread_count=2)),
                lambda: dcp.load(state, storage_reader=dcp.FileSystemReader(theirs)),
            )
    results = {name: statistics.median(seconds) for name, seconds in samples.items()}
    save, load = partial(ty.save, state, ours), partial(ty.load, ours, into=state)
    save()
    results["save again"] = statistics.median(together(save) for _ in range(3))
    if is_large:
        results["memory"] = max(extra_mb(save), extra_mb(load))
        results["stall"] = stall_over_memcpy(state, ours)
    on_first(remove, ours)
    return results


def stall_over_memcpy(state, path):
    source = torch.ones(sum(tensor.numel() for tensor in locals_of(state)))
    target, stalls, copies = torch.zeros_like(source), [], []
    for _ in range(4):
        copies.append(together(lambda: target.copy_(source)))
        start = time.perf_counter()
        saving = ty.save_async(state, path)
        stalls.append(time.perf_counter() - start)
        saving.wait()
    return statistics.median(stalls[1:]) / statistics.median(copies[1:])


def replacing(rank, scratch):
    """Each save replaces the last, of 600 MB, and so also deletes it."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled|Detected an existing")
    state, writer = make_state(_GPT2 + _BLOCK * 4), partial(dcp.FileSystemWriter, thread_count=2)
    ours, freeing, theirs = [], [], []
    for _ in range(6):
        ours.append(timed(lambda: ty.save(state, scratch / "replaced")))
        freeing.append(timed(wait_for_freeing))  # Apart, so that it does not slow DCP down.
        theirs.append(timed(lambda: dcp.save(state, storage_writer=writer(scratch / "replaced by DCP"))))
    return [statistics.median(seconds[1:]) for seconds in (ours, freeing, theirs)]


def staging(scratch):
    """How long saves of 500 MB hold training up, where the folder is ten times slower than the stage."""
    state, real = make_state(_GPT2), LocalFolder.write
    size, line = sum(tensor.nbytes for tensor in state.values()), threading.Lock()
    checkpoints = ty.Checkpoints(scratch / "slow", keep=1, stage=scratch / "stage")
    local, staged, committed = [], [], []

    def slow_write(storage, name, chunks, file_size):
        with line:
            time.sleep(10 * local[-1] * file_size / size)
        real(storage, name, chunks, file_size)

    for step in range(3):
        local.append(timed(lambda: ty.save(state, scratch / "local")))
        remove(scratch / "local")
        with mock.patch.object(LocalFolder, "write", slow_write):
            staged.append(timed(partial(checkpoints.save, step, state)))
            committed.append(staged[-1] + timed(checkpoints.wait))
        remove(scratch / "slow")
    return [statistics.median(seconds) for seconds in (local, staged, committed)]


def run(scratch):
    for workload, save_target, load_target in (("large", 1.6, 4), ("many tensors", 8, 8)):
        for ranks in (1, 2):
            found = run_ranks(measure, ranks, scratch, workload, with_group=ranks > 1, timeout=600)[0]
            label = f"{workload}, {ranks} rank{'s' * (ranks > 1)}"
            for verb, target in (("save", save_target), ("load", load_target), ("cold load", None)):
                if seconds := found.get(f"our {verb}"):
                    yield Figure(f"{label}: {verb}", seconds, "s")
                    yield Figure(f"{label}: {verb}, against DCP", found[f"DCP {verb}"] / seconds, "x", target)
            yield Figure(f"{label}: save again, over the last", found["save again"], "s")
            if workload == "large":
                megabytes = sum(4 * math.prod(shape) for shape in LARGE) / 1e6
                for way in "buffered", "direct":
                    yield Figure(f"{label}: the disk's own rate, {way}", megabytes / found[way], "MB/s")
                share = 100 * min(found["buffered"], found["direct"]) / found["our save"]
                yield Figure(f"{label}: save, against the faster of those", share, "%", at_least=90)
                yield Figure(f"{label}: stall of save_async", found["stall"], "memcpys", at_most=1.5)
                yield Figure(f"{label}: memory beyond the state", found["memory"], "MB", at_most=256)
    local, staged, committed = run_alone(staging, scratch, timeout=600)
    yield Figure("500 MB through a stage to a 10x slower folder: stall", staged / local, "saves", at_most=1)
    yield Figure("  until the commit", committed / local, "saves")
    ((ours, freeing, theirs),) = run_ranks(replacing, 1, scratch, with_group=False, timeout=600)
    yield Figure("replacing 600 MB, 1 rank: against DCP", theirs / ours, "x", at_least=1.2)
    yield Figure("  until the old one's room is free too", theirs / (ours + freeing), "x")
