"""The rules that say which steps of a run stay, and the metrics that they go by."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

Metrics = dict[str, float]
STORED: Final = "stored"  # In place of a rule: the one that the run has.


class Best(NamedTuple):
    metric: str
    mode: str
    steps: int = 1

    def among(self, metrics: Mapping[int, Metrics]) -> list[int]:
        """The best steps, best first. NaN is never best, and of two equal ones the earlier is."""
        sign = 1 if self.mode == "min" else -1
        scores = [(sign * of_step.get(self.metric, math.nan), step) for step, of_step in metrics.items()]
        return [step for _, step in sorted(pair for pair in scores if not math.isnan(pair[0]))][: self.steps]


class Rules(NamedTuple):
    """As each step's manifest holds them. The defaults are those of a new run."""

    keep: int | None = 3
    keep_every: int | None = None
    keep_best: Best | None = None
    keep_through: int | None = None  # The steps up to this one were kept by rules that nobody stored.

    @staticmethod
    def of_step(content: dict[str, Any]) -> Rules | None:
        if (stored := content.get("retention")) is None:
            return None
        rules = Rules(*map(stored.get, Rules._fields))
        return rules._replace(keep_best=rules.keep_best and Best(*rules.keep_best))

    def content(self) -> dict[str, Any]:
        best = self.keep_best
        return {"retention": self._asdict(), **({"best_by": [best.metric, best.mode]} if best else {})}

    def keeps_by_number(self, step: int) -> bool:
        if self.keep is None or (self.keep_through is not None and step <= self.keep_through):
            return True
        return self.keep_every is not None and step % self.keep_every == 0


def given_rules(keep: Any, keep_every: Any, keep_best: Any) -> dict[str, Any]:
    """Those that are not left to the run, checked."""
    given: dict[str, Any] = {}
    for name, count in ("keep", keep), ("keep_every", keep_every):
        if count != STORED:
            given[name] = None if count is None else operator.index(count)
            if count is not None and count < 1:
                raise ValueError(f"{name} must be at least 1, or None, not {count}")
    if keep_best != STORED:
        given["keep_best"] = _checked_best(keep_best)
    return given


def _checked_best(keep_best: Any) -> Best | None:
    match keep_best:
        case None:
            return None
        case [str(metric), "min" | "max" as mode]:
            return Best(metric, mode)
        case [str(metric), "min" | "max" as mode, count] if operator.index(count) >= 1:
            return Best(metric, mode, operator.index(count))
    raise ValueError(
        f'keep_best must be like ("loss", "min", 2) or ("accuracy", "max", 1), not {keep_best!r}'
    )


def checked_metrics(metrics: Mapping[str, Any]) -> Metrics:
    """Without those that are None."""
    checked = {}
    for name, value in metrics.items():
        value = value.item() if hasattr(value, "item") and math.prod(value.shape) == 1 else value
        if type(name) is not str or not isinstance(value, int | float | None):
            raise TypeError(f"metrics must map names to numbers, not {name!r} to a {type(value).__name__}")
        if value is not None:
            checked[name] = float(value)
    return checked


def averaged(of_ranks: Sequence[Metrics]) -> Metrics:
    """Each metric's mean over the ranks that have it. Equal values stay exactly as they are."""
    values: dict[str, list[float]] = {}
    for metrics in of_ranks:
        for name, value in metrics.items():
            values.setdefault(name, []).append(value)
    return {name: each[0] if len(set(each)) == 1 else sum(each) / len(each) for name, each in values.items()}
