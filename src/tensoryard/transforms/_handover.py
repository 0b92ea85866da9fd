"""Turning a finished column into a model's arguments, which need not have a row for each sample."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tensoryard.transforms._draft import Draft
from tensoryard.transforms._transform import BatchTransform, ColumnTransform, Context


class Handover(ColumnTransform):
    """Stands anywhere in a column's chain, and runs after `map`, before the other batch transforms."""

    key: str  # The name that the column gets, unless it is a `Views`, whose name was chosen.

    @abstractmethod
    def arguments(self, column: Any, batch: Mapping[str, Any], context: Context) -> dict[str, Any]:
        """What takes the place of `column` in `batch`, and of any that the chain's steps added."""

    def apply(self, draft: Draft, context: Context) -> None:
        pass


@dataclass(frozen=True)
class HandingOver(BatchTransform):
    step: Handover
    column: str
    key: str
    added: frozenset[str]  # By the steps of the column's chain.

    @property
    def name(self) -> str:
        return self.step.name

    def apply(self, batch: Mapping[str, Any], context: Context) -> dict[str, Any]:
        others = dict(batch)
        if self.column not in others:
            raise ValueError(f"map must keep {self.column!r}, which becomes {self.key!r}")
        arguments = self.step.arguments(others.pop(self.column), others, context)
        arguments[self.key] = arguments.pop(self.step.key)
        for name in (arguments.keys() & others.keys()) - self.added:
            raise ValueError(
                f"{self.column!r} gives the column {name!r}, and the batch has another of that name; rename "
                f"that, or make the entry T.Views({self.column!r}, steps) under a new name"
            )
        return others | arguments
