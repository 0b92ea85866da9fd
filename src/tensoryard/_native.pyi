"""The C++ kernels. Addresses are trusted: the caller checks them and keeps their memory alive."""

from typing import Any

import numpy as np

images: Any  # Called only through tensoryard.table._render.

class memory:
    @staticmethod
    def map_file(descriptor: int, size: int, /) -> np.ndarray: ...
    @staticmethod
    def lend(
        address: int, size: int, block: np.ndarray, shelf: dict[int, np.ndarray], spare_bytes: int, /
    ) -> np.ndarray:
        """An array over `block`. When its last view dies, `shelf[address] = block`, if the shelf still lives.

        The oldest blocks then leave the shelf until it holds at most 64 of them, and at most `spare_bytes`
        more than four times its largest.
        """
    @staticmethod
    def copy(address: int, size: int, /) -> bytes: ...
    @staticmethod
    def view(address: int, size: int, /) -> memoryview: ...

class mixing:
    GOLDEN: int
    @staticmethod
    def permute(values: np.ndarray, sizes: np.ndarray, key: int, streams: np.ndarray, /) -> None: ...
    @staticmethod
    def digest_rows(data: np.ndarray, count: int, offsets: np.ndarray, /) -> int: ...

class rows:
    @staticmethod
    def gather(base: int, stride: int, index: np.ndarray, row_bytes: int, out: int, threads: int, /) -> None:
        """Copy the bytes at `base + index[i] * stride` to row i of `out`."""
    @staticmethod
    def scatter(
        base: int, stride: int, index: np.ndarray, row_bytes: int, values: int, threads: int, /
    ) -> None:
        """The opposite of `gather`. Of equal indices, the last wins."""
    @staticmethod
    def copy_in_range(values: np.ndarray, out: np.ndarray, largest: int, /) -> bool:
        """Copy `values`, and tell whether all of them are from 0 to `largest`."""
    @staticmethod
    def page_in(base: int, stride: int, index: np.ndarray, row_bytes: int, /) -> None:
        """Start reading these rows from disk, if they are in a mapped file and not in memory."""
    @staticmethod
    def copy_spans(sources: np.ndarray, targets: np.ndarray, sizes: np.ndarray, threads: int, /) -> None:
        """Copy `sizes[i]` bytes from the address `sources[i]` to the address `targets[i]`."""
