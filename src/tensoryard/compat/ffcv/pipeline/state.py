"""What a custom operation is told of its input, and tells of its output."""

from dataclasses import dataclass
from typing import Any

__all__ = ["State"]


@dataclass
class State:
    """`shape` is one sample's. With `jit_mode` the batch is a NumPy array, and otherwise a tensor."""

    jit_mode: bool
    device: Any
    shape: tuple[int, ...]
    dtype: Any
