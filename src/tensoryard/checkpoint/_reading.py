"""Filling tensors from the stored chunks that overlap them. No byte is copied before it is checked."""

from __future__ import annotations

import ctypes
import math
from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter, mul
from typing import Any

import numpy as np
import torch

from tensoryard._native import rows
from tensoryard.checkpoint._boxes import Shape, origin, slabs
from tensoryard.checkpoint._index import CHUNK_BYTES, Index
from tensoryard.checkpoint._shards import Shard, finish_device_work
from tensoryard.format import PartSet
from tensoryard.runtime import HUGE_PAGE, for_each, zeroed_pages
from tensoryard.transfer import is_plain_memory

_THREADS = 4  # Each holds up to CHUNK_BYTES, and on S3 as much again.

# A span of a part (start, size) and where it goes: to an address, or to a tensor, with the span's strides.
_Copy = tuple[int, int, Any]


def new_tensor(index: Index, number: int) -> torch.Tensor:
    """Room for all of a stored tensor."""
    dtype, shape = index.dtypes[number], index.shapes[number]
    if (size := math.prod(shape) * dtype.itemsize) < 2 * HUGE_PAGE:
        return torch.empty(shape, dtype=dtype.in_torch, device="cpu")
    # Huge pages fill several times faster than torch's own fresh memory.
    return dtype.tensor(zeroed_pages(size).view(dtype.carrier).reshape(shape))


class Reads:
    """Collects what to read, so that `run` can do it in few requests."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._copies: dict[int, list[_Copy]] = defaultdict(list)  # By part.
        self._targets: list[Shard] = []  # Keeps the addresses valid.

    def add(self, number: int, target: Shard) -> None:
        """Have `target`, whose dtype and whole shape are those of a stored tensor, filled from it."""
        self._targets.append(target)
        for offsets, sizes, _ in target.regions:
            missing = math.prod(sizes)
            for (part, start), box in self._index.chunks_over(number, offsets, sizes):
                missing -= self._add_overlap(part, start, box, target, offsets, sizes)
            if missing:
                raise self._index.damaged(f"the chunks of tensor {number} do not cover it exactly")

    def add_box(self, number: int, offsets: Shape, target: torch.Tensor) -> None:
        """Have `target` filled from the box of its own shape at `offsets`."""
        regions = ((offsets, tuple(target.shape), origin(offsets)),) if target.numel() else ()
        self.add(number, Shard(target, self._index.dtypes[number], self._index.shapes[number], regions))

    def _add_overlap(
        self, part: int, start: int, box: list[int], target: Shard, offsets: Shape, sizes: Shape
    ) -> int:
        itemsize, chunk_sizes = target.dtype.itemsize, box[len(sizes) :]
        if box == [*offsets, *sizes]:
            count = span = math.prod(sizes)
        else:
            stops = [min(a + m, b + n) for a, m, b, n in zip(offsets, sizes, box, chunk_sizes)]
            offsets = tuple(map(max, offsets, box))
            sizes = tuple(max(stop - at, 0) for stop, at in zip(stops, offsets))
            if (count := math.prod(sizes)) == 0:
                return 0
            strides = _strides(chunk_sizes)
            start += itemsize * sum((at - first) * step for at, first, step in zip(offsets, box, strides))
            span = 1 + sum(map(mul, sizes, strides)) - sum(strides)
        if start % itemsize or not 0 <= start <= self._index.parts[part]["data_size"] - span * itemsize:
            raise self._index.damaged("it places a chunk outside its part")
        view = target.view(offsets, sizes)
        into = view.data_ptr() if span == count and is_plain_memory(view) else (view, _strides(chunk_sizes))
        self._copies[part].append((start, span * itemsize, into))
        return count

    def run(self) -> None:
        finish_device_work(self._targets)
        try:
            for_each(self._read, self._batches(), _THREADS)
        finally:
            # Autograd must notice if it has saved the old values for a backward pass.
            torch.autograd.graph.increment_version([target.local for target in self._targets])
        finish_device_work(self._targets)

    def _batches(self) -> Iterator[tuple[int, list[_Copy]]]:
        """Copies from one stretch of one part, which a thread holds in memory at once."""
        for part in sorted(self._copies):
            copies, first = sorted(self._copies[part], key=itemgetter(0)), 0
            for last, (start, size, _) in enumerate(copies):
                if start + size - copies[first][0] > CHUNK_BYTES and last > first:
                    yield part, copies[first:last]
                    first = last
            yield part, copies[first:]

    def _read(self, batch: tuple[int, list[_Copy]]) -> None:
        # Opened for this batch alone, since a mapping's pages count against the process while it lives.
        files = PartSet(self._index.storage, [self._index.parts[batch[0]]])
        files.open([0])
        _copy(files, batch[1])


def _strides(sizes: list[int]) -> list[int]:
    return [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]


def _copy(files: PartSet, copies: list[_Copy]) -> None:
    starts, sizes, targets = zip(*copies)
    lengths = np.array(sizes, np.int64)
    spans = files.locate(np.zeros(len(copies), np.int64), np.array(starts, np.int64), lengths)
    addresses = np.array([target if type(target) is int else 0 for target in targets], np.int64)
    direct = addresses != 0
    rows.copy_spans(spans.addresses[direct], addresses[direct], lengths[direct], 1)
    for place in np.flatnonzero(~direct).tolist():
        view, strides = targets[place]
        span = (ctypes.c_char * sizes[place]).from_address(int(spans.addresses[place]))
        with torch.inference_mode():  # Also lets tensors that were made in this mode be filled.
            view.detach().copy_(torch.frombuffer(span, dtype=view.dtype).as_strided(view.shape, strides))


def read_box(index: Index, number: int, offsets: Shape, sizes: Shape) -> torch.Tensor:
    target = torch.empty(sizes, dtype=index.dtypes[number].in_torch, device="cpu")
    reads = Reads(index)
    reads.add_box(number, offsets, target)
    reads.run()
    return target


def read_whole(index: Index, number: int) -> torch.Tensor:
    return read_box(index, number, origin(index.shapes[number]), index.shapes[number])


def same_values(index: Index, first: int, second: int, target: Shard) -> bool:
    """Whether two stored tensors would fill `target` with the same bits."""
    for offsets, sizes, _ in target.regions:
        for box in slabs(offsets, sizes, CHUNK_BYTES // target.dtype.itemsize):
            values = [
                read_box(index, number, *box).reshape(-1).view(torch.uint8) for number in (first, second)
            ]
            if not torch.equal(*values):
                return False
    return True
