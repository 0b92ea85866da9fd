import numpy as np

def gather(base: int, stride: int, index: np.ndarray, row_bytes: int, out: int, threads: int, /) -> None:
    """Copy the bytes at `base + index[i] * stride` to row i of `out`."""

def scatter(base: int, stride: int, index: np.ndarray, row_bytes: int, values: int, threads: int, /) -> None:
    """The opposite of `gather`. Of equal indices, the last wins."""

def add(
    base: int, stride: int, index: np.ndarray, row_bytes: int, values: int, threads: int, dtype: str, /
) -> None:
    """Like `scatter`, but adds. Equal indices accumulate, in their order."""

def copy_in_range(values: np.ndarray, out: np.ndarray, largest: int, /) -> bool:
    """Copy `values`, and tell whether all of them are from 0 to `largest`."""

def page_in(base: int, stride: int, index: np.ndarray, row_bytes: int, /) -> None:
    """Start reading these rows from disk, if they are in a mapped file and not in memory."""

def copy_spans(sources: np.ndarray, targets: np.ndarray, sizes: np.ndarray, threads: int, /) -> None:
    """Copy `sizes[i]` bytes from the address `sources[i]` to the address `targets[i]`."""
