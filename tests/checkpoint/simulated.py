"""The states of many ranks in one process, as far as planning looks at them: no tensor has its values."""

import json
from typing import NamedTuple

import torch

from tensoryard.checkpoint._shards import Region
from tensoryard.checkpoint.save._flatten import FlatEntry
from tensoryard.format import DType, dtype_of


class Mesh:
    def __init__(self, ranks):
        self.mesh = torch.tensor(ranks)


class Shard(NamedTuple):
    """`content` stands for the values. Without a mesh it is a whole tensor."""

    shape: tuple
    regions: tuple
    mesh: Mesh | None = None
    content: int = 1
    has_replicas: bool = False
    dtype: DType = dtype_of("float32")

    def checksum(self):
        return hash((self.content, 0.5)) % 2**64


def regions(*boxes):
    return tuple(Region(offsets, sizes, offsets) for offsets, sizes in boxes if 0 not in sizes)


def whole(shape, content=1):
    return Shard(shape, regions(((0,) * len(shape), shape)), content=content)


def rows_of(shape, mesh, place, shards, **more):
    """The piece that torch.chunk gives."""
    step = -(-shape[0] // shards)
    start, stop = min(place * step, shape[0]), min((place + 1) * step, shape[0])
    box = (start, *[0] * len(shape[1:])), (stop - start, *shape[1:])
    return Shard(shape, regions(box), mesh, **more)


class State:
    """A FlatState of a dict of shards and plain values. Keys with the same Shard object are tied."""

    def __init__(self, items):
        self.entries, self.shards, self.values, self.replicas = (
            [FlatEntry(-1, None, "dict", None)],
            [],
            [],
            {},
        )
        numbers = {}
        for key, item in items.items():
            if not isinstance(item, Shard):
                self.entries.append(FlatEntry(0, key, "value", len(self.values)))
                self.values.append(json.dumps(item).encode())
                continue
            number = numbers.setdefault(id(item), len(self.shards))
            if number == len(self.shards):
                self.shards.append(item)
            if item.has_replicas:
                self.replicas[number] = 0
            self.entries.append(FlatEntry(0, key, "tensor", number))
