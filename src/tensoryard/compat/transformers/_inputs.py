"""What the Trainer iterates over in place of a loader."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from tensoryard.compat._wrapping import begin_epoch, evaluation
from tensoryard.compat.accelerate import PreparedLoader
from tensoryard.loader import Batch, Loader

IGNORED = -100


@dataclass
class Inputs:
    """A loader's batches as a model's arguments. The Trainer counts the epochs and steps."""

    loader: Loader
    batches: PreparedLoader
    arguments_of: Callable[[Mapping[str, Any]], dict[str, Any]]
    trains: bool
    epoch: int = 0
    skipped: int = 0  # The steps of this epoch that were taken before the checkpoint.
    saved: Mapping[str, Any] = field(default_factory=dict)  # The loader's state in that checkpoint.
    latest: Batch = field(default_factory=Batch)

    def __len__(self) -> int:
        return len(self.loader) - self.skipped

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self.skipped:
            self.loader.load_state_dict(self.saved)
        elif self.trains:
            begin_epoch(self.loader, self.epoch)
        with nullcontext() if self.trains else evaluation(self.loader, 0):
            for batch in self.batches:
                self.latest = batch
                yield self.arguments_of(batch)


def is_packed(batch: Mapping[str, Any]) -> bool:
    """Whether only `position_ids` tells a row's documents apart."""
    return "input_ids" in batch and "position_ids" in batch and "attention_mask" not in batch


def samples_of(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    """For a collator. Numbers and flat arrays of integers are Python's, as in a `datasets.Dataset`."""
    sizes = {name: len(column) if _has_rows(column) else None for name, column in columns.items()}
    if None in sizes.values() or len(set(sizes.values())) > 1:
        raise ValueError(
            f"data_collator takes samples, and the loader's columns have these numbers of rows: {sizes}; "
            "leave out data_collator, or the batch transform that collates"
        )
    return [dict(zip(columns, map(_plain, values))) for values in zip(*columns.values())]


def without_padding(batch: Batch) -> dict[str, Any]:
    """Columns whose loss is that of the batch's real samples. One row always stays, for the model to run."""
    rows, real = len(batch.valid), int(batch.valid.sum())
    if is_packed(batch) and "labels" in batch:  # It may have been flattened into one row.
        labels = batch["labels"].clone()
        labels.view(rows, -1)[real:] = IGNORED
        return {**batch, "labels": labels}
    return {name: column[: max(real, 1)] if _has_rows(column) else column for name, column in batch.items()}


def _has_rows(column: Any) -> bool:
    return isinstance(column, list) or (isinstance(column, torch.Tensor) and column.ndim > 0)


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and (
        value.ndim == 0 or (value.ndim == 1 and not value.is_floating_point())
    ):
        return value.tolist()
    return value
