"""What a batch of sequences holds beside its columns."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any


def add_model_arguments(batch: MutableMapping[str, Any]) -> None:
    """Hugging Face's models keep documents apart by `position_ids` only if they build no cache.

    The columns are the sign, so this holds through any view or mixture, and for sequences that were stored.
    """
    if "position_ids" in batch and "input_ids" in batch:
        batch.setdefault("use_cache", False)
