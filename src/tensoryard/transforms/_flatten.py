"""A batch of packed sequences as one row, for FlashAttention."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tensoryard.transforms._transform import BatchTransform, Context


@dataclass(frozen=True)
class Flatten(BatchTransform):
    """In `batch_transforms`: join a batch of `ty.sequences` into one row, as FlashAttention takes it.

    Each column with the shape of `position_ids` goes from (B, L) to (1, B * L). Added are the documents'
    offsets `cu_seq_lens_q` and `cu_seq_lens_k` (int32, from 0), the longest's length `max_length_q` and
    `max_length_k` (Python ints), and each token's document `seq_idx` (int32), which convolutions and
    state-space layers take. A sequence's padding counts as one more document.

    Example:
        ty.Loader(ty.sequences(documents, 4096), 8, batch_transforms=[T.Flatten()])
    """

    def apply(self, value: Mapping[str, Any], context: Context) -> dict[str, Any]:
        positions = value.get("position_ids")
        if not isinstance(positions, torch.Tensor) or positions.ndim != 2:
            raise ValueError(
                f"Flatten needs the column 'position_ids' of ty.sequences; the batch has {list(value)}"
            )
        is_start = positions.numpy() == 0
        is_start[:, 0] = True
        offsets = np.append(np.flatnonzero(is_start), is_start.size).astype(np.int32)
        longest = int(np.diff(offsets).max())
        batch = {
            name: column.reshape(1, -1) if getattr(column, "shape", None) == positions.shape else column
            for name, column in value.items()
        }
        batch["cu_seq_lens_q"], batch["cu_seq_lens_k"] = torch.from_numpy(offsets), torch.tensor(offsets)
        batch["max_length_q"] = batch["max_length_k"] = longest
        batch["seq_idx"] = torch.from_numpy(np.cumsum(is_start, dtype=np.int32)[None] - 1)
        return batch
