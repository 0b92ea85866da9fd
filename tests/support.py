"""Small tools that several test files use."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from tensoryard._native import images


def sample_data(name):
    """A folder of other people's files under $TENSORYARD_DATA; the test is skipped without it."""
    folder = Path(os.environ.get("TENSORYARD_DATA", "")) / name
    if "TENSORYARD_DATA" not in os.environ or not folder.is_dir():
        pytest.skip(f"set TENSORYARD_DATA to a folder that holds {name}/")
    return folder


def require(present, install_command):
    """Skip a test whose server or package is absent, except in CI, which installs them all."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs: {install_command}")


@contextmanager
def instruction_set(name):
    """Runs the kernels of one of `images.instruction_sets()`, in place of the best."""
    images.use_instruction_set(name)
    try:
        yield
    finally:
        images.use_instruction_set(images.instruction_sets()[-1])


def flip_bit(path, position):
    with open(path, "r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 1]))


def memory_mb(kind, process="self"):
    """A figure of a process from /proc: VmRSS, VmHWM (its peak), RssAnon (the heap)..."""
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(kind + ":")) / 1024


def reset_peak_memory():
    Path("/proc/self/clear_refs").write_text("5")
