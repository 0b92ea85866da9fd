import numpy as np

def first_damaged(
    addresses: np.ndarray, sizes: np.ndarray, block_sizes: np.ndarray, checksums: np.ndarray
) -> int: ...
