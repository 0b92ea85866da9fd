"""The benchmarks use internal names and are seldom run, so a rename would break them unnoticed."""

import importlib
import inspect

import pytest

from benchmarks.__main__ import NEED_PEERS, WORKLOADS


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.peers) if name in NEED_PEERS else name for name in WORKLOADS],
)
def test_a_workload_can_be_imported(name):
    assert inspect.isgeneratorfunction(importlib.import_module(f"benchmarks.bench_{name}").run)
