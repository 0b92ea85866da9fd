"""Which saved value a rank gets, where the ranks saved different ones."""

from __future__ import annotations

from tensoryard.checkpoint._layout import GENERATORS, SUBCLASS, Layout, Variant
from tensoryard.errors import MismatchError


class RankChoice:
    def __init__(self, layout: Layout, rank: int, world_size: int, wrap: bool) -> None:
        self._layout, self._rank, self.wrap = layout, rank, wrap
        self._resized = world_size != layout.world_size
        # The rank of the saving job whose own values this one takes, if there is one.
        self.saved_rank = rank % layout.world_size if wrap or not self._resized else None

    def variant(self, number: int) -> Variant | None:
        """One of an entry's several variants; None if the rank keeps what it has; or MismatchError."""
        variants, holders = self._layout.variants(number), self._layout.holders(number)
        kinds, saved_size = {variant.kind for variant in variants}, self._layout.world_size
        if SUBCLASS in kinds and self._resized:
            raise MismatchError(f"its shards cannot be cut anew, so only {saved_size} ranks can load it")
        if self.wrap or kinds == {"buffer"}:
            rank = self._rank % saved_size
            if rank not in holders:
                rank = sorted(holders)[self._rank % len(holders)]
        elif kinds <= GENERATORS or (self._rank in holders and not self._resized):
            rank = self._rank  # A new rank's generator stays as it is, so that no two draw alike.
        else:
            savers = f"each of {saved_size} ranks" if self._resized else "other ranks"
            raise MismatchError(
                f'{savers} saved its own value; if any will do, pass per_rank="wrap" to take that '
                f"of the rank modulo {saved_size}, or rank= to take one"
            )
        return next((variant for variant in variants if rank in variant.holders), None)

    def is_new_rank(self) -> bool:
        return self.saved_rank is None and self._rank >= self._layout.world_size

    def takes(self, item: int, of_dict: Variant, is_asked_for: bool) -> bool:
        """Whether a rebuilt dict gets an item: its own rank's, else those that all saved or it asks for."""
        holders = self._layout.holders(item)
        if self.saved_rank in of_dict.holders:
            return self.saved_rank in holders
        return is_asked_for or holders is of_dict.holders or holders >= of_dict.holders
