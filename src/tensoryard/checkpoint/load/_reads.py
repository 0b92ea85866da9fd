"""Filling tensors from the stored chunks that overlap them. Ours are checked before a byte is copied."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import accumulate
from operator import attrgetter, mul

import numpy as np
import torch

from tensoryard.checkpoint._boxes import Box, Shape, origin, slabs
from tensoryard.checkpoint._derived import Computed
from tensoryard.checkpoint._folders import is_own_disk
from tensoryard.checkpoint._index import CHUNK_BYTES, Index, PlacedChunk
from tensoryard.checkpoint._shards import Region, Shard, finish_device_work
from tensoryard.checkpoint.load._casts import beyond, limit_for
from tensoryard.checkpoint.load._memory import ask_for_huge_pages, memory_at
from tensoryard.errors import MismatchError
from tensoryard.format import DType, committed_files, dtype_of, open_parts
from tensoryard.runtime import ALIGNMENT, BufferPool, for_each
from tensoryard.storage import Range
from tensoryard.transfer import is_plain_memory, upload_buffer

_THREADS = 4  # Each holds about CHUNK_BYTES, and on S3 as much again.


@dataclass(slots=True)
class _Copy:
    """A span of a part, and the tensor that it fills."""

    tensor: int
    start: int
    size: int
    dtype: DType  # As stored.
    target: torch.Tensor
    strides: list[int] | None  # Of the target's elements within the span. None: the bytes go as they are.


class Reads:
    """Collects what to read, so that `run` can do it in few requests."""

    def __init__(self, index: Index, on_overflow: str = "load it into bfloat16 or float32") -> None:
        self._index, self._on_overflow = index, on_overflow
        self._computed: dict[int, list[Shard]] = defaultdict(list)  # The targets of each such tensor.
        self._copies: dict[int, list[_Copy]] = defaultdict(list)  # By part.
        self._targets: list[Shard] = []
        self._buffers = BufferPool()
        self._may_map = is_own_disk(index.storage)  # Elsewhere a deleted file would mean SIGBUS.

    def add(self, tensor: int, target: Shard) -> None:
        """Have `target`, whose whole shape is that of a stored tensor, filled from it."""
        dtype = self._index.layout.tensors[tensor].dtype
        self._targets.append(target)
        if tensor in self._index.derived:
            self._add_derived(tensor, target)
            return
        for region in target.regions:
            place = self._index.only_chunk_at(tensor, region)
            if place and dtype is target.dtype and is_plain_memory(target.local):
                part, start = place  # Small tensors can be many, and need no geometry.
                self._keep(part, _Copy(tensor, start, target.local.nbytes, dtype, target.local, None))
                continue
            missing = math.prod(region.sizes)
            for chunk in self._index.chunks_over(tensor, region.offsets, region.sizes):
                missing -= self._add_overlap(tensor, chunk, target, region)
            if missing:
                raise self._index.damaged(f"the chunks of tensor {tensor} do not cover it exactly")

    def add_box(self, tensor: int, offsets: Shape, target: torch.Tensor) -> None:
        """Have `target` filled from the box of its own shape at `offsets`."""
        regions = (Region(offsets, tuple(target.shape), origin(offsets)),) if target.numel() else ()
        self.add(
            tensor, Shard(target, dtype_of(target.dtype), self._index.layout.tensors[tensor].shape, regions)
        )

    def _add_derived(self, tensor: int, target: Shard) -> None:
        if isinstance(derived := self._index.derived[tensor], Computed):
            self._computed[tensor].append(target)
            return
        for region in target.regions:
            for piece in filter(None, (piece.within(region.offsets, region.sizes) for piece in derived)):
                box = piece.as_in_source(target.view(piece.offsets, piece.sizes))
                self.add_box(piece.source, piece.source_offsets, box)

    def _add_overlap(self, tensor: int, chunk: PlacedChunk, target: Shard, region: Region) -> int:
        """Return the number of elements that the chunk and the region share."""
        dtype = self._index.layout.tensors[tensor].dtype
        offsets, sizes, start = region.offsets, region.sizes, chunk.start
        count = span = math.prod(sizes)
        if chunk.offsets != offsets or chunk.sizes != sizes:
            stops = [min(a + m, b + n) for a, m, b, n in zip(offsets, sizes, chunk.offsets, chunk.sizes)]
            offsets = tuple(map(max, offsets, chunk.offsets))
            sizes = tuple(max(stop - at, 0) for stop, at in zip(stops, offsets))
            if (count := math.prod(sizes)) == 0:
                return 0
            steps = _strides(chunk.sizes)
            start += dtype.itemsize * sum(
                (at - first) * n for at, first, n in zip(offsets, chunk.offsets, steps)
            )
            span = 1 + sum(map(mul, sizes, steps)) - sum(steps)
        view = target.view(offsets, sizes)
        as_stored = span == count and dtype is target.dtype and is_plain_memory(view)
        strides = None if as_stored else _strides(chunk.sizes)
        self._keep(chunk.part, _Copy(tensor, start, span * dtype.itemsize, dtype, view, strides))
        return count

    def _keep(self, part: int, copy: _Copy) -> None:
        is_aligned = copy.start % copy.dtype.itemsize == 0 or self._index.is_foreign
        if not (is_aligned and 0 <= copy.start <= self._index.parts[part]["data_size"] - copy.size):
            raise self._index.damaged("it places a chunk outside its part")
        self._copies[part].append(copy)

    def run(self) -> None:
        finish_device_work(self._targets)
        ask_for_huge_pages([target.local for target in self._targets])
        read = self._read_foreign if self._index.is_foreign else self._read
        try:
            for_each(lambda batch: read(*batch), self._batches(), _THREADS)
            for tensor, targets in self._computed.items():
                self._fill_computed(tensor, targets)
        finally:
            self._buffers = BufferPool()  # Frees them now; this object may wait for the cycle collector.
            # Autograd must notice if it has saved the old values for a backward pass.
            torch.autograd.graph.increment_version([target.local for target in self._targets])
        finish_device_work(self._targets)

    def _fill_computed(self, tensor: int, targets: list[Shard]) -> None:
        index, computed = self._index, self._index.derived[tensor]
        assert isinstance(computed, Computed)
        if tensor not in index.last_computed:
            values = computed.function([read_tensor(index, source) for source in computed.sources])
            index.last_computed.clear()
            index.last_computed[tensor] = values
        for target in targets:
            for offsets, sizes, _ in target.regions:
                box = tuple(slice(at, at + size) for at, size in zip(offsets, sizes))
                self._convert(tensor, index.last_computed[tensor][box], target.view(offsets, sizes), False)

    def _convert(self, tensor: int, values: torch.Tensor, target: torch.Tensor, non_blocking: bool) -> None:
        limit = limit_for(values.dtype, target.dtype)
        if limit and (value := beyond(values, limit)):
            name = self._index.layout.name_of(self._index.stored_sources(tensor)[0])
            raise MismatchError(
                f"{name!r} in {self._index.where} has a value of magnitude {value:,.6g}, but "
                f"{dtype_of(target.dtype).name} ends at {limit:,.6g}; {self._on_overflow}"
            )
        with torch.inference_mode():  # Also lets tensors that were made in this mode be filled.
            target.detach().copy_(values, non_blocking=non_blocking)

    def _batches(self) -> Iterator[tuple[int, list[_Copy]]]:
        """Copies from one stretch of one part, which a thread holds in memory at once."""
        for part in sorted(self._copies):
            copies, first = sorted(self._copies[part], key=attrgetter("start")), 0
            for last, copy in enumerate(copies):
                if copy.start + copy.size - copies[first].start > CHUNK_BYTES and last > first:
                    yield part, copies[first:last]
                    first = last
            yield part, copies[first:]

    def _read(self, number: int, copies: list[_Copy]) -> None:
        gpu = _gpu_of(copies)
        (part,) = open_parts(
            self._index.storage, [self._index.parts[number]], mapped=self._may_map and not gpu
        )
        runs = _runs_of_blocks(copies, part.block_size, part.entry["data_size"])
        first, stop = runs[0].start, runs[-1].stop
        with self._buffer(stop - first if part.mapped is None else 0, gpu) as buffer:
            data = buffer.data if part.mapped is None else part.mapped[first:stop]
            pieces = {run.start: data[run.start - first : run.stop - first] for run in runs}
            if part.mapped is None:
                with committed_files():
                    part.storage.read_ranges([part.range(start, piece) for start, piece in pieces.items()])
            plain = [(c.start, c.size, c.target.data_ptr()) for c in copies if c.strides is None]
            spans = np.array(plain, np.int64).reshape(-1, 3).T.copy()
            for start, piece in pieces.items():
                within = slice(*np.searchsorted(spans[0], [start, start + len(piece)]))
                part.copy_checked(start, piece, *spans[:, within])
            base = np.frombuffer(data, np.uint8).ctypes.data - first
            self._convert_spans(copies, [base + copy.start for copy in copies], gpu)

    def _read_foreign(self, number: int, copies: list[_Copy]) -> None:
        """With nothing to check, bytes that need no change go straight to their tensors."""
        part, gpu = self._index.parts[number], _gpu_of(copies)
        staged = [copy for copy in copies if copy.strides is not None]
        offsets = list(accumulate((-(-copy.size // ALIGNMENT) * ALIGNMENT for copy in staged), initial=0))
        with self._buffer(offsets.pop(), gpu) as buffer:
            addresses = [buffer.ctypes.data + offset for offset in offsets]
            direct = [(copy, copy.target.data_ptr()) for copy in copies if copy.strides is None]
            ranges = [
                Range(part["name"], part["header_size"] + copy.start, memory_at(address, copy.size))
                for copy, address in [*direct, *zip(staged, addresses)]
            ]
            with committed_files():
                self._index.storage.read_ranges(ranges)
            self._convert_spans(staged, addresses, gpu)

    def _convert_spans(self, copies: list[_Copy], addresses: list[int], gpu: torch.device | None) -> None:
        """Fill the targets with `strides` from spans at `addresses`. Copies to `gpu` are only started."""
        for copy, address in zip(copies, addresses):
            if copy.strides is not None:
                span = torch.frombuffer(memory_at(address, copy.size), dtype=copy.dtype.in_torch)
                values = span.as_strided(copy.target.shape, copy.strides)
                self._convert(copy.tensor, values, copy.target, copy.target.device == gpu)

    def _buffer(self, size: int, gpu: torch.device | None) -> AbstractContextManager[np.ndarray]:
        return nullcontext(self._buffers.take(size)) if gpu is None else upload_buffer(size, gpu)


def _gpu_of(copies: list[_Copy]) -> torch.device | None:
    return next(
        (copy.target.device for copy in copies if copy.strides is not None and copy.target.is_cuda), None
    )


def _runs_of_blocks(copies: list[_Copy], block_size: int, data_size: int) -> list[range]:
    """The stretches of whole blocks that hold sorted copies."""
    runs: list[range] = []
    for copy in copies:
        if runs and copy.start + copy.size <= runs[-1].stop:
            continue
        start = copy.start // block_size * block_size
        if runs and start <= runs[-1].stop:
            start = runs.pop().start
        runs.append(range(start, min(-(-(copy.start + copy.size) // block_size) * block_size, data_size)))
    return runs


def _strides(sizes: Shape) -> list[int]:
    return [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]


def read_tensor(index: Index, tensor: int, box: Box | None = None) -> torch.Tensor:
    """A box of a stored tensor, by default all of it, at once."""
    stored = index.layout.tensors[tensor]
    offsets, sizes = box or (origin(stored.shape), stored.shape)
    target = torch.empty(sizes, dtype=stored.dtype.in_torch, device="cpu")
    reads = Reads(index)
    reads.add_box(tensor, offsets, target)
    reads.run()
    return target


def same_values(index: Index, first: int, second: int, target: Shard) -> bool:
    """Whether two stored tensors would fill `target` with the same bits."""
    if first == second:
        return True
    for region in target.regions:
        for box in slabs(region.offsets, region.sizes, CHUNK_BYTES // target.dtype.itemsize):
            bits = [
                read_tensor(index, tensor, box).reshape(-1).view(torch.uint8) for tensor in (first, second)
            ]
            if not torch.equal(*bits):
                return False
    return True
