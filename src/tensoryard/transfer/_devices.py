"""Calling CUDA from a thread of ours without disturbing the training loop."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

_CAPTURE_MODE_RELAXED = 2


def resolve_device(device: torch.device | str | int) -> torch.device:
    """Give "cuda" the index that it has on the calling thread, since other threads have their own."""
    device = torch.device(device)
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise ValueError(f'device is "{device}", but torch finds no GPU; use "cpu"')
    if device.index is not None and device.index >= torch.cuda.device_count():
        raise ValueError(f'device is "{device}", but torch finds only {torch.cuda.device_count()} GPUs')
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _exchange_capture_mode(mode: ctypes.c_int) -> None:
    if torch.version.cuda:  # Torch for AMD's GPUs calls them "cuda" too, but has no such driver.
        _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


@contextmanager
def using(gpu: torch.device) -> Iterator[None]:
    """The context of our CUDA calls: they open no other GPU, and are allowed while a graph is captured.

    In CUDA's default mode, a wait or an allocation on any thread would fail, and spoil that capture.
    """
    mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
    with torch.cuda.device(gpu):
        _exchange_capture_mode(mode)
        try:
            yield
        finally:
            _exchange_capture_mode(mode)
