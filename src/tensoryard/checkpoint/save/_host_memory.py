"""The copies in host memory that a background save writes from, within a cap."""

from __future__ import annotations

from contextlib import suppress
from itertools import accumulate
from typing import cast

import torch

from tensoryard.checkpoint._collector import collector_paused
from tensoryard.checkpoint._shards import Shard
from tensoryard.checkpoint.save._chunk_writer import ChunkData
from tensoryard.runtime import ALIGNMENT
from tensoryard.transfer import host_copies


def _room_for(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def fit_in(shards: list[Shard], cap: float) -> bool:
    return sum(_room_for(shard.local.nbytes) for shard in shards) <= cap


@collector_paused()
def copy_shards(shards: list[Shard]) -> None:
    for shard, copy in zip(shards, host_copies([shard.local for shard in shards])):
        shard.local = copy


@collector_paused()
def copy_last_chunks(chunks: list[ChunkData], cap: float) -> list[ChunkData]:
    """Copy as many of the last chunks as fit. Returns the first ones, which still point into the state."""
    totals = accumulate(_room_for(chunk.values.nbytes) for chunk in reversed(chunks))
    split = len(chunks) - sum(total <= cap for total in totals)
    copies = host_copies([cast(torch.Tensor, chunk.values) for chunk in chunks[split:]])
    for chunk, copy in zip(chunks[split:], copies):
        chunk.values = copy
    return chunks[:split]


def drop_values(chunks: list[ChunkData]) -> None:
    for chunk in chunks:
        with suppress(AttributeError):  # Dropped already.
            del chunk.values
