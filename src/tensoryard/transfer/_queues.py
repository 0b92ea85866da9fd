"""All that differs between the back ends. A queue takes copies, and records events to wait for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tensoryard.transfer._devices import using

Event = Any  # Has `synchronize()`, as a CUDA event does.


class Passed:
    """An event with nothing before it."""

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


class CpuQueue:
    """Its copies have ended when `copy` returns."""

    def kernels_reach(self, tensor: torch.Tensor) -> bool:
        """Whether the native kernels can use this tensor without staging."""
        return is_plain_memory(tensor)

    def copies_reach(self, host: torch.Tensor) -> bool:
        """Whether `copy` can use this host tensor without staging."""
        return True

    def record_caller(self) -> Event:
        return Passed()

    def order_caller_after(self, event: Event, *results: torch.Tensor) -> None:
        """Make the caller's later work on `results` come after `event`."""

    @contextmanager
    def entered(self, after: Event = None) -> Iterator[None]:
        """The context of `copy` and `record`, which come after the given event of the caller's."""
        yield

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        # torch would apply a pending conjugation or negation to the target before the bytes have arrived.
        target.copy_(source.resolve_conj().resolve_neg(), non_blocking=True)

    def record(self) -> Event:
        return Passed()


class CudaQueue(CpuQueue):
    def __init__(self, device: torch.device) -> None:
        self._device, self._side = device, torch.cuda.Stream(device)

    def copies_reach(self, host: torch.Tensor) -> bool:
        with using(self._device):
            return host.is_contiguous() and host.is_pinned()

    def record_caller(self) -> Event:
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(blocking=True))

    def order_caller_after(self, event: Event, *results: torch.Tensor) -> None:
        current = torch.cuda.current_stream(self._device)
        current.wait_event(event)
        for result in results:
            result.record_stream(current)  # Or the stream that allocated it could reuse it too early.

    @contextmanager
    def entered(self, after: Event = None) -> Iterator[None]:
        with using(self._device), torch.cuda.stream(self._side):
            if after is not None:
                self._side.wait_event(after)
            yield

    def record(self) -> Event:
        return self._side.record_event(torch.cuda.Event(blocking=True))  # Waiting sleeps instead of spinning.
