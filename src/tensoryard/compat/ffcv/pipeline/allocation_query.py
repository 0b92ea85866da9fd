"""For scripts that define operations: they import, and a Loader then names the replacement."""

from dataclasses import dataclass
from typing import Any

__all__ = ["AllocationQuery"]


@dataclass(frozen=True)
class AllocationQuery:
    shape: tuple[int, ...]
    dtype: Any
    device: Any = None
