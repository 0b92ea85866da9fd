import numpy as np

def read(
    folder: bytes,
    names: np.ndarray,
    name_sizes: np.ndarray,
    file_sizes: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    addresses: np.ndarray,
) -> int: ...
def fill_buffer(buffer: np.ndarray, start: int, data: memoryview, /) -> None: ...
