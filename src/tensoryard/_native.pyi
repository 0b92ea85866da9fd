"""The C++ kernels. Addresses are trusted: the caller checks them and keeps their memory alive."""

from typing import Any

import numpy as np

images: Any  # Called only through tensoryard.table._render.

class memory:
    @staticmethod
    def map_file(descriptor: int, size: int, /) -> np.ndarray: ...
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
