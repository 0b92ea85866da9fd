"""What the first rank tells each rank to write."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from tensoryard.checkpoint._boxes import Shape
from tensoryard.checkpoint._grouping import narrowed
from tensoryard.checkpoint._index import key_of
from tensoryard.checkpoint._layout import ROOT
from tensoryard.checkpoint.save._flatten import FlatEntry, FlatState
from tensoryard.format import decode, encode


def encode_orders(entries: np.ndarray, boxes: np.ndarray) -> bytes:
    """`entries` has each chunk's entry on that rank, and `boxes`, flat, its offsets and sizes."""
    return encode((narrowed(entries), narrowed(boxes)))


def read_orders(state: FlatState, orders: bytes) -> Iterator[tuple[int, str, Shape, Shape]]:
    """For each chunk that this rank writes: the number of its shard, its name, its offsets and its sizes."""
    entries, boxes = decode(orders)
    numbers, names = iter(boxes.tolist()), _names(state.entries)
    for entry in entries.tolist():
        shard = state.entries[entry].detail
        ndim = len(state.shards[shard].shape)
        yield shard, names[entry], tuple(islice(numbers, ndim)), tuple(islice(numbers, ndim))


def _names(entries: Sequence[FlatEntry]) -> list[str]:
    names = ["state"]
    for parent, tree, _, _ in entries[1:]:
        names.append(str(key_of(tree)) if parent == ROOT else f"{names[parent]}/{key_of(tree)}")
    return names
