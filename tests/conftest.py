import shutil
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, settings

from tensoryard.ranks import _exit_status

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_terminal_summary(terminalreporter):
    """Name each reason for skipping once, where pytest would name it for every place."""
    skipped = terminalreporter.stats.get("skipped", [])
    for reason, count in Counter(report.longrepr[2] for report in skipped).most_common():
        terminalreporter.write_line(f"{count} skipped: {reason.removeprefix('Skipped: ')}")


@pytest.fixture(autouse=True)
def no_unheard_loss():
    """Such a loss makes the process exit with 1. This names the test instead."""
    yield
    failed, _exit_status._failed = _exit_status._failed, set()
    assert not failed, "a writer was left open, or a failed save was not waited for"


@pytest.fixture
def small_parts(monkeypatch):
    """Parts of 20 kB, so that a small table has many."""
    monkeypatch.setattr("tensoryard.table._part_writer.PART_BYTES", 20_000)


@pytest.fixture
def location(tmp_path):
    """Where a test may create a table. The S3 tests run the tests that use this again, on a bucket."""
    return str(tmp_path / "a table")


@pytest.fixture
def big_folder(tmp_path):
    """For gigabytes: pytest would keep them for its next three runs."""
    yield tmp_path
    shutil.rmtree(tmp_path)
