"""Whole tensors between host and device: the loader's batches up, a checkpoint's state down."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial

import numpy as np
import torch

from tensoryard._native import rows
from tensoryard.runtime import Worker
from tensoryard.transfer._pinning import resolve_device
from tensoryard.transfer._queues import CudaQueue, Event, is_plain_memory


class Upload:
    def __init__(
        self, tensors: list[torch.Tensor], queue: CudaQueue | None = None, copied: Event = None
    ) -> None:
        self._tensors, self._queue, self._copied = tensors, queue, copied

    def wait(self) -> list[torch.Tensor]:
        """Order the caller's current stream after the copies, without blocking, and return the tensors."""
        if self._queue is not None:
            self._queue.order_caller_after(self._copied, *self._tensors)
        return self._tensors


@cache
def _upload_queue(device: torch.device) -> tuple[CudaQueue, Worker]:
    """Not the default Stream's, whose transfers wait for the training step."""
    return CudaQueue(device), Worker()


def _hold_until(queue: CudaQueue, copied: Event, _tensors: list[torch.Tensor]) -> None:
    # A failure of the device is raised again by the consumer's next CUDA call.
    with suppress(RuntimeError), queue.entered():
        copied.synchronize()


def upload(tensors: Sequence[torch.Tensor], device: torch.device | str) -> Upload:
    """Start copying host tensors, which keep their strides, and stay alive until the copies have ended.

    On a thread of its own, pass a device with an index (see `resolve_device`).
    """
    device = resolve_device(device)
    if device.type != "cuda":
        return Upload([tensor.to(device) for tensor in tensors])
    queue, worker = _upload_queue(device)
    with queue.entered():
        try:
            copies = [tensor.to(device, non_blocking=True) for tensor in tensors]
        finally:
            copied = queue.record()
            worker.submit(partial(_hold_until, queue, copied, list(tensors)))
    return Upload(copies, queue, copied)


@torch.no_grad()
def snapshot(
    sources: Sequence[torch.Tensor], targets: Sequence[torch.Tensor], threads: int | None = None
) -> None:
    """Copy tensors of any device or strides into contiguous host tensors, and wait for all of them."""
    spans: list[int] = []
    gpus = set()
    try:
        for source, target in zip(sources, targets, strict=True):
            if source.shape != target.shape or source.dtype != target.dtype:
                raise ValueError(
                    f"cannot snapshot {source.dtype} {tuple(source.shape)} "
                    f"into {target.dtype} {tuple(target.shape)}"
                )
            if is_plain_memory(source) and is_plain_memory(target) and (address := source.data_ptr()):
                spans += address, target.data_ptr(), source.nbytes
                continue
            if source.is_cuda:
                gpus.add(source.device)
            target.copy_(source.resolve_conj().resolve_neg(), non_blocking=source.is_cuda)
        from_addresses, to_addresses, sizes = np.array(spans, np.int64).reshape(-1, 3).T.copy()
        rows.copy_spans(from_addresses, to_addresses, sizes, threads or torch.get_num_threads())
    finally:
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()
