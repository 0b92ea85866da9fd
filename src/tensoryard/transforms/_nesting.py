"""Steps see a flat run of values. This takes `Optional`, `ListOf` and views apart, and puts them back."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from tensoryard.fields import Field, LazyColumn, ListOf, NestedColumn
from tensoryard.image import Column
from tensoryard.transforms._transform import Context


@dataclass(frozen=True)
class Nesting:
    """How the values of a column of `Optional` or `ListOf` belong to its records."""

    ids: np.ndarray
    levels: list[NestedColumn]  # From the outside in.
    owners: np.ndarray  # For each value, its record's row.

    @staticmethod
    def of(column: LazyColumn, field: Field) -> tuple[Nesting, LazyColumn]:
        """The nesting of a column, and the column of its values of `field`."""
        ids, levels, owners = column.ids, [], np.arange(len(column))
        while isinstance(column, NestedColumn) and column.field != field:
            levels.append(column)
            owners, column = owners[column.rows], column.values
        return Nesting(ids, levels, owners), column

    @property
    def has_lists(self) -> bool:
        return any(isinstance(level.field, ListOf) for level in self.levels)

    @property
    def counts(self) -> np.ndarray:
        """How many values each record has."""
        return np.bincount(self.owners, minlength=len(self.ids))

    @property
    def positions(self) -> np.ndarray:
        """Each value's, among those of its record."""
        return np.arange(len(self.owners)) - (self.counts.cumsum() - self.counts)[self.owners]

    def for_values(self, context: Context) -> Context:
        context = context.at(self.owners)
        return context._replace(draws=context.draws.within(self.positions)) if self.has_lists else context

    def around(self, values: Column) -> Column:
        for level in reversed(self.levels):
            values = level.regrouped(values)
        return list(values)

    def following(self, theirs: Nesting | None, follower: str, leader: str) -> np.ndarray:
        """For each value, which of a leader's it follows, or -1 where the leader is None."""
        if theirs is None:
            return self.owners
        firsts = np.where(theirs.counts > 0, theirs.counts.cumsum() - theirs.counts, -1)
        if not theirs.has_lists:
            return firsts[self.owners]
        for row in np.flatnonzero((self.counts != theirs.counts) & (self.counts > 0)):
            raise ValueError(
                f"record {self.ids[row]} has {self.counts[row]} of {follower!r} and {theirs.counts[row]} of "
                f"{leader!r}, so the one cannot follow the other value by value"
            )
        return firsts[self.owners] + self.positions

    def only(self, chosen: np.ndarray) -> Nesting:
        """Of these values. `around` still takes them all."""
        return Nesting(self.ids, self.levels, self.owners[chosen])


def grouped(column: Column, count: int | None) -> Column:
    """Each `count` rows, which are the views of one value, as one."""
    if count is None:
        return column
    if isinstance(column, torch.Tensor):
        return column.unflatten(0, (-1, count))
    return [column[first : first + count] for first in range(0, len(column), count)]
