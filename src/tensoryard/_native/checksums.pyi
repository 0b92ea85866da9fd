import numpy as np

def of_blocks(data: memoryview, block_size: int, /) -> bytes: ...
def first_damaged(
    addresses: np.ndarray, sizes: np.ndarray, block_sizes: np.ndarray, checksums: np.ndarray
) -> int: ...
def all_flagged(
    flags: np.ndarray,
    first_blocks: np.ndarray,
    block_sizes: np.ndarray,
    numbers: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
) -> bool: ...
def copy_checked(
    data: memoryview,
    block_size: int,
    checksums: memoryview,
    starts: np.ndarray,
    sizes: np.ndarray,
    targets: np.ndarray,
) -> int: ...
