"""Orders that users define."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

__all__ = ["TraversalOrder"]


class TraversalOrder(ABC):
    """Pass a subclass as a Loader's `order`; it is made with the loader and `order_kwargs`."""

    def __init__(self, loader: Any) -> None:
        self.loader, self.indices = loader, loader.indices
        self.seed, self.distributed = loader.seed, loader.distributed

    @abstractmethod
    def sample_order(self, epoch: int) -> Any:
        """The record ids that this rank loads in `epoch`."""
