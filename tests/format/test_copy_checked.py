"""The kernel that checks blocks and copies out of them in one pass."""

import numpy as np
import pytest

from tensoryard._native import images
from tensoryard._native.checksums import copy_checked, of_blocks
from tests.support import instruction_set

BLOCK = 4096


@pytest.mark.parametrize("name", images.instruction_sets())
def test_spans_get_the_bytes_of_good_blocks_and_no_others(name):
    random = np.random.default_rng(0)
    for round_ in range(200):
        data = random.integers(1, 256, random.integers(1, 8 * BLOCK), np.uint8)
        checksums, count = of_blocks(data, BLOCK), random.integers(0, 6)
        starts = np.sort(random.integers(0, len(data), count))  # They may overlap.
        sizes, shifts = random.integers(0, len(data) - starts + 1), random.integers(0, 64, count)
        damaged, good = -1, len(data)
        if round_ % 2:
            data[place := random.integers(len(data))] ^= 1
            damaged, good = place // BLOCK, place // BLOCK * BLOCK
        found, expected = np.zeros((2, count, len(data) + 128), np.uint8)
        for row, start, size, shift in zip(expected, starts, sizes, shifts):
            copied = data[start : min(start + size, good)]
            row[shift : shift + len(copied)] = copied
        targets = np.array([row.ctypes.data for row in found], np.int64) + shifts
        with instruction_set(name):
            assert copy_checked(data, BLOCK, checksums, starts, sizes, targets) == damaged
        assert np.array_equal(found, expected)


@pytest.mark.parametrize("starts, sizes", [([-1], [1]), ([5, 4], [1, 1]), ([0], [101]), ([0], [-1])])
def test_spans_outside_the_data_or_out_of_order_are_refused(starts, sizes):
    data = bytes(100)
    with pytest.raises(IndexError, match="a span"):
        copy_checked(data, BLOCK, of_blocks(data, BLOCK), *np.array([starts, sizes, starts]))
