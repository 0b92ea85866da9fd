"""Frameworks take long to import, so a test's ranks import one once, and fork for each program they run."""

import functools
import gc
import importlib
import os
import pickle
import runpy
import signal
import socket
import sys
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

import tensoryard as ty
from tests.launch import run_ranks

EXAMPLES = Path(__file__).parents[3] / "examples"
COUNT, GLOBAL_BATCH, STEPS, EPOCHS = 19, 4, 5, 3  # On two ranks the last step has one sample of padding.


@functools.cache
def table():
    schema = {"x": ty.Array("float32", (1,)), "label": ty.Array("float32"), "note": ty.Text()}
    records = [{"x": [float(n)], "label": float(n * n % 7), "note": "unused"} for n in range(COUNT)]
    return ty.pack(records, None, schema, workers=0)


def loader(order="random", **options):
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    return ty.Loader(table(), GLOBAL_BATCH // ranks, order, seed=3, workers=1, **options)


def mixture(weight=1, size=12, **options):
    """In order, so that each source's samples count up: "low" from 0, and "high" from 100."""
    sources = {"low": (_counting(0), weight), "high": (_counting(100), 1)}
    return ty.Loader(ty.mix(sources, size=size), loader().batch_size, workers=1, **options)


@functools.cache
def _counting(first):
    schema = {"x": ty.Array("float32", (1,)), "label": ty.Array("float32")}
    return ty.pack([{"x": [float(first + n)], "label": 0.0} for n in range(100)], None, schema, workers=0)


def of_all_ranks(batches):
    """Each step's samples, from all ranks in turn."""
    if not dist.is_initialized():
        return batches
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, batches)
    return [[n for batch in step for n in batch] for step in zip(*gathered, strict=True)]


def check_sources_in_order(batches, count):
    seen = [n for batch in batches for n in batch]
    low, high = [n for n in seen if n < 100], [n - 100 for n in seen if n >= 100]
    assert (low, high) == (list(range(len(low))), list(range(count - len(low))))


def dataloader(order="sequential", count=COUNT):
    """The same records for torch's DataLoader, which each framework shards by itself."""
    records = [{"x": record["x"], "label": record["label"]} for record in table()][:count]
    return torch.utils.data.DataLoader(records, loader().batch_size, shuffle=order == "random")


def tensor_parallel_config():
    """All ranks share the model. Accelerate allows that only on GPUs, but its loaders work alike on a CPU."""
    import accelerate

    accelerate.Accelerator.multi_device = True  # This is a fork, with a class of its own.
    return accelerate.ParallelismConfig(tp_size=int(os.environ.get("WORLD_SIZE", 1)))


def samples(x):
    return x.flatten().long().tolist()


def plain_loop(limit=STEPS):
    """This rank's samples at each step of a loop without a framework."""
    batches = loader()
    return [samples(batch["x"]) for _ in range(EPOCHS) for batch in list(batches)[:limit]]


def run_example(name, arguments, killed_at=None):
    """Returns the number of optimizer steps that it took."""
    steps = []

    def before_step(*_):
        steps.append(None)
        if len(steps) == killed_at:
            if dist.is_initialized():
                dist.barrier()  # A rank that dies first would make the other raise instead.
            os.kill(os.getpid(), signal.SIGKILL)

    register_optimizer_step_pre_hook(before_step)
    sys.argv = [name, *map(str, arguments)]
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return len(steps)


def example_runs(name, data, folder, killed_at):
    """An unbroken run, one that is killed, and the one that resumes it."""
    return {
        "unbroken": functools.partial(run_example, name, [data, folder / "unbroken"]),
        "killed": functools.partial(run_example, name, [data, folder / "broken"], killed_at),
        "resumed": functools.partial(run_example, name, [data, folder / "broken"]),
    }


def check_example(results, folder, saved_at):
    for own in results:
        assert own["killed"] == -signal.SIGKILL
        assert own["resumed"] == own["unbroken"] - saved_at
    unbroken, resumed = (torch.load(folder / run / "final.pt") for run in ("unbroken", "broken"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


class Results(dict):
    """A program that raised fails only the tests that ask for its result."""

    def __getitem__(self, name):
        result, failure = super().__getitem__(name)
        assert failure is None, failure
        return result


def _in_a_fork(program):
    """The program's result, or minus the signal that ended it, and its traceback if it raised."""
    with tempfile.TemporaryFile() as file:
        if not (child := os.fork()):
            # This renews torch's thread pool. Left to autograd's threads, that is a race which can abort.
            torch.set_num_threads(1)
            try:
                outcome = program(), None
            except BaseException:
                outcome = None, traceback.format_exc()
            if outcome[1]:  # Another rank may report first, and only that this one is gone.
                print(outcome[1], file=sys.stderr, flush=True)
            file.write(pickle.dumps(outcome))
            file.flush()
            os._exit(0)
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            return status, None
        file.seek(0)
        return pickle.load(file)


def _run_programs(rank, ranks, module, programs, ports):
    importlib.import_module(module)
    gc.freeze()  # The frameworks call the collector for each run, and it would visit all that they imported.
    os.environ.update(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    if ranks > 1:  # As under torchrun.
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
        os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        # Without this Lightning deletes WORLD_SIZE after a fit, and the next would run on one device.
        os.environ.update(TORCHELASTIC_RUN_ID="test", GROUP_RANK="0")
    results = {}
    for (name, program), port in zip(programs.items(), ports):
        os.environ["MASTER_PORT"] = str(port)
        results[name] = _in_a_fork(program)
    return results


def run_programs(ranks, module, programs):
    """For each rank, the results of `programs` by name. Each starts without a process group."""
    servers = [socket.create_server(("127.0.0.1", 0)) for _ in programs]
    ports = [server.getsockname()[1] for server in servers]
    for server in servers:
        server.close()
    results = run_ranks(_run_programs, ranks, ranks, module, programs, ports, with_group=False, timeout=600)
    return list(map(Results, results))
