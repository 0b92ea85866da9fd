"""What the first rank makes of all ranks' matches: the result, or a MismatchError with advice that fits."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from tensoryard.checkpoint.huggingface import Translation
from tensoryard.checkpoint.load._findings import UNUSED, VISITED, Findings
from tensoryard.errors import MismatchError

_MOST_KEYS = 8


class Report(NamedTuple):
    """What one rank's match has found."""

    usage: bytearray
    faults: list[str]
    missing: list[str]
    per_rank: list[str]


class Verdict(NamedTuple):
    missing: list[str]
    unexpected: list[str]
    per_rank: list[str]
    seed: int  # For first values, which must be the same on all ranks.


def some(keys: list[str]) -> str:
    more = len(keys) - _MOST_KEYS
    return ", ".join(keys[:_MOST_KEYS]) + (f" and {more} more keys" if more > 0 else "")


def judge(
    match: Findings, translation: Translation, stored_entries: int, messages: list[Any]
) -> tuple[Any, ...]:
    """Entries beyond `stored_entries` are those of each rank's own translation."""
    reports = [Report(*message) for message in messages]
    usage = np.frombuffer(match.usage, np.uint8).copy()
    for report in reports:
        shared = usage[:stored_entries]
        np.maximum(shared, np.frombuffer(report.usage, np.uint8)[:stored_entries], out=shared)
    parents = np.array([entry.parent for entry in match.layout.entries])
    unused = np.flatnonzero((usage == UNUSED) & (parents >= 0) & (usage[parents] == VISITED)).tolist()
    unexpected = [match.name(number) for number in unused]
    faults = _each_once([report.faults for report in reports])
    missing = _each_once([report.missing for report in reports])

    def full(names: Iterable[str]) -> set[str]:
        return {match.name(match.index.root, name) for name in names}

    for key in full(translation.tied).intersection(missing):
        faults.append(f"{key}: the model should tie it, but has not; call its tie_weights()")
    only_heads = full(translation.heads).issuperset(missing)
    spare = full(translation.spare) if only_heads else set()
    strangers = [key for key in unexpected if key not in spare]
    loads_nothing = all(map(match.layout.children, np.flatnonzero(usage).tolist()))
    remedy = ""
    if (missing or strangers) and (match.options.strict or loads_nothing):
        if not faults:  # Or the keys may differ for the same cause, which no option mends.
            remedy = "\n" + _remedy(missing, strangers, loads_nothing, translation.applies, only_heads)
        faults += [f"{key}: missing from the checkpoint" for key in missing]
        faults += [f"{key}: unexpected in the checkpoint" for key in strangers]
    if faults:
        heading = f"{match.index.where} does not fit the state; nothing was loaded:"
        raise MismatchError("\n  ".join([heading, *faults]) + remedy)
    per_rank = _each_once([report.per_rank for report in reports])
    return tuple(Verdict(missing, unexpected, per_rank, torch.initial_seed()))


def _remedy(
    missing: list[str], unexpected: list[str], nothing: bool, is_model: bool, only_heads: bool
) -> str:
    if is_model and only_heads and not unexpected:
        return "To start these afresh, as for a new task, pass strict=False."
    if is_model:
        return "These are another model's weights: make the model from the configuration that came with them."
    if nothing:
        return "No key matches: pass key= for a part of the checkpoint, or rename= for other names."
    if missing and unexpected:
        return "If these are the same values under other names, pass rename=; it can also leave keys out."
    if missing:
        return "If these are new, and should keep the values that they have, pass strict=False."
    return "If the state should take only a part, pass key=, or leave the rest out with rename={name: None}."


def _each_once(lists: list[list[str]]) -> list[str]:
    return list(dict.fromkeys(text for texts in lists for text in texts))
