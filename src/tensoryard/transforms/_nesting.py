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

    def for_values(self, context: Context) -> Context:
        context = context.at(self.owners)
        if not self.has_lists:
            return context
        firsts = self.counts.cumsum() - self.counts
        return context._replace(draws=context.draws.within(np.arange(len(self.owners)) - firsts[self.owners]))

    def around(self, values: Column) -> Column:
        for level in reversed(self.levels):
            values = level.regrouped(values)
        return values

    @staticmethod
    def partners(ours: Nesting | None, theirs: Nesting | None, follower: str, leader: str) -> np.ndarray:
        """For each of a follower's values, which of its leader's it follows. One of the two is nested."""
        either = ours or theirs
        assert either is not None
        plain = Nesting(either.ids, [], np.arange(len(either.ids)))
        ours, theirs = ours or plain, theirs or plain
        fits = ours.counts == theirs.counts if theirs.has_lists else theirs.counts > 0
        for row in np.flatnonzero(~fits & (ours.counts > 0)):
            raise ValueError(
                f"record {ours.ids[row]} has {ours.counts[row]} of {follower!r} and {theirs.counts[row]} of "
                f"{leader!r}, so the one cannot follow the other; store None where there is nothing to follow"
            )
        if theirs.has_lists:
            return np.flatnonzero(ours.counts[theirs.owners])
        return np.searchsorted(theirs.owners, ours.owners)


def grouped(column: Column, count: int | None) -> Column:
    """Each `count` rows, which are the views of one value, as one."""
    if count is None:
        return column
    if isinstance(column, torch.Tensor):
        return column.unflatten(0, (-1, count))
    return [column[first : first + count] for first in range(0, len(column), count)]
