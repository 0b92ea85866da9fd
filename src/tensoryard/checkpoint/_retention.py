"""Which steps of a run stay, and the first rank's work on the run's folder around each save."""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensoryard.checkpoint._folders import (
    is_link,
    listed_steps,
    metrics_content,
    remove_step,
    set_step_aside,
    step_kind,
    step_metrics,
    step_name,
    step_storage,
)
from tensoryard.checkpoint._index import KIND
from tensoryard.checkpoint.save import after_commit
from tensoryard.errors import CorruptError
from tensoryard.format import read_manifest
from tensoryard.storage import Storage

Metrics = dict[str, float]


class Best(NamedTuple):
    metric: str
    mode: str
    steps: int = 1

    def among(self, metrics: Mapping[int, Metrics]) -> list[int]:
        """The best steps, best first. NaN is never best, and of two equal ones the earlier is."""
        sign = 1 if self.mode == "min" else -1
        scores = [(sign * of_step.get(self.metric, math.nan), step) for step, of_step in metrics.items()]
        return [step for _, step in sorted(pair for pair in scores if not math.isnan(pair[0]))][: self.steps]


def checked_best(keep_best: Any) -> Best | None:
    match keep_best:
        case None:
            return None
        case [str(), "min" | "max"]:
            return Best(*keep_best)
        case [str(), "min" | "max", count] if operator.index(count) >= 1:
            return Best(*keep_best)
    raise ValueError(
        f'keep_best must be like ("loss", "min", 2) or ("accuracy", "max", 1), not {keep_best!r}'
    )


def checked_metrics(metrics: Mapping[str, Any]) -> Metrics:
    checked = {}
    for name, value in metrics.items():
        value = value.item() if hasattr(value, "item") and math.prod(value.shape) == 1 else value
        if type(name) is not str or not isinstance(value, int | float):
            raise TypeError(f"metrics must map names to numbers, not {name!r} to a {type(value).__name__}")
        checked[name] = float(value)
    return checked


def check_order(folder: Storage, step: int, latest: int | None, restored: int | None) -> None:
    if latest is not None and step < latest and (restored is None or step < restored):
        raise ValueError(
            f"cannot save step {step}: {folder.where()} holds step {latest} already; restore an "
            "earlier step first to go back to it, or use another folder"
        )


class Retention:
    """The rules of a run, and the metrics of its steps, each of which is read only once."""

    def __init__(self, folder: Storage, keep: int | None, every: int | None, best: Best | None) -> None:
        if keep is not None and operator.index(keep) < 1:
            raise ValueError(f"keep must be at least 1, or None to keep every step, not {keep}")
        if every is not None and operator.index(every) < 1:
            raise ValueError(f"keep_every must be at least 1, or None, not {every}")
        self.folder, self.keep, self.every, self.best = folder, keep, every, best
        self.metrics: dict[int, Metrics] = {}

    def best_of(self, steps: list[int]) -> list[int]:
        if self.best is None:
            return []
        for step in steps:
            if step not in self.metrics and (metrics := step_metrics(self.folder, step)) is not None:
                self.metrics[step] = metrics
        return self.best.among({step: self.metrics.get(step, {}) for step in steps})

    def lasting(self, steps: list[int]) -> set[int]:
        """Those of `steps` that stay however old they are."""
        if self.keep is None:
            return set(steps)
        return {step for step in steps if self.every and step % self.every == 0} | {*self.best_of(steps)}


@dataclass
class NewStep:
    """What the first rank does before a step is written, and after it is committed."""

    retention: Retention
    step: int
    metrics: Metrics
    restored: int | None  # The step that the run has gone back to, if it has.

    def make_way(self, notes: list[Any]) -> dict[str, Any]:
        """Remove what killed saves left, and return what the step's manifest is to say."""
        folder, step, best = self.retention.folder, self.step, self.retention.best
        self._steps, self._before = listed_steps(folder), list[int]()
        # A killed save leaves its folder among the newest, so the rest, which may be many, need no look.
        for other in reversed(self._steps):
            kind = step_kind(folder, other)
            if kind is None and other != step:
                remove_step(folder, other)
            elif kind == KIND:
                check_order(folder, step, other, self.restored)
                self._before.append(other)
                if other < step:
                    break
        if step in self._before:
            self._make_way_for_replacing()
        self.retention.metrics.pop(step, None)
        return metrics_content(self.metrics) | ({"best_by": [best.metric, best.mode]} if best else {})

    def _make_way_for_replacing(self) -> None:
        folder, step = self.retention.folder, self.step
        try:
            read_manifest(step_storage(folder, step))
        except CorruptError:  # Nothing can be committed after a damaged manifest.
            remove_step(folder, step)
            self._before.remove(step)
            return
        if is_link(folder, step):
            raise ValueError(
                f"cannot save step {step}: {step_storage(folder, step).where()} is a link, and the "
                "checkpoint that it leads to would be replaced; remove the link, or save a later step"
            )
        if self.restored is not None and step > self.restored:
            self._warn([f"the old step {step} is {self._fate(step, self.retention.lasting(self._steps))}"])
        elif not self.metrics:  # Or a last save before a stop would cost the best step its place.
            self.metrics = step_metrics(folder, step) or {}

    def most_similar(self) -> str | None:
        """The sub-folder that an incremental save takes its unchanged parts from."""
        if self.restored is not None and step_kind(self.retention.folder, self.restored) == KIND:
            return step_name(self.restored)
        return next((step_name(other) for other in self._before if other <= self.step), None)

    def retire_others(self) -> None:
        with after_commit(self.retention.folder):
            if fates := self._retire_later() + self._retire_earlier():
                self._warn(fates)

    def _retire_later(self) -> list[str]:
        """Returns what became of each step that the run went back over, as does `_retire_earlier`."""
        later = sorted(other for other in self._before if other > self.step)
        lasting, fates = self.retention.lasting(self._steps) if later else set(), []
        # The latest goes last, so that a kill leaves the old latest step or the new one, none between.
        for other in later:
            fates.append(f"step {other} is {self._fate(other, lasting)}")
            self._remove(other)
        return fates

    def _retire_earlier(self) -> list[str]:
        retention, restored = self.retention, self.restored
        if retention.keep is None:
            return []
        earlier = [other for other in reversed(self._steps) if other < self.step]
        lasting = retention.lasting([self.step, *earlier])
        if restored is not None:  # Those that the run went back over go first.
            earlier.sort(key=lambda other: other > restored)
        kept, fates = 1, []
        for older in earlier:
            if older in lasting and kept >= retention.keep:
                continue
            kind = step_kind(retention.folder, older)
            kept += kind == KIND
            if kind is None or (kind == KIND and kept > retention.keep):
                self._remove(older)
                if kind == KIND and restored is not None and older > restored:
                    fates.append(f"step {older} is deleted")
        return fates

    def _fate(self, step: int, lasting: set[int]) -> str:
        """A step that the run goes back over is set aside, if it was meant to stay."""
        return f"set aside as {set_step_aside(self.retention.folder, step)}" if step in lasting else "deleted"

    def _remove(self, step: int) -> None:
        self.retention.metrics.pop(step, None)
        remove_step(self.retention.folder, step)

    def _warn(self, fates: list[str]) -> None:
        where = self.retention.folder.where()
        warnings.warn(
            f"the run in {where} went back to step {self.restored}: {'; '.join(fates)}", stacklevel=1
        )
