"""Loading: the whole state in one process, or in place on any number of ranks."""

from __future__ import annotations

import errno
import json
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from tensoryard.checkpoint._collector import collector_paused
from tensoryard.checkpoint._flatten import is_plain
from tensoryard.checkpoint._index import KIND, Index
from tensoryard.checkpoint._match import UNWANTED, VISITED, Fit, Match
from tensoryard.checkpoint._match_optimizer import match_optimizer
from tensoryard.checkpoint._rebuild import WholeState
from tensoryard.checkpoint._save import storage_at, wait_for_background
from tensoryard.checkpoint._step_folders import newest_step, step_name
from tensoryard.errors import CorruptError, MismatchError
from tensoryard.format import Manifest, path_text, read_manifest
from tensoryard.ranks import Agreement
from tensoryard.storage import Location, Storage

_MOST_KEYS_IN_WARNING = 8
_Result = TypeVar("_Result")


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
) -> Any:
    """Return the whole state, in this process alone; or fill `into`, on every rank of `group`.

    With `into`, a MismatchError comes before any tensor changes, and the result lists the keys that are
    `.missing`, `.unexpected` (errors, unless `strict` is False) and `.per_rank`. After a CorruptError some
    tensors may hold saved values already, but none holds damaged ones.
    """
    storage = storage_at(path)
    check_options(per_rank)
    wait_for_background()
    if into is not None:
        with Agreement("load", group) as agreement:
            outcome = load_into(storage, into, strict, per_rank, agreement)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome
    state, differing = read_newest(storage, _read_whole)
    if differing:
        more = len(differing) - _MOST_KEYS_IN_WARNING
        warnings.warn(
            f"ranks saved different values under {', '.join(differing[:_MOST_KEYS_IN_WARNING])}"
            f"{f' and {more} more keys' * (more > 0)}; this is the lowest rank's copy, "
            "and `into` gives each rank its own",
            stacklevel=2,
        )
    return state


def check_options(per_rank: str) -> None:
    if per_rank not in ("raise", "wrap"):
        raise ValueError(f'per_rank must be "raise" or "wrap", not {per_rank!r}')


def _manifest(storage: Storage) -> Manifest:
    try:
        manifest = read_manifest(storage)
    except NotADirectoryError:
        raise MismatchError(
            f"{storage.where()} is not a folder, as a checkpoint is; if torch.save wrote it, use torch.load"
        ) from None
    if manifest.kind is None and (step := newest_step(storage)) is not None:
        latest = storage.where(step_name(step))
        cause = f"This folder holds steps; use Checkpoints.restore, or load the latest, {latest}"
        raise FileNotFoundError(errno.ENOENT, cause, storage.where())
    return manifest.expect(KIND, storage)


def read_newest(storage: Storage, read: Callable[[Index], _Result]) -> _Result:
    """Read the checkpoint, and begin again if another process replaces it meanwhile."""
    manifest = _manifest(storage)
    while True:
        try:
            return read(Index(storage, manifest.content, manifest.parts))
        except CorruptError:
            earlier, manifest = manifest, _manifest(storage)
            if manifest.parts == earlier.parts:
                raise


@collector_paused()
def _read_whole(index: Index) -> tuple[Any, list[str]]:
    whole = WholeState(index)
    state = whole.value(0)
    whole.reads.run()
    return state, whole.per_rank


class _SharedError(Exception):
    """Carries an error that every rank has learnt of."""


_SHARED = {kind.__name__: kind for kind in (CorruptError, MismatchError, FileNotFoundError)}


def _together(
    agreement: Agreement, work: Callable[[], Any], decide: Callable[[list[Any]], Any] = lambda _: None
) -> Any:
    """Like `agreement.decide`. What is wrong with the checkpoint has one type everywhere, not PeerError."""
    own: Exception | None = None
    try:
        report = None, work()
    except tuple(_SHARED.values()) as error:
        own = error
        report = next(name for name, kind in _SHARED.items() if isinstance(error, kind)), str(error)  # type: ignore[assignment]

    def first_failure_or_decision(reports: list[Any]) -> Any:
        failures = [report for report in reports if report[0]]
        return failures[0] if failures else (None, decide([value for _, value in reports]))

    failure, result = agreement.decide(report, first_failure_or_decision)
    if failure:
        raise _SharedError(own if isinstance(own, _SHARED[failure]) else _SHARED[failure](result))
    return result


