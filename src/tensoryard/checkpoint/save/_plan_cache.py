"""A run saves the same layout again and again, so the first rank keeps its last plan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from tensoryard.checkpoint._grouping import first_equals
from tensoryard.checkpoint.save._describe import Description
from tensoryard.checkpoint.save._plan import Plan, make_plan


class _Kept(NamedTuple):
    inputs: tuple[int, list[bytes]]  # The chunk size, and a hash of each rank's structure.
    equal_values: np.ndarray
    plan: Plan


_last: _Kept | None = None


def plan_for(descriptions: Sequence[Description], chunk_bytes: int) -> Plan:
    """A plan depends on the ranks' structures and on which of their values are equal, not on the values."""
    global _last
    inputs = chunk_bytes, [xxh3_128_digest(description.structure) for description in descriptions]
    if (
        _last
        and _last.inputs == inputs
        and np.array_equal(_last.equal_values, _equal_values(_last.plan, descriptions))
    ):
        return _last.plan
    _last = None  # Frees its memory first.
    plan = make_plan(descriptions, chunk_bytes)
    _last = _Kept(inputs, _equal_values(plan, descriptions), plan)
    return plan


def _equal_values(plan: Plan, descriptions: Sequence[Description]) -> np.ndarray:
    """The entries of all ranks that have a fingerprint, and for each the first that is equal to it."""
    fingerprints = np.concatenate([description.fingerprints for description in descriptions])
    compared = np.flatnonzero(fingerprints)
    return np.stack([compared, first_equals(plan.entry_numbers[compared], fingerprints[compared])])
