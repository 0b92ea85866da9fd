"""Tables that several ranks wrote without sample ids, whose order is not that of any dataset."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from tensoryard.errors import MismatchError
from tensoryard.format import PartEntry

# The (rank, records) of each stretch of such a table. For any other table it is empty.
ByRank = tuple[tuple[int, int], ...]


def by_rank_of(parts: Sequence[PartEntry]) -> ByRank:
    stretches = groupby((part for part in parts if "rank" in part), lambda part: part["rank"])
    by_rank = tuple((rank, sum(part["records"] for part in own)) for rank, own in stretches)
    return by_rank if len(by_rank) > 1 else ()


def check_lined_up(one: ByRank, other: ByRank) -> None:
    """Two tables that the same ranks wrote alike do line up."""
    if one != other:
        raise MismatchError(
            "a table that several ranks wrote without sample ids holds one rank's records after another's, "
            "so they would be paired with other samples; write it with put_batch(..., ids=batch.ids), or say "
            "their order with table.select(order)"
        )
