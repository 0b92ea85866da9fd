"""What the first rank tells each rank to write."""

from __future__ import annotations

import json
from collections.abc import Iterator

from tensoryard.checkpoint._boxes import Shape
from tensoryard.checkpoint.save._flatten import FlatState


def read_orders(state: FlatState, orders: bytes) -> Iterator[tuple[int, str, Shape, Shape]]:
    """For each chunk that this rank writes: the number of its shard, its name, its offsets and its sizes."""
    for shard, name, offsets, sizes in json.loads(orders):
        yield shard, name, tuple(offsets), tuple(sizes)
