"""Writes past the page cache."""

import errno
import fcntl
import os
from itertools import pairwise

import numpy as np
import pytest

import tensoryard as ty
from tensoryard._native import images
from tensoryard.storage import _direct, open_storage, suits_direct_writes, write_directly
from tests.support import instruction_set


def in_pieces(data, cuts):
    return [data[start:stop] for start, stop in pairwise([0, *cuts, len(data)])]


@pytest.mark.parametrize("size", [0, 1, 4096, 4097, 1 << 20, (2 << 20) + 8192, (3 << 20) - 1])
@pytest.mark.parametrize("name", images.instruction_sets())
def test_any_pieces_make_the_same_file(tmp_path, monkeypatch, size, name):
    monkeypatch.setattr(_direct, "_WRITE_BYTES", 1 << 20)
    random = np.random.default_rng(size)
    data = random.bytes(size)
    for count in 0, 3, 200:
        with open(tmp_path / "file", "wb") as file, instruction_set(name):
            write_directly(file.fileno(), in_pieces(data, sorted(random.integers(0, size + 1, count))))
        assert (tmp_path / "file").read_bytes() == data


def test_a_disk_that_takes_less_or_refuses_direct_writes_gets_all(tmp_path, monkeypatch):
    data, real = np.random.default_rng(0).bytes(5 << 20), os.write

    def write(descriptor, piece):
        if os.fstat(descriptor).st_size and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(descriptor, piece[: 1 << 20])

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write)
        open_storage(tmp_path).uncached().write("file", [data], len(data))
    assert (tmp_path / "file").read_bytes() == data


def test_a_large_save_to_a_disk_goes_past_the_page_cache(tmp_path, monkeypatch):
    if not suits_direct_writes(str(tmp_path)):
        pytest.skip("needs a temporary folder on a disk")
    direct, real = [], os.write

    def write(descriptor, piece):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            direct.append(len(piece))
        return real(descriptor, piece)

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write)
        ty.save({"w": np.ones(9 << 20, np.uint8)}, tmp_path)
    assert abs(sum(direct) - (9 << 20)) < 8192
    assert ty.load(tmp_path)["w"].all()
