import numpy as np

def log_mel(
    samples: np.ndarray, length: int, window: np.ndarray, hop: int, filters: np.ndarray, out: np.ndarray, /
) -> None:
    """Fill `out`, (mels, frames), from samples that zeros extend to `length`. `filters` is (mels, bins)."""

def decode_flac(file: np.ndarray, out: np.ndarray, /) -> bool:
    """Fill `out` with the mean of the channels. False unless it is a FLAC of 24 bits at most."""
