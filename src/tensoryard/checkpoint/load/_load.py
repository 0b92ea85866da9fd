"""The steps of a load: the whole state in one process, or in place on any number of ranks."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from tensoryard.checkpoint._background import wait_for_background
from tensoryard.checkpoint._collector import collector_paused
from tensoryard.checkpoint._folders import storage_at
from tensoryard.checkpoint._index import Index
from tensoryard.checkpoint._objects import is_plain
from tensoryard.checkpoint.load._findings import UNUSED, VISITED
from tensoryard.checkpoint.load._match import Match
from tensoryard.checkpoint.load._match_optimizer import OptimizerMatch
from tensoryard.checkpoint.load._open import read_newest
from tensoryard.checkpoint.load._options import LoadOptions, Rename
from tensoryard.checkpoint.load._rebuild import WholeState
from tensoryard.errors import MismatchError
from tensoryard.ranks import Agreement
from tensoryard.runtime import warn_caller
from tensoryard.storage import Location, Storage

_MOST_KEYS_IN_WARNING = 8


@dataclass(frozen=True)
class LoadResult:
    """Key paths joined by "/", the same on every rank."""

    missing: list[str]  # In the state, but not in the checkpoint.
    unexpected: list[str]  # In the checkpoint, but in no rank's state.
    per_rank: list[str]  # Saved with different values by different ranks.


def load(
    path: Location,
    into: Any = None,
    strict: bool = True,
    per_rank: Literal["raise", "wrap"] = "raise",
    group: dist.ProcessGroup | None = None,
    *,
    key: str | None = None,
    cast: bool = False,
    rename: Rename | None = None,
) -> Any:
    """Return the whole state, in this process alone; or fill `into`, on every rank of `group`.

    `path` is a checkpoint, a .safetensors file, a Hugging Face folder, or a file from torch.save, on a disk
    or on S3. Only our own checkpoints have checksums.

    `key` takes one part of it, such as "model" or "ema/model". `rename` is a function or a dict that gives
    each stored name there (its keys joined by "/") the state's name for it, or None to ignore it. `cast`
    allows tensors of another floating-point dtype. `per_rank="wrap"` lets a job of another size load values
    that differed between ranks.

    With `into`, a MismatchError comes before any tensor changes, and the result lists the keys that are
    `.missing`, `.unexpected` (errors, unless `strict` is False) and `.per_rank`. After a CorruptError some
    tensors may hold saved values already, but none holds damaged ones.

        ty.load("runs/gpt/step-00001000", into=model, key="model")
        ty.load("gpt2/", into=model, cast=True, rename=lambda name: f"transformer.{name}", strict=False)
    """
    storage, options = storage_at(path), LoadOptions(strict, per_rank, key, cast, rename)
    wait_for_background()
    if into is not None:
        with Agreement("load", group) as agreement:
            return load_into(storage, into, options, agreement)
    state, differing = read_newest(storage, _read_whole, options)
    if differing:
        warn_caller(
            f"ranks saved different values under {_some(differing)}; this is the lowest rank's copy, "
            "and `into` gives each rank its own"
        )
    return state


def _some(keys: list[str]) -> str:
    more = len(keys) - _MOST_KEYS_IN_WARNING
    return ", ".join(keys[:_MOST_KEYS_IN_WARNING]) + (f" and {more} more keys" if more > 0 else "")


def _read_whole(index: Index) -> tuple[Any, list[str]]:
    whole = WholeState(index)
    with collector_paused():
        state = whole.value(index.root)
    whole.reads.run()
    return state, whole.per_rank


def load_into(storage: Storage, state: Any, options: LoadOptions, agreement: Agreement) -> LoadResult:
    """What is wrong with the checkpoint is a SharedError, after which `agreement` is still of use."""
    if is_plain(state) and not isinstance(state, (dict, list)):
        raise TypeError(f"cannot load into a {type(state).__name__} in place; put it in a dict")
    with torch.no_grad():
        return read_newest(storage, lambda index: _fill(index, state, options, agreement), options, agreement)


class _Report(NamedTuple):
    """What one rank's match has found."""

    usage: bytearray
    faults: list[str]
    missing: list[str]
    per_rank: list[str]


def _fill(index: Index, state: Any, options: LoadOptions, agreement: Agreement) -> LoadResult:
    match = Match(index, options, agreement.rank, agreement.size)

    @collector_paused()
    def prepare() -> tuple[Any, ...]:
        match.state(state)
        for optimizer in match.optimizers:
            OptimizerMatch(match, optimizer).run()
        return tuple(_Report(match.usage, match.faults, match.missing, match.per_rank))

    def change_objects() -> None:
        for change in match.before_reads:
            change.target.load_state_dict(change.new_state)
            undo.callback(change.target.load_state_dict, change.old_state)

    loads_nothing, *lists = agreement.together(prepare, partial(_judge, match))
    result = LoadResult(*lists)
    with ExitStack() as undo:
        agreement.together(change_objects)
        agreement.together(match.reads.run)
        undo.pop_all()
    for change in match.after_reads:
        change()
    if loads_nothing:
        warn_caller(
            f"nothing was loaded from {index.where}: it has {_some(result.unexpected) or 'no other keys'}, "
            f"and the state has {_some(result.missing) or 'none'}; pass key= or rename= to match them"
        )
    if match.unfilled:
        warn_caller(
            f"{index.where} has no values for the buffers {_some(match.unfilled)}; if the model came from "
            "to_empty they hold garbage, so compute them again"
        )
    return result


def _judge(match: Match, messages: list[Any]) -> tuple[Any, ...]:
    """On the first rank: whether no key matches, and the result's fields; or a MismatchError."""
    reports = [_Report(*message) for message in messages]
    usage = np.zeros(len(match.usage), np.uint8)
    for report in reports:
        np.maximum(usage, np.frombuffer(report.usage, np.uint8), out=usage)
    parents = np.array([entry.parent for entry in match.layout.entries])
    unused = np.flatnonzero((usage == UNUSED) & (parents >= 0) & (usage[parents] == VISITED))
    unexpected = [match.name(number) for number in unused.tolist()]
    faults = _each_once([report.faults for report in reports])
    missing = _each_once([report.missing for report in reports])
    remedy = ""
    if match.options.strict and (missing or unexpected):
        faults += [f"{key}: missing from the checkpoint" for key in missing]
        faults += [f"{key}: unexpected in the checkpoint" for key in unexpected]
        remedy = "\nPass strict=False to ignore missing and unexpected keys."
    if faults:
        heading = f"{match.index.where} does not fit the state; nothing was loaded:"
        raise MismatchError("\n  ".join([heading, *faults]) + remedy)
    used = np.flatnonzero(usage).tolist()
    loads_nothing = bool(missing or unexpected) and all(map(match.layout.children, used))
    return loads_nothing, missing, unexpected, _each_once([report.per_rank for report in reports])


def _each_once(lists: list[list[str]]) -> list[str]:
    return list(dict.fromkeys(text for texts in lists for text in texts))
