"""Extra outputs of a loader."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tensoryard.compat.ffcv.pipeline.operation import Operation

__all__ = ["PipelineSpec"]


@dataclass
class PipelineSpec:
    """An output that starts from a field, or from the result of an operation in another pipeline."""

    source: str | Operation
    decoder: Operation | None = None
    transforms: Sequence[Operation | torch.nn.Module] | None = None
