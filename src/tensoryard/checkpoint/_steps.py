"""The checkpoints of a run: which step is the latest, and which ones stay."""

from __future__ import annotations

import errno
import operator
from datetime import timedelta
from functools import partial
from typing import Any, Literal

import torch.distributed as dist

from tensoryard.checkpoint._background import Saving, wait_for_background
from tensoryard.checkpoint._folders import (
    committed_steps,
    is_link,
    listed_steps,
    newest_step,
    remove_step,
    step_kind,
    step_storage,
    storage_at,
)
from tensoryard.checkpoint._index import KIND
from tensoryard.checkpoint.load import LoadOptions, load_into
from tensoryard.checkpoint.save import Save, after_commit
from tensoryard.errors import CorruptError, MismatchError
from tensoryard.format import read_manifest, verify_part
from tensoryard.ranks import TIMEOUT, Agreement, SharedError
from tensoryard.storage import Location


def _as_step(step: Any) -> int:
    if (step := operator.index(step)) < 0:
        raise ValueError(f"a step must be 0 or more, not {step}")
    return step


class Checkpoints:
    """The newest `keep` steps of a run; None keeps all.

    Every rank must make the same calls in the same order, and waits `timeout` seconds for the others.
    """

    def __init__(
        self,
        folder: Location,
        keep: int | None = 3,
        group: dist.ProcessGroup | None = None,
        timeout: float | timedelta = TIMEOUT,
    ) -> None:
        if keep is not None and operator.index(keep) < 1:
            raise ValueError(f"keep must be at least 1, or None to keep every step, not {keep}")
        timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout}")
        self._folder, self._keep, self._group, self._timeout = storage_at(folder), keep, group, timeout
        self._pending: tuple[int, Saving] | None = None
        self._failed: Saving | None = None  # Until its error is raised.
        self._latest: int | None = None  # As the ranks last agreed, so that `save` need not wait for them.
        self._restored: int | None = None  # The step that was asked for by number, until a save succeeds.

    def save(self, step: int, state: Any) -> None:
        """Copy the state and write it in the background. Older steps go only once it is committed.

        It first waits for the save before. If that one failed, this one starts and that error is raised.
        """
        step = _as_step(step)
        self._settle()
        self._check_order(step, self.latest() if self._latest is None or step < self._latest else None)
        storage, hooks = step_storage(self._folder, step), (self._make_way, self._retire)
        what = f"Checkpoints.save of step {step}"
        job = Save(what, storage, self._group, self._timeout, *(partial(hook, step) for hook in hooks))
        self._pending = step, (saving := job.prepare(state))
        saving._start()
        # Only now, so that ranks stay in step even if they hear of a failure in different calls.
        self._raise_failure()

    def wait(self) -> None:
        """Return once the last save is committed; raise, once, if it failed on any rank."""
        self._settle()
        self._raise_failure()

    def _settle(self) -> None:
        if self._pending is not None:
            step, saving = self._pending
            if saving._succeeds():
                self._latest, self._restored = step, None
            else:
                self._failed = saving
            self._pending = None

    def _raise_failure(self) -> None:
        failed, self._failed = self._failed, None
        if failed is not None:
            failed.wait()

    def latest(self) -> int | None:
        """The newest committed step, as the first rank sees it."""
        with self._agreement("latest") as agreement:
            self._latest = agreement.decide(None, lambda _: newest_step(self._folder))
        return self._latest

    def restore(
        self,
        state: Any,
        step: int | None = None,
        strict: bool = True,
        per_rank: Literal["raise", "wrap"] = "raise",
    ) -> int | None:
        """Load a step, by default the latest, into `state`, and return it; None if nothing was ever saved."""
        options = LoadOptions(strict, per_rank)
        step = None if step is None else _as_step(step)
        with self._agreement("restore" if step is None else f"restore of step {step}") as agreement:
            chosen, others = agreement.decide(None, lambda _: self._choose(step))
            if chosen is None and step is None:
                return None
            if chosen is None:
                cause = f"There is no step {step}, only {others}"
                raise SharedError(FileNotFoundError(errno.ENOENT, cause, self._folder.where()))
            try:
                load_into(step_storage(self._folder, chosen), state, options, agreement)
            except SharedError as shared:
                if isinstance(shared.error, CorruptError):
                    shared.error = CorruptError(f"{shared.error}. {self._way_out(chosen, agreement)}")
                raise
        self._restored = step
        return chosen

    def _agreement(self, what: str) -> Agreement:
        self._settle()
        wait_for_background()
        return Agreement(f"Checkpoints.{what}", self._group, self._timeout)

    def _choose(self, step: int | None) -> tuple[int | None, list[int]]:
        if step is None:
            newest = newest_step(self._folder)
            if newest is None and (
                kind := read_manifest(self._folder).kind
            ):  # Or the run would start afresh.
                raise MismatchError(
                    f"{self._folder.where()} is one {kind}, not a folder of steps; pass the folder above it, "
                    "or use tensoryard.load"
                )
            return newest, []
        return (step, []) if step_kind(self._folder, step) == KIND else (None, committed_steps(self._folder))

    def _way_out(self, damaged: int, agreement: Agreement) -> str:
        """Find an older step that is whole. The ranks share the reading."""
        steps = agreement.decide(None, lambda _: committed_steps(self._folder))
        for step in (step for step in reversed(steps) if step < damaged):
            storage, whole = step_storage(self._folder, step), True
            try:
                for part in read_manifest(storage).parts[agreement.rank :: agreement.size]:
                    verify_part(storage, part)
            except CorruptError:
                whole = False
            if agreement.decide(whole, all):
                return f"Step {damaged} cannot be used, but step {step} is whole: restore(state, step={step})"
        return f"Step {damaged} cannot be used, and no older step is whole"

    def _check_order(self, step: int, latest: int | None) -> None:
        if latest is not None and step < latest and (self._restored is None or step < self._restored):
            raise ValueError(
                f"cannot save step {step}: {self._folder.where()} holds step {latest} already; restore an "
                "earlier step first to go back to it, or use another folder"
            )

    def _make_way(self, step: int) -> None:
        self._check_order(step, newest_step(self._folder))
        # A killed save leaves its folder among the newest, so the rest, which may be many, need no look.
        for other in reversed(listed_steps(self._folder)):
            if (kind := step_kind(self._folder, other)) is None and other != step:
                remove_step(self._folder, other)
            elif kind == KIND and other < step:
                break
        try:
            read_manifest(step_storage(self._folder, step))
        except CorruptError:  # Nothing can be committed after a damaged manifest.
            remove_step(self._folder, step)
        if is_link(self._folder, step) and step_kind(self._folder, step) == KIND:
            raise ValueError(
                f"cannot save step {step}: {step_storage(self._folder, step).where()} is a link, and the "
                "checkpoint that it leads to would be replaced; remove the link, or save a later step"
            )

    def _retire(self, step: int) -> None:
        with after_commit(self._folder):
            steps = listed_steps(self._folder)
            # The latest goes last, so that a kill leaves the old latest step or the new one, none between.
            for later in (other for other in steps if other > step and self._restored is not None):
                if step_kind(self._folder, later) in (KIND, None):
                    remove_step(self._folder, later)
            earlier = [other for other in reversed(steps) if other < step and self._keep]
            if (restored := self._restored) is not None:  # Those that the run went back over go first.
                earlier.sort(key=lambda other: other > restored)
            kept = 1
            for older in earlier:
                kind = step_kind(self._folder, older)
                kept += kind == KIND
                if kind is None or (kind == KIND and self._keep and kept > self._keep):
                    remove_step(self._folder, older)
