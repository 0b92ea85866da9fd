"""The first rank's work on a run's folder: what may be saved, what is set aside, and what is deleted."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from tensoryard.checkpoint._folders import (
    copy_step_aside,
    is_link,
    kind_of,
    listed_steps,
    metrics_content,
    metrics_in,
    newest_step,
    read_step,
    remove_step,
    remove_unfinished,
    set_aside_names,
    step_name,
    step_storage,
)
from tensoryard.checkpoint._index import KIND
from tensoryard.checkpoint._retention import Best, Metrics, Rules, averaged
from tensoryard.checkpoint.save import after_commit
from tensoryard.errors import CorruptError, MismatchError
from tensoryard.format import LostManifestError, Manifest, delete_manifest_drafts
from tensoryard.storage import Storage


class _Rewind(NamedTuple):
    step: int  # That was restored.
    latest: int  # At that moment.


class _Survey:
    """One look at the folder, which reads each step at most once, and few however many there are."""

    def __init__(self, folder: Storage) -> None:
        self._folder, self.steps = folder, listed_steps(folder)
        self._listed = set(self.steps)
        self._states: dict[int, Manifest | CorruptError] = {}
        self.latest = next((step for step in reversed(self.steps) if self.holds(step)), None)

    def state(self, step: int) -> Manifest | CorruptError:
        if step not in self._states:
            self._states[step] = read_step(self._folder, step)
        return self._states[step]

    def holds(self, step: int) -> bool:
        return step in self._listed and kind_of(self.state(step)) == KIND

    def readable(self, step: int) -> Manifest | None:
        state = self.state(step)
        return state if isinstance(state, Manifest) and state.kind == KIND else None


class _NewStep(NamedTuple):
    """What `begin_save` has found, for the rest of that save."""

    survey: _Survey
    rules: Rules
    metrics: Metrics


class Run:
    """A step is deleted only when the rules let it go, and replaced only if it is this object's own."""

    def __init__(self, folder: Storage, given: dict[str, Any]) -> None:
        self._folder, self._given = folder, given
        self._own: int | None = None  # The step that was last restored whole, or whose save was last begun.
        self._rewind: _Rewind | None = None  # Until a save has set the later steps aside.
        self._metrics: dict[int, Metrics] = {}  # Those of each step are read only once.
        self._has_tidied = False
        self._new: _NewStep

    def note_restored(self, step: int, by_number: bool) -> None:
        """The whole of `step` was restored."""
        latest = newest_step(self._folder) if by_number else None
        self._own = step
        self._rewind = _Rewind(step, latest) if latest and latest > step else None
        self._metrics.clear()

    def check_save(self, step: int, metric_names: Collection[str]) -> tuple[int | None, bool]:
        """Raise if `step` may not be saved, and return the latest step and whether there is a `keep_best`."""
        survey = _Survey(self._folder)
        self._check_order(survey, step)
        best = self._rules(survey).keep_best
        is_measuring = metric_names or "keep_best" in self._given  # A second script may know of no metrics.
        if best and is_measuring and best.metric not in metric_names and step != self._own:
            raise MismatchError(
                f"cannot save step {step}: keep_best goes by {best.metric!r}, but the metrics are "
                f"{sorted(metric_names)}; for a step that was not measured, pass "
                f"metrics={{{best.metric!r}: None}}"
            )
        return survey.latest, best is not None

    def best(self) -> int | None:
        survey = _Survey(self._folder)
        if (best := self._rules(survey).keep_best) is None:
            raise MismatchError(
                'the best step needs a measure; pass one, such as keep_best=("loss", "min", 1)'
            )
        for step in survey.steps:
            if isinstance(error := survey.state(step), CorruptError):
                raise CorruptError(f"{error}. Step {step} may be the best one") from None
        self._metrics.clear()  # Another job may be saving here.
        return next(iter(self._best_of(survey, best, survey.steps)), None)

    def begin_save(self, step: int, metrics_of_ranks: list[Metrics]) -> dict[str, Any]:
        """Before a step is written: remove what killed saves left, and say what its manifest is to hold."""
        survey = _Survey(self._folder)
        self._check_order(survey, step)
        self._own, rules = step, self._rules(survey)
        self._remove_leftovers(survey, step)
        metrics = averaged(metrics_of_ranks)
        if survey.holds(step):
            kept = self._prepare_to_replace(survey, step)
            metrics = kept | metrics  # Or saving the best step again would cost it its place.
        self._metrics.pop(step, None)
        self._new = _NewStep(survey, rules, metrics)
        return metrics_content(metrics) | rules.content()

    def most_similar(self, step: int) -> str | None:
        """The sub-folder that an incremental save of `step` takes its unchanged parts from."""
        survey, last = self._new.survey, self._rewind.step if self._rewind else step
        earlier = (other for other in reversed(survey.steps) if other <= last)
        return next((step_name(other) for other in earlier if survey.holds(other)), None)

    def retire_others(self, step: int) -> None:
        """After a step is committed."""
        survey, rewind = self._new.survey, self._rewind
        self._metrics[step] = self._new.metrics
        later = [other for other in survey.steps if other > rewind.step] if rewind else []
        # The latest goes last, so that a kill leaves the old latest step or the new one, none between.
        for other in later:
            if other != step and survey.holds(other):
                self._set_aside(other)
        self._rewind = None
        with after_commit(self._folder):
            last = min(step - 1, rewind.step if rewind else step)
            self._remove_outgrown(survey, step, [other for other in survey.steps if other <= last])

    def _check_order(self, survey: _Survey, step: int) -> None:
        if (latest := survey.latest) is None:
            return
        if isinstance(error := survey.state(latest), LostManifestError):
            raise error
        cannot = f"cannot save step {step}: {self._folder.where()}"
        if self._rewind and step >= self._rewind.step:
            if latest not in (self._rewind.latest, self._own):
                raise MismatchError(
                    f"{cannot} has gone on to step {latest} since step {self._rewind.step} was restored, so "
                    "another job saves there; use another folder"
                )
        elif step < latest:
            raise MismatchError(
                f"{cannot} holds step {latest} already; to go back, restore the whole of an earlier step "
                "first, or use another folder"
            )
        elif step == latest and step != self._own:
            raise MismatchError(
                f"{cannot} holds that step already, which this job has neither saved nor restored whole; "
                "call restore() first, or use another folder"
            )

    def _rules(self, survey: _Survey) -> Rules:
        """Those that were given, and otherwise those of the newest step that has any."""
        manifests = filter(None, map(survey.readable, reversed(survey.steps)))
        stored = next(filter(None, (Rules.of_step(manifest.content) for manifest in manifests)), None)
        rules = (stored or self._rules_of_an_earlier_release(survey))._replace(**self._given)
        if self._rewind and rules.keep_through is not None:
            rules = rules._replace(keep_through=min(rules.keep_through, self._rewind.step))
        return rules

    def _rules_of_an_earlier_release(self, survey: _Survey) -> Rules:
        """Its steps stay, except those that a given `keep` explains. A new run has none."""
        steps = [step for step in survey.steps if survey.holds(step)]
        unexplained = steps[: -self._given["keep"]] if self._given.get("keep") else steps
        newest = survey.readable(steps[-1]) if steps else None
        best_by = newest and newest.content.get("best_by")
        return Rules(
            keep_best=Best(*best_by) if best_by else None, keep_through=max(unexplained, default=None)
        )

    def _remove_leftovers(self, survey: _Survey, step: int) -> None:
        """A killed save leaves its folder among the newest, so the rest, which may be many, need no look."""
        for other in survey.steps:
            if other != step and (survey.latest is None or other > survey.latest):
                remove_unfinished(self._folder, step_name(other))
        if self._rewind or not self._has_tidied:
            for name in set_aside_names(self._folder):
                remove_unfinished(self._folder, name)
            delete_manifest_drafts(self._folder)  # The probe for hard links makes them here.
            self._has_tidied = True

    def _prepare_to_replace(self, survey: _Survey, step: int) -> Metrics:
        """Returns the metrics that the new step may keep."""
        manifest, is_passed_over = survey.readable(step), self._rewind and step > self._rewind.step
        if manifest is None or (is_passed_over and is_link(self._folder, step)):
            self._set_aside(step)  # Nothing can be committed after a damaged manifest.
        elif is_passed_over:
            copy_step_aside(self._folder, step)
        elif is_link(self._folder, step):
            raise MismatchError(
                f"cannot save step {step}: {step_storage(self._folder, step).where()} is a link, and the "
                "checkpoint that it leads to would be replaced; remove the link, or save a later step"
            )
        else:
            return metrics_in(manifest)
        return {}

    def _set_aside(self, step: int) -> None:
        copy_step_aside(self._folder, step)
        self._remove(step)

    def _remove_outgrown(self, survey: _Survey, step: int, earlier: list[int]) -> None:
        """The newest `keep` readable steps stay, and so do the best and those that are kept by number."""
        rules, kept = self._new.rules, 1
        if rules.keep is None:
            return
        best = self._best_of(survey, rules.keep_best, [*earlier, step]) if rules.keep_best else []
        for other in reversed(earlier):
            lasts = other in best or rules.keeps_by_number(other)
            if lasts and kept >= rules.keep:
                continue  # Without a look, since there may be many.
            if survey.readable(other):  # One that is damaged stays, since it may be the best.
                kept += 1
                if kept > rules.keep:
                    self._remove(other)
            elif kind_of(survey.state(other)) is None:
                remove_unfinished(self._folder, step_name(other))

    def _best_of(self, survey: _Survey, best: Best, steps: list[int]) -> list[int]:
        for step in steps:
            if step not in self._metrics and (manifest := survey.readable(step)):
                self._metrics[step] = metrics_in(manifest)
        return best.among({step: self._metrics.get(step, {}) for step in steps})

    def _remove(self, step: int) -> None:
        self._metrics.pop(step, None)
        remove_step(self._folder, step)
