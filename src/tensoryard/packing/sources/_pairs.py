"""Whether the files of the same name in several folders show the same scene."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import combinations
from typing import NamedTuple

import numpy as np
import PIL.Image

from tensoryard.errors import Error
from tensoryard.image import identify, rgb_of
from tensoryard.packing.sources._source import spread
from tensoryard.storage import File

_FOLDERS_COMPARED, _NAMES_COMPARED, _FEWEST_PAIRS = 3, 8, 3
_SIDE = 24
_LEAST_LIKENESS, _LEAST_LEAD = 0.4, 0.15  # Correlations.


class _Outline(NamedTuple):
    edges: np.ndarray  # With mean 0 and length 1. They survive a change of size, brightness or sharpness.
    file_hash: int


def show_the_same(folders: Sequence[Mapping[str, File]]) -> bool:
    """Each folder has its files by stem."""
    folders = folders[:_FOLDERS_COMPARED]
    shared = sorted(set.intersection(*map(set, folders)))
    if len(shared) < _FEWEST_PAIRS:
        return False
    stems = [shared[number] for number in spread(len(shared), _NAMES_COMPARED)]
    outlines = [[_outline(folder[stem]) for stem in stems] for folder in folders]
    return any(_are_pairs(left, right) for left, right in combinations(outlines, 2))


def _are_pairs(left: Sequence[_Outline | None], right: Sequence[_Outline | None]) -> bool:
    """Faces or digits all look alike, so a picture must be more like its namesake than like the others."""
    pairs = [(a, b) for a, b in zip(left, right) if a and b and a.file_hash != b.file_hash]
    if len(pairs) < _FEWEST_PAIRS:
        return False
    likeness = np.array([[a.edges @ b.edges for _, b in pairs] for a, _ in pairs])
    own = likeness.diagonal().copy()
    np.fill_diagonal(likeness, -1)
    matches = int(np.sum((own > _LEAST_LIKENESS) & (own > likeness.max(axis=1) + _LEAST_LEAD)))
    return matches >= _FEWEST_PAIRS and 2 * matches > len(pairs)


def _outline(file: File) -> _Outline | None:
    if not file.size:  # It may be a pipe.
        return None
    with suppress(OSError, Error):  # Packing reports a bad image.
        data = file.storage.read(file.name)
        image = identify(io.BytesIO(data))
        image.draft(None, (4 * _SIDE, 4 * _SIDE))
        grey = PIL.Image.fromarray(rgb_of(image)).convert("F")
        small = np.asarray(grey.resize((_SIDE, _SIDE), PIL.Image.Resampling.BILINEAR))
        edges = np.hypot(*np.gradient(small)).ravel()
        edges -= edges.mean()
        return _Outline(edges / (np.linalg.norm(edges) or 1), hash(data))
    return None
