import numpy as np

def descend(shares: np.ndarray, numbers: np.ndarray, sources: np.ndarray, earlier: np.ndarray, /) -> None:
    """For the samples `numbers` of a blend: their sources, and how many each source gave before them."""