@collector_paused()
def load_into(
    storage: Storage, state: Any, strict: bool, per_rank: str, agreement: Agreement
) -> LoadResult | Exception:
    """An error that all ranks share is returned, so that they can go on using `agreement`."""
    try:
        with torch.no_grad():
            return _Load(storage, state, strict, per_rank == "wrap", agreement).run()
    except _SharedError as shared:
        return shared.args[0]


class _Load:
    def __init__(self, storage: Storage, state: Any, strict: bool, wrap: bool, agreement: Agreement) -> None:
        if is_plain(state) and not isinstance(state, (dict, list)):
            raise TypeError(f"cannot load into a {type(state).__name__} in place; put it in a dict")
        self._storage, self._state, self._agreement = storage, state, agreement
        self._strict, self._wrap = strict, wrap

    def run(self) -> LoadResult:
        """Begins again, as `read_newest` does, if another job replaces the checkpoint meanwhile."""
        manifest = self._agreed_manifest()
        while True:
            try:
                return self._attempt(manifest)
            except _SharedError as shared:
                earlier = manifest
                if (
                    not isinstance(shared.args[0], CorruptError)
                    or (manifest := self._agreed_manifest()) == earlier
                ):
                    raise

    def _agreed_manifest(self) -> list[Any]:
        return json.loads(_together(self._agreement, self._read_manifest, lambda texts: texts[0]))

    def _attempt(self, manifest: list[Any]) -> LoadResult:
        agreement = self._agreement
        faults, *lists = _together(agreement, lambda: self._prepare(*manifest), self._judge)
        result = LoadResult(*lists)
        if self._strict:
            faults += [f"{key}: missing from the checkpoint" for key in result.missing]
            faults += [f"{key}: unexpected in the checkpoint" for key in result.unexpected]
        if faults:
            remedy = "\nPass strict=False to ignore missing and unexpected keys."
            raise _SharedError(
                MismatchError(
                    "\n  ".join(
                        [f"{self._storage.where()} does not fit the state; nothing was loaded:", *faults]
                    )
                    + remedy * bool(self._strict and (result.missing or result.unexpected))
                )
            )
        with ExitStack() as undo:
            _together(agreement, lambda: self._load_early(undo))
            _together(agreement, self._match.reads.run)
            undo.pop_all()
        for change in self._match.late:
            change()
        return result

    def _read_manifest(self) -> str | None:
        """On one rank, so that all load the same checkpoint."""
        if self._agreement.rank != 0:
            return None
        manifest = _manifest(self._storage)
        return json.dumps([manifest.content, manifest.parts])

    def _prepare(self, content: dict[str, Any], parts: list[Any]) -> tuple[Any, ...]:
        index, state = Index(self._storage, content, parts), self._state
        match = self._match = Match(
            index, self._agreement.rank, self._agreement.size, self._strict, self._wrap
        )
        if (new := match.value(0, state, (), Fit.EXACT)) is not state:
            if isinstance(state, list) and isinstance(new, list):
                match.late.append(lambda: state.__setitem__(slice(None), new))
            elif isinstance(state, dict) and isinstance(new, dict):
                match.late += [state.clear, lambda: state.update(new)]
            else:
                match.fault(
                    0, (), f"a {type(new).__name__} cannot be put into a {type(state).__name__} in place"
                )
        for optimizer in match.optimizers:
            match_optimizer(match, *optimizer)
        return match.wanted, match.faults, match.missing, match.per_rank

    def _judge(self, reports: list[Any]) -> tuple[list[str], ...]:
        index = self._match.index
        wanted = np.zeros(len(index.parents), np.uint8)
        for report in reports:
            np.maximum(wanted, np.frombuffer(report[0], np.uint8), out=wanted)
        unexpected = np.flatnonzero((wanted == UNWANTED) & (wanted[index.parents] == VISITED)).tolist()
        faults, missing, per_rank = (
            list(dict.fromkeys(text for report in reports for text in report[column])) for column in (1, 2, 3)
        )
        return faults, missing, [path_text(index.path(number)) for number in unexpected], per_rank

    def _load_early(self, undo: ExitStack) -> None:
        for target, new, old in self._match.early:
            target.load_state_dict(new)
            undo.callback(target.load_state_dict, old)
