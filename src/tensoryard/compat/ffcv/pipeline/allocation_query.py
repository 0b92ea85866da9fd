"""How a custom operation asks for scratch memory."""

from dataclasses import dataclass
from typing import Any

__all__ = ["AllocationQuery"]


@dataclass(frozen=True)
class AllocationQuery:
    """One sample's share: of a tensor on `device` if `dtype` is torch's, otherwise of a NumPy array."""

    shape: tuple[int, ...]
    dtype: Any
    device: Any = None
