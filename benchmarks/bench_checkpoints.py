"""Saving and loading beside torch.distributed.checkpoint (DCP), both with fsync; ours with checksums."""

import shutil
import statistics
import time
import warnings
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import tensoryard as ty
from benchmarks.harness import Figure, timed
from tensoryard.checkpoint.save import _plan_cache
from tensoryard.checkpoint.save._freeing import wait_for_freeing
from tests.launch import run_ranks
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


def measure(rank, scratch, workload, dcp_rounds):
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    torch.set_num_threads(1 if dist.is_initialized() else 2)
    state = make_state({"large": LARGE, "many tensors": MANY}[workload])
    ours, theirs = scratch / "ours", scratch / "theirs"
    contenders = {
        "save": lambda: ty.save(state, ours),
        "DCP save": lambda: dcp.save(state, storage_writer=dcp.FileSystemWriter(theirs, thread_count=2)),
        "load": lambda: ty.load(ours, into=state),
        "DCP load": lambda: dcp.load(state, storage_reader=dcp.FileSystemReader(theirs)),
    }

    def clear():
        for folder in (ours, theirs) if rank == 0 else ():
            shutil.rmtree(folder, ignore_errors=True)

    samples = {name: [] for name in contenders}
    for round_ in range(3):
        together(clear)
        _plan_cache._last = None  # As in a job's first save.
        for name, work in contenders.items():
            if round_ < dcp_rounds or not name.startswith("DCP"):
                samples[name].append(together(work))
    results = {name: statistics.median(seconds) for name, seconds in samples.items()}
    results["save again"] = statistics.median(together(contenders["save"]) for _ in range(3))
    if workload == "large":
        results["memory"] = max(extra_mb(contenders[name]) for name in ("save", "load"))
        results["stall"] = stall_over_memcpy(state, ours)
    together(clear)
    return results


def stall_over_memcpy(state, path):
    tensors = [value.to_local() if isinstance(value, DTensor) else value for value in state.values()]
    source = torch.ones(sum(tensor.numel() for tensor in tensors))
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


def run(scratch):
    for workload, dcp_rounds, save_target, load_target in (("large", 3, 1.2, 2), ("many tensors", 1, 8, 8)):
        for ranks in (1, 2):
            found = run_ranks(
                measure, ranks, scratch, workload, dcp_rounds, with_group=ranks > 1, timeout=600
            )[0]
            label = f"{workload}, {ranks} rank{'s' * (ranks > 1)}"
            for verb, target in (("save", save_target), ("load", load_target)):
                yield Figure(f"{label}: {verb}", found[verb], "s")
                yield Figure(f"{label}: {verb}, against DCP", found[f"DCP {verb}"] / found[verb], "x", target)
            yield Figure(f"{label}: save again, over the last", found["save again"], "s")
            if workload == "large":
                yield Figure(f"{label}: stall of save_async", found["stall"], "memcpys", at_most=1.5)
                yield Figure(f"{label}: memory beyond the state", found["memory"], "MB", at_most=256)
    ((ours, freeing, theirs),) = run_ranks(replacing, 1, scratch, with_group=False, timeout=600)
    yield Figure("replacing 600 MB, 1 rank: against DCP", theirs / ours, "x", at_least=1.2)
    yield Figure("  until the old one's room is free too", theirs / (ours + freeing), "x")
