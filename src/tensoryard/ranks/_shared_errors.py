"""Errors that keep their type on every rank, since the fault is the input's and not one rank's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensoryard.errors import CorruptError, MismatchError

_SHARED_KINDS = {kind.__name__: kind for kind in (CorruptError, MismatchError, FileNotFoundError)}


class SharedError(Exception):
    """Carries an `error` that every rank has at the same step, so the agreement is still of use."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


class Attempts:
    """One rank's calls in one step. Each gives a report: (None, its result), or its error's type and text."""

    def __init__(self) -> None:
        self._errors: list[Exception] = []

    def report(self, function: Callable[..., Any], *arguments: Any) -> tuple[str | None, Any]:
        try:
            return None, function(*arguments)
        except tuple(_SHARED_KINDS.values()) as error:
            self._errors.append(error)
            return next(name for name, kind in _SHARED_KINDS.items() if isinstance(error, kind)), str(error)

    def judge(self, decide: Callable[[list[Any]], Any], reports: list[Any]) -> tuple[str | None, Any]:
        """The first failure among all ranks' reports, or else the report of `decide`."""
        failures = [report for report in reports if report[0]]
        return failures[0] if failures else self.report(decide, [result for _, result in reports])

    def outcome(self, failure: str | None, result: Any) -> Any:
        """The verdict's result, or a SharedError: of this rank's own error, if that is of the same type."""
        if failure is None:
            return result
        kind = _SHARED_KINDS[failure]
        is_own = self._errors and isinstance(self._errors[0], kind)
        raise SharedError(self._errors.pop() if is_own else kind(result))
