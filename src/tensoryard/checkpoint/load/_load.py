"""The steps of a load: the whole state in one process, or in place on any number of ranks."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist

from tensoryard.checkpoint._background import wait_for_background
from tensoryard.checkpoint._collector import collector_paused
from tensoryard.checkpoint._folders import storage_at
from tensoryard.checkpoint._index import Index
from tensoryard.checkpoint._objects import is_plain
from tensoryard.checkpoint.huggingface import Translation, translate
from tensoryard.checkpoint.load._match import Match
from tensoryard.checkpoint.load._match_optimizer import OptimizerMatch
from tensoryard.checkpoint.load._meta import MetaTensors
from tensoryard.checkpoint.load._open import read_newest
from tensoryard.checkpoint.load._options import LoadOptions, Rename
from tensoryard.checkpoint.load._rebuild import WholeState
from tensoryard.checkpoint.load._untie import untie
from tensoryard.checkpoint.load._verdict import Report, Verdict, judge, some
from tensoryard.ranks import Agreement
from tensoryard.runtime import warn_caller
from tensoryard.storage import Location, Storage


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
    device: torch.device | str | int | None = None,
    rank: int | None = None,
) -> Any:
    """Return the whole state, in this process alone; or fill `into`, on every rank of `group`.

    `path` is a checkpoint, a .safetensors file, a Hugging Face folder, or a file from torch.save, on a disk
    or in a bucket. Only our own checkpoints have checksums. A model of transformers or peft gets what
    `from_pretrained` would give it. A module on the meta device gets memory, on `device` or else its mesh's.

    `key` takes one part of it, such as "model" or "ema/model". `rename` is a function or a dict that gives
    each stored name there (its keys joined by "/") the state's name for it, or None to ignore it. `cast`
    allows tensors of another floating-point dtype. `per_rank="wrap"` lets a job of another size load values
    that differed between ranks, and `rank` takes those of one rank.

    With `into`, a MismatchError comes before any tensor changes, and the result lists the keys that are
    `.missing`, `.unexpected` (errors, unless `strict` is False) and `.per_rank`. A Hugging Face folder's
    modules for another task, such as a pooler, are unexpected but no error. After a CorruptError some tensors
    may hold saved values already, but none holds damaged ones.

        ty.load("runs/gpt/step-00001000", into=model, key="model")
        ty.load("gpt2/", into=meta_model, device="cuda", cast=True)
    """
    storage, options = storage_at(path), LoadOptions(strict, per_rank, key, cast, rename, device, rank)
    wait_for_background()
    if into is not None:
        with Agreement("load", group) as agreement:
            return load_into(storage, into, options, agreement)
    if device is not None:
        raise ValueError("device is for the modules of `into`; without that, the state comes on the CPU")
    state, differing = read_newest(storage, _read_whole, options)
    if differing:
        warn_caller(f"only the lowest rank's copy of {some(differing)} was read; pass rank= to choose one")
    return state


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


def _fill(index: Index, state: Any, options: LoadOptions, agreement: Agreement) -> LoadResult:
    undo = ExitStack()
    # A tensor's device has its number, which "cuda" lacks.
    device = None if options.device is None else torch.empty(0, device=options.device).device
    meta = MetaTensors(device, undo)
    translation: Translation
    match: Match

    @collector_paused()
    def prepare() -> tuple[Any, ...]:
        nonlocal translation, match
        translation = translate(index, state)
        if translation.tied:
            untie(state, translation, undo)
        match = Match(translation, options, agreement.rank, agreement.size, meta)
        match.state(state)
        for optimizer in match.optimizers:
            OptimizerMatch(match, optimizer).run()
        return tuple(Report(match.usage, match.faults, match.missing, match.per_rank))

    def decide(reports: list[Any]) -> tuple[Any, ...]:
        return judge(match, translation, len(index.layout.entries), reports)

    def change_objects() -> None:
        meta.initialise(match.tensors.is_filled, verdict.seed)
        for change in match.before_reads:
            change.target.load_state_dict(change.new_state)
            undo.callback(change.target.load_state_dict, change.old_state)

    with undo:
        verdict = Verdict(*agreement.together(prepare, decide))
        agreement.together(change_objects)
        agreement.together(match.reads.run)
        undo.pop_all()
    for change in (*match.after_reads, *translation.changes):
        change()
    if options.strict and verdict.unexpected:
        warn_caller(f"the model has no use for {some(verdict.unexpected)} in {index.where}")
    return LoadResult(verdict.missing, verdict.unexpected, verdict.per_rank)
