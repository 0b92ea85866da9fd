"""For scripts that define operations: they import, and a Loader then names the replacement."""

from dataclasses import dataclass
from typing import Any

__all__ = ["State"]


@dataclass
class State:
    jit_mode: bool
    device: Any
    shape: tuple[int, ...]
    dtype: Any
