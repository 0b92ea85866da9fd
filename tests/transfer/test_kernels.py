import numpy as np
import pytest

from tensoryard._native import images, rows
from tensoryard.runtime._buffers import zeroed_pages
from tests.support import instruction_set

noise = np.random.default_rng(0).integers(0, 256, 18 << 20, np.uint8)


@pytest.fixture(autouse=True, params=["portable", "best"])
def kernels(request):
    with instruction_set(images.instruction_sets()[0 if request.param == "portable" else -1]):
        yield


def check_both_ways(row_bytes, count, threads, table_rows=300, gap=0, shift=0):
    """Compare whole buffers, so that a byte written beside a row shows too."""
    stride = row_bytes + gap
    table = zeroed_pages(table_rows * stride + shift)[shift:].reshape(table_rows, stride)
    table[:] = noise[: table.size].reshape(table.shape)
    index = np.random.default_rng(row_bytes).integers(0, table_rows, count)
    padded = zeroed_pages(count * row_bytes + shift + 64)[shift:]
    packed = padded[:-64].reshape(count, row_bytes)

    rows.gather(table.ctypes.data, stride, index, row_bytes, packed.ctypes.data, threads)
    assert np.array_equal(packed, table[index, :row_bytes]) and not padded[-64:].any()

    packed[:] = noise[7 : 7 + packed.size].reshape(packed.shape)
    last = np.full(table_rows, -1)
    np.maximum.at(last, index, np.arange(count))
    expected = table.copy()
    expected[last >= 0, :row_bytes] = packed[last[last >= 0]]
    rows.scatter(table.ctypes.data, stride, index, row_bytes, packed.ctypes.data, threads)
    assert np.array_equal(table, expected)


def test_every_small_row_size():
    for row_bytes in range(200):
        for count in 0, 1, 150:
            check_both_ways(row_bytes, count, threads=1, gap=row_bytes % 3, shift=row_bytes % 5)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "row_bytes, count, table_rows, gap, shift",
    [
        (1, 100_000, 20_000, 0, 0),
        (64, 270_000, 5000, 0, 0),
        (2048, 8500, 2000, 64, 0),
        (2048, 8500, 2000, 0, 8),
        (512, 34_000, 5000, 8, 0),
        (784, 22_000, 5000, 0, 0),
        (1100, 4000, 2000, 3, 1),
        (4 << 20, 4, 3, 0, 0),
    ],
)
def test_large_copies_with_repeated_indices(row_bytes, count, table_rows, gap, shift, threads):
    check_both_ways(row_bytes, count, threads, table_rows, gap, shift)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("sizes", [[], [0], [5, 0, 0, 3 << 20, 1, 0], [1000, 1025, 17 << 20, 3, 70_001]])
def test_spans_of_uneven_sizes(sizes, threads):
    sizes = np.array(sizes, np.int64)
    starts = np.cumsum(sizes + 3) - sizes
    out, expected = np.zeros((2, sizes.sum() + 100), np.uint8)
    for start, size in zip(starts, sizes):
        expected[start : start + size] = noise[start + 1 : start + 1 + size]
    rows.copy_spans(noise.ctypes.data + starts + 1, out.ctypes.data + starts, sizes, threads)
    assert np.array_equal(out, expected)
