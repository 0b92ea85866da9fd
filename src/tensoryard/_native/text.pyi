"""Row i is made of the pieces from `borders[i]` to `borders[i + 1]`, and piece j has `counts[j]` tokens.

The first `stored[j]` of them are at `addresses[j]`; if one more is counted, it is the eos. `kind` is the
bytes of an integer, negative if it is signed. Arrays are flat, contiguous and int64 unless said otherwise.
"""

from numpy import ndarray

def best_fit(
    lengths: ndarray, capacity: int, rows: ndarray, documents: ndarray, shared_rows: ndarray, /
) -> int:
    """Fill uint16 `rows` for each document and the other two for each window; return the windows' number."""

def bisect(
    marks: ndarray,
    stride: int,
    finest_step: int,
    documents: int,
    positions: ndarray,
    firsts: ndarray,
    starts: ndarray,
    steps: ndarray,
    /,
) -> bool:
    """Advance each search (the last three arrays) as far as `marks` go. Tell whether any is unfinished."""

def members(rows: ndarray, starts: ndarray, stops: ndarray, wanted: ndarray, counts: ndarray, /) -> bytes:
    """For each i, the documents from `starts[i]` to `stops[i]` whose row is `wanted[i]`, and their count."""

def trim(
    borders: ndarray, skips: ndarray, lengths: ndarray, capacity: int, firsts: ndarray, counts: ndarray, /
) -> None:
    """Which tokens of its documents a row takes: those after its skip or, if that is negative, the tails."""

def fill_tokens(
    borders: ndarray,
    counts: ndarray,
    capacity: int,
    out: ndarray,
    addresses: ndarray,
    stored: ndarray,
    kind: int,
    eos: int,
    padding: int,
    as_labels: bool,
    /,
) -> None: ...
def mask_labels(
    borders: ndarray,
    counts: ndarray,
    capacity: int,
    out: ndarray,
    addresses: ndarray,
    stored: ndarray,
    kind: int,
    /,
) -> None: ...
def any_negative(addresses: ndarray, counts: ndarray, kind: int, /) -> bool: ...
def fill_positions(borders: ndarray, counts: ndarray, capacity: int, out: ndarray, /) -> None: ...
def pad_rows(
    addresses: ndarray, sizes: ndarray, widths: ndarray, padding: ndarray, left: bool, out: ndarray, /
) -> None:
    """Write rows of `widths` bytes to uint8 `out`: `sizes` from `addresses`, and the rest from `padding`."""
