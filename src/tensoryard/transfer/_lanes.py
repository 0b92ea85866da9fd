"""All that differs between the back ends. A lane queues copies, and marks points in a queue to wait for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

Mark = Any  # Has `synchronize()`, as a CUDA event does.


class Passed:
    """A mark with nothing before it."""

    def synchronize(self) -> None:
        pass


def is_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are simply the bytes at its `data_ptr()`, in order."""
    return (
        tensor.is_cpu
        and type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
    )


class CpuLane:
    """Its copies have ended when `copy` returns."""

    def kernels_reach(self, tensor: torch.Tensor) -> bool:
        """Whether the native kernels can use this tensor without staging."""
        return is_plain_memory(tensor)

    def copies_reach(self, host: torch.Tensor) -> bool:
        """Whether `copy` can use this host tensor without staging."""
        return True

    def mark_caller(self) -> Mark:
        return Passed()

    def order_caller_after(self, mark: Mark, *results: torch.Tensor) -> None:
        mark.synchronize()

    @contextmanager
    def entered(self, after: Mark = None) -> Iterator[None]:
        """The context of `copy` and `mark`, which come after the given mark of the caller's."""
        yield

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        # torch would apply a pending conjugation or negation to the target before the bytes have arrived.
        target.copy_(source.resolve_conj().resolve_neg(), non_blocking=True)

    def mark(self) -> Mark:
        return Passed()


class CudaLane(CpuLane):
    def __init__(self, device: torch.device) -> None:
        self._device, self._side = device, torch.cuda.Stream(device)

    def copies_reach(self, host: torch.Tensor) -> bool:
        with torch.cuda.device(self._device):
            return host.is_contiguous() and host.is_pinned()

    def mark_caller(self) -> Mark:
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(blocking=True))

    def order_caller_after(self, mark: Mark, *results: torch.Tensor) -> None:
        current = torch.cuda.current_stream(self._device)
        current.wait_event(mark)
        for result in results:
            result.record_stream(current)  # Or the stream that allocated it could reuse it too early.

    @contextmanager
    def entered(self, after: Mark = None) -> Iterator[None]:
        # Without the device guard, a new thread would open a context on GPU 0 when it leaves the stream.
        with torch.cuda.device(self._device), torch.cuda.stream(self._side):
            if after is not None:
                self._side.wait_event(after)
            yield

    def mark(self) -> Mark:
        return self._side.record_event(torch.cuda.Event(blocking=True))  # Waiting sleeps instead of spinning.
