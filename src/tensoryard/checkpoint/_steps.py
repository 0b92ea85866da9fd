"""The checkpoints of a run: a folder of steps."""

from __future__ import annotations

import errno
import math
import operator
from collections.abc import Iterable, Mapping
from datetime import timedelta
from functools import partial
from numbers import Real
from typing import Any, Literal

import torch
import torch.distributed as dist

from tensoryard.checkpoint._background import Saving, wait_for_background
from tensoryard.checkpoint._folders import (
    committed_steps,
    newest_step,
    step_kind,
    step_storage,
    storage_at,
)
from tensoryard.checkpoint._index import KIND
from tensoryard.checkpoint._other_tools import check_unused
from tensoryard.checkpoint._preemption import Preemption, checked_signals
from tensoryard.checkpoint._retention import STORED, checked_metrics, given_rules
from tensoryard.checkpoint._run import Run
from tensoryard.checkpoint.load import LoadOptions, Rename, load_into
from tensoryard.checkpoint.save import Increment, Save, Stage
from tensoryard.errors import CorruptError
from tensoryard.format import read_manifest, verify_part
from tensoryard.ranks import TIMEOUT, Agreement, SharedError
from tensoryard.storage import Location


def _as_step(step: Any) -> int:
    if (step := operator.index(step)) < 0:
        raise ValueError(f"a step must be 0 or more, not {step}")
    return step


def _checked_cap(host_memory: Any, has_stage: bool) -> float:
    if host_memory is None:
        return 0 if has_stage else math.inf
    if isinstance(host_memory, bool) or not isinstance(host_memory, Real) or not float(host_memory) >= 0:
        raise ValueError(f"host_memory must be a number of bytes, such as 8 << 30, not {host_memory!r}")
    return float(host_memory)


