"""A rank's share of the machine, under each launcher."""

import os

import pytest

import tensoryard as ty
from tensoryard.runtime import local_ranks, rank_cores, usable_cores
from tests.launch import run_ranks
from tests.samples import numbers

SRUN = {"SLURM_STEP_TASKS_PER_NODE": "8(x2),4", "SLURM_CPUS_ON_NODE": "64"}
LIGHTNING = {"WORLD_SIZE": "16", "LOCAL_RANK": "1", "NODE_RANK": "0"}


@pytest.mark.parametrize(
    ("environment", "gpus", "bound_to", "ranks", "cores"),
    [
        ({}, 8, 64, 1, 64),
        ({"LOCAL_WORLD_SIZE": "8"}, 8, 64, 8, 8),
        pytest.param({"LOCAL_WORLD_SIZE": "8"}, 8, 32, 8, 8, id="torchrun --numa-binding node"),
        pytest.param({"LOCAL_WORLD_SIZE": "8"}, 8, 8, 8, 8, id="torchrun --numa-binding exclusive"),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 8, 1, 4, 1),
        ({**SRUN, "SLURM_NODEID": "1"}, 8, 64, 8, 8),
        pytest.param({**SRUN, "SLURM_NODEID": "2"}, 1, 16, 4, 16, id="srun --cpus-per-task"),
        pytest.param(
            {"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "LOCAL_WORLD_SIZE": "2"}, 2, 64, 2, 32, id="both"
        ),
        ({**LIGHTNING, "WORLD_SIZE": "4"}, 8, 64, 4, 16),
        (LIGHTNING, 8, 64, 8, 8),
        (LIGHTNING, 0, 32, 16, 2),
        ({**LIGHTNING, "NODE_RANK": "3", "RANK": "13"}, 8, 64, 4, 16),
    ],
)
def test_a_rank_takes_its_share_of_64_cores(environment, gpus, bound_to, ranks, cores, monkeypatch, tmp_path):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(64 if process else bound_to))
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    assert (local_ranks(), rank_cores(str(tmp_path))) == (ranks, cores)


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/pod/box", {"pod/cpu.max": "750000 100000\n", "pod/box/cpu.max": "max 100000\n"}),
        (
            "3:cpu,cpuacct:/pod",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "400000\n",
                "cpu,cpuacct/cpu.cfs_period_us": "50000\n",
                "cpu,cpuacct/pod/cpu.cfs_quota_us": "-1\n",
                "cpu,cpuacct/pod/cpu.cfs_period_us": "100000\n",
            },
        ),
    ],
)
def test_the_ranks_share_a_cpu_quota(line, files, monkeypatch, tmp_path):
    files = {"proc/self/cgroup": f"{line}\n", **{f"sys/fs/cgroup/{name}": files[name] for name in files}}
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(64))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert (usable_cores(str(tmp_path)), rank_cores(str(tmp_path))) == (8, 2)


def shares(_rank):
    loader = ty.Loader(numbers(4), 1)
    return loader.workers, loader.read_ahead


def test_ranks_that_no_launcher_has_counted_share_too(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    workers, read_ahead = shares(0)
    assert workers == min(usable_cores(), 16) and "LOCAL_WORLD_SIZE" not in os.environ
    assert run_ranks(shares, 2) == [(min(max(1, usable_cores() // 2), 16), read_ahead // 2)] * 2
