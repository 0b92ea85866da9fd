"""The loader's batches on their way to a device."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import cache, partial

import torch

from tensoryard.runtime import Worker
from tensoryard.transfer._devices import resolve_device
from tensoryard.transfer._queues import CudaQueue, Event

# The sources of uploads, by the event that ends their copies. Whichever thread sees it pass drops them.
_sources: dict[Event, list[torch.Tensor]] = {}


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


def _drop_when_copied(queue: CudaQueue, copied: Event) -> None:
    try:
        with queue.entered():
            copied.synchronize()
    except RuntimeError as error:  # Nobody waits for this job.
        warnings.warn(f"copying a batch to the GPU failed: {error}", stacklevel=1)
    _sources.pop(copied, None)


def _drop_copied() -> None:
    """The worker can wait long for the GIL, and for each source that is kept meanwhile another is pinned."""
    for copied in _sources.copy():
        if not copied.query():  # Nor have the later ones of its queue.
            return
        _sources.pop(copied, None)


def upload(tensors: Sequence[torch.Tensor], device: torch.device | str) -> Upload:
    """Start copying host tensors, which keep their strides, and stay alive until the copies have ended.

    On a thread of its own, pass a device with an index (see `resolve_device`).
    """
    device = resolve_device(device)
    if device.type != "cuda":
        return Upload([tensor.to(device) for tensor in tensors])
    queue, worker = _upload_queue(device)
    with queue.entered():
        _drop_copied()
        try:
            copies = [tensor.to(device, non_blocking=True) for tensor in tensors]
        finally:
            copied = queue.record()
            _sources[copied] = list(tensors)
            worker.submit(partial(_drop_when_copied, queue, copied))
    return Upload(copies, queue, copied)
