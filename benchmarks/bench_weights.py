"""Fine-tuning: loading a Hugging Face folder beside torch's reader, and saving when little has changed."""

import re
import shutil
import statistics
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, empty

import tensoryard as ty
from benchmarks.bench_checkpoints import LARGE, together
from benchmarks.harness import Figure
from tests.launch import run_alone, run_ranks

ROUNDS = 5


def io_bytes(kind):
    """What this process has passed through read or write calls: "rchar" or "wchar"."""
    return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())[kind])


def empty_state():
    """Row shards in fresh memory, as a model has after `to_empty`."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return {f"t{n}": empty(shape, device_mesh=mesh, placements=[Shard(0)]) for n, shape in enumerate(LARGE)}


def local_bytes(state):
    return sum(tensor.to_local().nbytes for tensor in state.values())


def loading(rank, folder):
    warnings.filterwarnings("ignore", "torch.distributed is disabled")

    def by_torch(threads):
        dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(folder), thread_count=threads))

    contenders = {
        "ours": lambda: ty.load(folder, into=state),
        "HuggingFaceStorageReader": lambda: by_torch(threads=1),
        "it with 2 threads": lambda: by_torch(threads=2),
    }
    samples, share = {name: [] for name in contenders}, 0
    for _ in range(ROUNDS):
        for name, work in contenders.items():
            state, before = empty_state(), io_bytes("rchar")
            samples[name].append(together(work))
            assert state["t9"].to_local().flatten()[-1] == 9
            if name == "ours":
                share = (io_bytes("rchar") - before) / local_bytes(state)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}, share


def saving(rank, folder):
    """Small adapters between the frozen tensors, as in LoRA, make up 1% of the state."""
    state = {}
    for name, frozen in empty_state().items():
        frozen.to_local().uniform_()
        state[name] = frozen
        state[f"{name}.adapter"] = DTensor.from_local(
            torch.rand(frozen.numel() // 99 // dist.get_world_size()), frozen.device_mesh, [Shard(0)]
        )
    runs = {
        name: ty.Checkpoints(folder / name, keep=1, incremental=name == "linked")
        for name in ("full", "linked")
    }
    samples = {name: [] for name in runs}
    for step in range(ROUNDS + 1):
        for name in state.keys() if step else ():
            if name.endswith("adapter"):
                state[name].to_local().uniform_()
        for name, checkpoints in runs.items():
            before = io_bytes("wchar")
            samples[name].append(together(lambda: (checkpoints.save(step, state), checkpoints.wait())))  # noqa: B023
            written = (io_bytes("wchar") - before) / local_bytes(state)
    return {name: statistics.median(seconds[1:]) for name, seconds in samples.items()}, written


def resident_bytes(kind):
    """Now, "VmRSS", or at most since the last reset, "VmHWM"."""
    return 1024 * int(re.search(rf"{kind}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measured(work):
    """Seconds, and the most memory that it held beyond what it leaves."""
    Path("/proc/self/clear_refs").write_text("5")
    start = time.perf_counter()
    work()
    return time.perf_counter() - start, resident_bytes("VmHWM") - resident_bytes("VmRSS")


def fused_experts(folder):
    """A Mixtral of 0.8 GB, whose largest fused tensor has 512 MB."""
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(vocab_size=1000, hidden_size=1024, intermediate_size=8192, num_hidden_layers=1)
    with torch.device("meta"):
        source, model = MixtralForCausalLM(config), MixtralForCausalLM(config)
    ty.save(source.to_empty(device="cpu"), folder / "run")
    del source
    ty.export(folder / "run", folder / "first")  # Which also imports what it needs.
    _, exporting = measured(lambda: ty.export(folder / "run", folder / "hub"))
    seconds, loading = measured(lambda: ty.load(folder / "hub", into=model))
    theirs, _ = measured(lambda: MixtralForCausalLM.from_pretrained(folder / "hub"))
    return theirs / seconds, loading / 1e6, exporting / 1e6


def run(scratch):
    ratio, loading_mb, exporting_mb = run_alone(fused_experts, scratch / "experts", timeout=600)
    shutil.rmtree(scratch / "experts")
    yield Figure("Mixtral of 0.8 GB into the meta device, against from_pretrained", ratio, "x")
    yield Figure("  memory beyond the model", loading_mb, "MB", at_most=256)
    yield Figure("  memory of its export", exporting_mb, "MB", at_most=256)
    ty.save({f"t{n}": torch.full(shape, float(n)) for n, shape in enumerate(LARGE)}, scratch / "source")
    ty.export(scratch / "source", scratch / "hub", max_shard_size="500MB")
    shutil.rmtree(scratch / "source")
    for ranks in (1, 2):
        label = f"{ranks} rank{'s' * (ranks > 1)}"
        seconds, shares = zip(*run_ranks(loading, ranks, scratch / "hub", timeout=600))
        yield Figure(f"Hugging Face folder of 1.5 GB, {label}: load", seconds[0]["ours"], "s")
        for peer in list(seconds[0])[1:]:
            yield Figure(f"  against {peer}", seconds[0][peer] / seconds[0]["ours"], "x", 2)
        yield Figure("  bytes read, to a rank's share", max(shares), "x", at_most=1.1)
        seconds, shares = zip(*run_ranks(saving, ranks, scratch / label, timeout=600))
        shutil.rmtree(scratch / label)
        yield Figure(f"1% of 1.5 GB changes, {label}: incremental save", seconds[0]["linked"], "s")
        yield Figure(
            "  time, to a full save's", seconds[0]["linked"] / seconds[0]["full"], "x", at_most=0.333
        )
        yield Figure("  bytes written, to the state's", 100 * max(shares), "%", at_most=3)
