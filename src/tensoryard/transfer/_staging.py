"""A checkpoint's tensors between device and host, through pinned memory."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import accumulate

import numpy as np
import torch

from tensoryard._native import rows
from tensoryard.runtime import ALIGNMENT, BufferPool, zeroed_pages
from tensoryard.transfer._pinning import pinned_buffer, segments
from tensoryard.transfer._queues import CudaQueue, Event, is_plain_memory

PIECE_BYTES = 4 << 20
_CPU = torch.device("cpu")


def _pinned_if_possible(nbytes: int, gpu: torch.device, in_segments: bool) -> np.ndarray:
    try:
        return pinned_buffer(nbytes, gpu, in_segments)
    except MemoryError as error:
        warnings.warn(f"{error}; the checkpoint goes through ordinary memory, which is slower", stacklevel=1)
        return zeroed_pages(nbytes)


@cache
def _snapshot_pool(device: torch.device) -> BufferPool:
    allocate = None if device == _CPU else partial(_pinned_if_possible, gpu=device, in_segments=True)
    return BufferPool(allocate, growing=True)


@cache
def _piece_pool(gpu: torch.device) -> BufferPool:
    return BufferPool(partial(_pinned_if_possible, gpu=gpu, in_segments=False))


@cache
def _queue(gpu: torch.device) -> CudaQueue:
    return CudaQueue(gpu)


def _flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def _start_download(source: torch.Tensor, target: torch.Tensor) -> None:
    spans = segments(target.data_ptr(), target.nbytes)
    if len(spans) == 1:
        target.copy_(source.resolve_conj().resolve_neg(), non_blocking=True)
        return
    source, target = _flat_bytes(source), _flat_bytes(target)
    for span in spans:
        target[span].copy_(source[span], non_blocking=True)


@torch.no_grad()
def snapshot(
    sources: Sequence[torch.Tensor], targets: Sequence[torch.Tensor], threads: int | None = None
) -> None:
    """Copy tensors of any device or strides into contiguous host tensors, and wait for all of them.

    The copies come after the work that is queued on any stream of their GPUs.
    """
    spans: list[int] = []
    gpus = {source.device for source in sources if source.is_cuda}
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    try:
        for source, target in zip(sources, targets, strict=True):
            if source.shape != target.shape or source.dtype != target.dtype:
                raise ValueError(
                    f"cannot snapshot {source.dtype} {tuple(source.shape)} "
                    f"into {target.dtype} {tuple(target.shape)}"
                )
            if source.is_cuda:
                _start_download(source, target)
            elif is_plain_memory(source) and is_plain_memory(target) and (address := source.data_ptr()):
                spans += address, target.data_ptr(), source.nbytes
            else:
                target.copy_(source.resolve_conj().resolve_neg())
        from_addresses, to_addresses, sizes = np.array(spans, np.int64).reshape(-1, 3).T.copy()
        rows.copy_spans(from_addresses, to_addresses, sizes, threads or torch.get_num_threads())
    finally:
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def host_copies(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A `snapshot` in memory that the next call uses again once these copies are dropped.

    Only what comes from a GPU is pinned.
    """
    positions_on = defaultdict(list)
    for position, tensor in enumerate(tensors):
        positions_on[tensor.device if tensor.is_cuda else _CPU].append(position)
    copies = list(tensors)
    for device, positions in positions_on.items():
        sizes = [tensors[position].nbytes for position in positions]
        starts = [0, *accumulate(size + -size % ALIGNMENT for size in sizes)]
        block = torch.from_numpy(_snapshot_pool(device).take(starts[-1] + ALIGNMENT))
        typed = cache(block.view)  # One call of torch for each tensor, since there may be many tiny ones.
        for position, start in zip(positions, starts):
            shape, dtype = tensors[position].shape, tensors[position].dtype
            copies[position] = typed(dtype).as_strided(shape, _strides(shape), start // dtype.itemsize)
    snapshot(tensors, copies)
    return copies


def host_bytes(tensor: torch.Tensor) -> Iterator[memoryview]:
    """A GPU tensor's bytes in pieces, each valid until the next is asked for, which is then on its way.

    The caller has waited for the work that writes the tensor.
    """
    queue, pool = _queue(tensor.device), _piece_pool(tensor.device)
    arriving: deque[tuple[Event, np.ndarray]] = deque()

    def oldest() -> memoryview:
        arrived, piece = arriving.popleft()
        with queue.entered():
            arrived.synchronize()
        return piece.data

    with queue.entered():
        source = _flat_bytes(tensor)
    try:
        for start in range(0, len(source), PIECE_BYTES):
            part = source[start : start + PIECE_BYTES]
            piece = pool.take(PIECE_BYTES)[: len(part)]
            with queue.entered():
                queue.copy(torch.from_numpy(piece), part)
                arriving.append((queue.record(), piece))
            if len(arriving) == 2:
                yield oldest()
        if arriving:
            yield oldest()
    finally:
        while arriving:  # The reader gave up, but a piece may not return to the pool before it has arrived.
            oldest()


@contextmanager
def upload_buffer(nbytes: int, gpu: torch.device) -> Iterator[np.ndarray]:
    """Pinned bytes to fill and copy to `gpu` with `non_blocking=True`. Leaving waits for those copies."""
    queue = _queue(gpu)
    buffer = _piece_pool(gpu).take(nbytes + -nbytes % PIECE_BYTES)  # Few sizes, so few blocks to pin.
    with queue.entered():
        try:
            yield buffer[:nbytes]
        finally:
            queue.record().synchronize()