class Checkpoints:
    """The steps of a run, each an ordinary checkpoint in a sub-folder of `folder`.

    The newest `keep` steps stay (None keeps all). So do the multiples of `keep_every`, and with
    `keep_best=("loss", "min", 2)` the two whose metric "loss" is lowest. Each of these rules is stored with
    the run, and holds until another is given; a new run keeps its newest three steps.

    With `incremental`, what has not changed since the step before is linked and not written again. After one
    of `signals` has come to any rank, `stop_requested` turns true on all.

    A save copies the rank's state to host memory, and returns. With `host_memory` it copies at most that many
    bytes, and writes the rest first. With `stage`, a folder on the host's own disk, that rest (by default
    everything) is written there, and goes on to `folder` in the background.

    Every rank of `group` must make the same calls in the same order, and waits `timeout` seconds for the
    others. A kill at any moment leaves the latest committed step whole.

        checkpoints = ty.Checkpoints("runs/gpt", keep=3, signals=[signal.SIGTERM])
        step = checkpoints.restore(state) or 0
        while step < last_step:
            train_one_step()
            step += 1
            stop = checkpoints.stop_requested(step)
            if stop or step % 1000 == 0:
                checkpoints.save(step, state)
            if stop:
                break
        checkpoints.wait()
    """

    def __init__(
        self,
        folder: Location,
        keep: int | Literal["stored"] | None = STORED,
        group: dist.ProcessGroup | None = None,
        timeout: float | timedelta = TIMEOUT,
        *,
        keep_every: int | Literal["stored"] | None = STORED,
        keep_best: tuple[str, Literal["min", "max"], int] | Literal["stored"] | None = STORED,
        incremental: bool = False,
        signals: Iterable[int] = (),
        stage: Location | None = None,
        host_memory: int | None = None,
    ) -> None:
        timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout}")
        self._folder, self._group, self._timeout = storage_at(folder), group, timeout
        self._run = Run(self._folder, given_rules(keep, keep_every, keep_best))
        self._needs_metric = True  # Until the first save has found that the run has no `keep_best`.
        self._incremental = incremental
        self._host_memory = _checked_cap(host_memory, has_stage=stage is not None)
        self._stage = None if stage is None else Stage(stage)
        self._is_writing = False  # In the foreground, where a signal handler can interrupt it.
        self._pending: tuple[int, Saving] | None = None
        self._failed: Saving | None = None  # Until its error is raised.
        self._latest: int | None = None  # As the ranks last agreed, so that `save` need not wait for them.
        self._preemption = None
        if numbers := checked_signals(signals):
            self._preemption = Preemption(numbers, Agreement("Checkpoints(signals=)", group, timeout))

    def save(self, step: int, state: Any, *, metrics: Mapping[str, Any] | None = None) -> None:
        """Return once the state may change; the save ends in the background. Older steps go only then.

        `metrics` are numbers by name; their means over the ranks are stored with the step. They must hold the
        metric of `keep_best`, or None for it. Only a step that this object saved or restored may be saved
        again, and it keeps the metrics that are not given anew.

        The call first waits for the save before. If that one failed, this one starts and that error is
        raised. A failure that nothing raises makes the process's exit status 1.

            checkpoints.save(1000, state, metrics={"loss": 0.3})
        """
        step, run, metrics = _as_step(step), self._run, metrics or {}
        numbers = checked_metrics(metrics)
        if self._is_writing:
            raise RuntimeError(
                f"cannot save step {step} inside another save that has a stage or host_memory; in place of a "
                "signal handler that saves, pass signals= and ask stop_requested"
            )
        self._settle()
        if self._needs_metric or self._latest is None or step <= self._latest:
            with self._agreement("save") as agreement:
                self._latest, self._needs_metric = agreement.together(
                    lambda: list(metrics), lambda names: run.check_save(step, set().union(*names))
                )
        job = Save(
            f"Checkpoints.save of step {step}",
            step_storage(self._folder, step),
            self._group,
            self._timeout,
            before=partial(run.begin_save, step),
            after=partial(run.retire_others, step),
            increment=Increment(self._folder, partial(run.most_similar, step)) if self._incremental else None,
            note=numbers,
        )
        try:
            self._is_writing = self._host_memory < math.inf
            saving = job.prepare(state, self._host_memory, self._stage)
        finally:
            self._is_writing = False
        self._settle()  # A signal handler may have begun a save while the state was copied.
        self._pending = step, saving
        saving._start()
        # Only now, so that ranks stay in step even if they hear of a failure in different calls.
        self._raise_failure()

    def wait(self) -> None:
        """Return once the last save is committed; raise, once, if it failed on any rank."""
        self._settle()
        self._raise_failure()

    def stop_requested(self, step: int) -> bool:
        """Whether the job should save and stop now, since a rank has got one of `signals`.

        Every rank must ask about the same rising steps. The answer turns true on all at the same one, and
        stays true. Until a signal has come, the call neither waits nor talks to other ranks.
        """
        step = _as_step(step)
        return self._preemption is not None and self._preemption.stop_requested(step)

    def latest(self) -> int | None:
        """The newest committed step, as the first rank sees it. Every rank must ask."""
        with self._agreement("latest") as agreement:
            self._latest = agreement.decide(None, lambda _: newest_step(self._folder))
        return self._latest

    def steps(self) -> list[int]:
        """The committed steps in order, as the first rank sees them. Every rank must ask."""
        with self._agreement("steps") as agreement:
            return agreement.decide(None, lambda _: committed_steps(self._folder))

    def best(self) -> int | None:
        """The best step by `keep_best`, or None if no step has that metric. Every rank must ask."""
        with self._agreement("best") as agreement:
            return agreement.together(lambda: None, lambda _: self._run.best())

    def restore(
        self,
        state: Any,
        step: int | None = None,
        strict: bool = True,
        per_rank: Literal["raise", "wrap"] = "raise",
        *,
        key: str | None = None,
        cast: bool = False,
        rename: Rename | None = None,
        device: torch.device | str | int | None = None,
        rank: int | None = None,
    ) -> int | None:
        """Load a step, by default the latest, into `state`, and return it; None if nothing was ever saved.

        The other arguments are those of `ty.load`. Another job may save to the folder meanwhile. A folder
        that holds another tool's checkpoints is a MismatchError, so that no job starts afresh unawares.

        After the whole of an earlier step is restored, the next save sets the later ones aside.
        """
        options = LoadOptions(strict, per_rank, key, cast, rename, device, rank)
        step = None if step is None else _as_step(step)
        with self._agreement("restore" if step is None else f"restore of step {step}") as agreement:
            while (chosen := agreement.together(lambda: None, lambda _: self._choose(step))) is not None:
                try:
                    result = load_into(step_storage(self._folder, chosen), state, options, agreement)
                    is_whole = not (key or rename or result.unexpected)
                    if agreement.rank == 0 and is_whole:  # A part of a step is no claim to go on from it.
                        self._run.note_restored(chosen, by_number=step is not None)
                    break
                except SharedError as shared:
                    if not self._was_retired(chosen, shared, agreement):
                        raise
        return chosen

    def _settle(self) -> None:
        if self._pending is not None:
            step, saving = self._pending
            if saving._succeeds():
                self._latest = step
            else:
                self._failed = saving
            self._pending = None

    def _raise_failure(self) -> None:
        failed, self._failed = self._failed, None
        if failed is not None:
            failed.wait()

    def _agreement(self, what: str) -> Agreement:
        self._settle()
        wait_for_background()
        return Agreement(f"Checkpoints.{what}", self._group, self._timeout)

    def _choose(self, step: int | None) -> int | None:
        if step is None:
            if (step := newest_step(self._folder)) is None:
                check_unused(self._folder)
        elif step_kind(self._folder, step) != KIND:
            cause = f"There is no step {step}, only {committed_steps(self._folder)}"
            raise FileNotFoundError(errno.ENOENT, cause, self._folder.where())
        return step

    def _was_retired(self, step: int, shared: SharedError, agreement: Agreement) -> bool:
        """Whether another job took the step away under a load. Real damage gains advice in `shared`."""
        if not isinstance(shared.error, CorruptError | FileNotFoundError):
            return False
        if agreement.decide(None, lambda _: step_kind(self._folder, step)) != KIND:
            return True
        if isinstance(shared.error, CorruptError):
            shared.error = CorruptError(f"{shared.error}. {self._way_out(step, agreement)}")
        return False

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
