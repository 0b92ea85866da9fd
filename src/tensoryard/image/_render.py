"""The Python face of the native image kernels. native/image/job.h explains jobs and edits."""

from __future__ import annotations

from collections import Counter
from enum import IntEnum

import numpy as np

from tensoryard._native import images


class Encoding(IntEnum):
    RAW = 0
    JPEG = 1
    OTHER = 2  # Pillow turns these into raw pixels before a kernel sees them.


class EditKind(IntEnum):
    NONE = 0
    ERASE = 1
    BRIGHTNESS = 2
    CONTRAST = 3
    SATURATION = 4
    HUE = 5


JOB = np.dtype(
    [
        ("data", "i8"),
        ("data_size", "i8"),
        ("index", "i8"),
        ("index_size", "i8"),
        ("encoding", "i8"),
        ("stored", "i8", 2),
        ("orientation", "i8"),
        ("box", "i8", 4),
        ("resized", "i8", 2),
        ("window", "i8", 4),
        ("flip", "i8"),
        ("paste", "i8", 2),
        ("fill", "i8"),
        ("canvas", "i8", 2),
        ("out", "i8"),
    ]
)
EDIT = np.dtype([("kind", "i4"), ("amount", "f4"), ("rect", "i4", 4), ("colour", "i4")])

python_counts: Counter[str] = Counter()  # Of decodes that no kernel made.


def scan_jpeg(data: bytes) -> bytes | None:
    """Check a whole JPEG and return its seek index, which is empty if the file cannot have one.

    Returns None for a kind of JPEG that only Pillow decodes, and raises ValueError for a damaged one.
    """
    index: bytes | None = images.scan_jpeg(data)
    return index


def render(
    jobs: np.ndarray, edits: np.ndarray | None = None, lookup: np.ndarray | None = None
) -> list[tuple[int, str]]:
    """Run `jobs` on this thread, without the GIL, and return (job number, cause) for each that failed.

    `edits` has one row per job. `lookup` is uint8 of shape (3, 256, item size): the bytes to write for
    each channel and pixel value. Without it the output is uint8.
    """
    edits = np.zeros((len(jobs), 0), EDIT) if edits is None else edits
    failures: list[tuple[int, str]] = images.render(
        jobs.view(np.uint8), edits.reshape(-1).view(np.uint8), lookup
    )
    return failures


def kernel_counts() -> Counter[str]:
    """How many images each kernel has handled in this process."""
    return Counter(images.kernel_counts()) + python_counts
