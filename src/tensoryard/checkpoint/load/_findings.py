"""What a match finds, and the changes that it prepares."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tensoryard.checkpoint._index import Index
from tensoryard.checkpoint._layout import SUBCLASS, TENSORS, Variant
from tensoryard.checkpoint._subclasses import class_name
from tensoryard.checkpoint.load._choice import RankChoice
from tensoryard.checkpoint.load._options import LoadOptions
from tensoryard.checkpoint.load._rebuild import Rebuilder
from tensoryard.errors import MismatchError
from tensoryard.format import path_text

# What a rank did with an entry. One that no rank has used is unexpected, unless its parent is SETTLED.
UNUSED, VISITED, SETTLED = range(3)


class Fit(enum.Enum):
    """How closely the saved value must fit the one that is there."""

    EXACT = enum.auto()  # The caller's own containers, and modules.
    TENSORS = enum.auto()  # An object's state: it gets whatever keys it saved, but its tensors must fit.
    FREE = enum.auto()  # What is there only saves memory, if it happens to fit.


@dataclass(slots=True)
class Saved:
    """An entry, and this rank's value of it."""

    number: int
    variant: Variant


class Misfit(Exception):
    """A saved value does not fit its target."""


class Findings(Rebuilder):
    def __init__(self, index: Index, options: LoadOptions, rank: int, world_size: int) -> None:
        super().__init__(index)
        self.options = options
        self.choice = RankChoice(self.layout, rank, world_size, options.per_rank == "wrap")
        self.usage = bytearray(len(self.layout.entries))
        self.missing: list[str] = []
        self.per_rank: list[str] = []
        self.faults: list[str] = []
        self.after_reads: list[Callable[[], Any]] = []

    def name(self, number: int, *keys: Any) -> str:
        return path_text((*self.layout.path(number), *keys))

    def fault(self, number: int, cause: object) -> None:
        self.usage[number] = SETTLED
        self.faults.append(f"{self.name(number) or 'the state'}: {cause}")

    def misfit(self, saved: Saved, wanted: str) -> Misfit:
        kind = saved.variant.kind
        if kind in TENSORS:
            return Misfit(f"{self.layout.tensors[saved.variant.detail]} was saved, not {wanted}")
        if kind == SUBCLASS:
            return Misfit(f"a {class_name(saved.variant.detail)} was saved, not {wanted}")
        is_plain = kind in ("value", "encoded", "bytes", "bytearray")
        return Misfit(f"a {'plain value' if is_plain else kind} was saved, not {wanted}")

    def choose(self, number: int) -> Saved | None:
        """This rank's value of an entry, or None if what it has must stay."""
        variants = self.layout.variants(number)
        if len(variants) == 1:
            self.usage[number] = VISITED
            return Saved(number, variants[0])
        self.usage[number] = SETTLED
        self.per_rank.append(self.name(number))
        try:
            variant = self.choice.variant(number)
        except MismatchError as error:
            self.fault(number, error)
            return None
        return None if variant is None else Saved(number, variant)
