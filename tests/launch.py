"""Real processes for tests, forked from a server that has imported torch once."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

processes = multiprocessing.get_context("forkserver")
_OURS = [f"tensoryard.{package}" for package in ("checkpoint", "loader", "packing", "transfer")]
processes.set_forkserver_preload([*_OURS, "pytest", "torch._dynamo", "torch.distributed.checkpoint"])


class Died:
    """Stands for the result of a rank that ended without one."""

    def __init__(self, exit_code):
        self.exit_code = exit_code

    def __repr__(self):
        return f"Died({self.exit_code})"


def _run_rank(function, args, rank, world_size, folder, environment, with_group):
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    try:
        if with_group:
            address = f"file://{folder}/rendezvous"
            timeout = timedelta(seconds=120)
            dist.init_process_group("gloo", address, timeout, world_size=world_size, rank=rank)
        outcome = pickle.dumps((function(rank, *args), None))
    except BaseException:
        outcome = pickle.dumps((None, traceback.format_exc()))
    Path(folder, f"{rank}.draft").write_bytes(outcome)
    Path(folder, f"{rank}.draft").rename(Path(folder, f"{rank}.result"))
    time.sleep(600)  # Until killed: leaving early would cut the connections of ranks that still work.


def run_ranks(function, world_size, *args, with_group=True, may_die=False, timeout=180):
    """Call `function(rank, *args)` in `world_size` processes that form a gloo group; return the results.

    An exception on a rank fails the test. So does a rank's death, unless `may_die`: its result is a `Died`.
    """
    with tempfile.TemporaryDirectory() as folder:
        shared = (world_size, folder, dict(os.environ), with_group)
        ranks = [
            processes.Process(target=_run_rank, args=(function, args, r, *shared)) for r in range(world_size)
        ]
        results, deadline = {}, time.monotonic() + timeout
        try:
            for process in ranks:
                process.start()
            while waiting := [rank for rank in range(world_size) if rank not in results]:
                assert time.monotonic() < deadline, f"ranks {waiting} hang"
                time.sleep(0.01)
                for rank in waiting:
                    exit_code = ranks[rank].exitcode
                    if (result := Path(folder, f"{rank}.result")).exists():
                        results[rank], failure = pickle.loads(result.read_bytes())
                        assert failure is None, f"rank {rank} raised:\n{failure}"
                    elif exit_code is not None:
                        assert may_die, f"rank {rank} died with exit code {exit_code}"
                        results[rank] = Died(exit_code)
        finally:
            for process in ranks:
                if process.pid is not None:
                    process.kill()
                    process.join()
    return [results[rank] for rank in range(world_size)]


def run_alone(function, *args, **options):
    """Call `function(*args)` in a fresh process without a group."""
    return run_ranks(_without_rank, 1, function, *args, with_group=False, **options)[0]


def _without_rank(_rank, function, *args):
    return function(*args)
