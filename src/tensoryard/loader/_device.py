"""A batch's way to the device: pinned by a worker, and uploaded only just before it is needed."""

from __future__ import annotations

import torch

from tensoryard.loader._batch import Batch, TakenApart
from tensoryard.transfer import Upload, upload, using


class Staged:
    """A finished batch on the host."""

    def __init__(self, batch: Batch, device: torch.device | None) -> None:
        self._batch, self._device = batch, device
        self._upload: Upload | None = None
        if device is not None:
            self._apart = TakenApart(batch)
            self._tensors = self._apart.tensors
            if device.type == "cuda":
                with using(device):  # Or pinning would open a context on GPU 0.
                    self._tensors = [_pinned(tensor) for tensor in self._tensors]

    def start_upload(self) -> None:
        if self._device is not None and self._upload is None:
            self._upload = upload(self._tensors, self._device)

    def arrived(self) -> Batch:
        """The batch where it belongs. The caller's stream waits for the copy; the caller does not."""
        return self._batch if self._upload is None else self._apart.rebuilt(self._upload.wait())


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    """Stacked columns were made in pinned memory, and stay where they are."""
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_pinned():
        return tensor
    # `pin_memory` keeps the strides, and so cannot copy an expanded tensor.
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)
