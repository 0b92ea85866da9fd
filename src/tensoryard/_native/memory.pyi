from typing import Any

import numpy as np

def map_file(descriptor: int, size: int, /) -> np.ndarray: ...
def create_file(name: str, /) -> int:
    """The descriptor of a new, empty file in memory that has no path."""

def pop_smallest(shelf: dict[int, np.ndarray], least: int, most: int, /) -> tuple[int, np.ndarray] | None:
    """Take out the smallest block of `least` to `most` bytes, and of equal ones the newest."""

def lend(
    address: int,
    size: int,
    block: np.ndarray,
    shelf: dict[int, np.ndarray],
    rooms: dict[object, tuple[int, int]],
    /,
) -> np.ndarray:
    """An array over `block`. When its last view dies, `shelf[address] = block`, if the shelf still lives.

    The values of `rooms` then add up to a number of bytes and one of blocks. The oldest blocks leave the
    shelf until it holds at most that many, and at most those bytes more than four times its largest.
    """

def copy(address: int, size: int, /) -> bytes: ...
def copies(addresses: np.ndarray, sizes: np.ndarray, as_text: bool, /) -> list[Any]: ...
def view(address: int, size: int, /) -> memoryview: ...
