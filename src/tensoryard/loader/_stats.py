"""Where a loader's time goes."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensoryard.runtime import warn_caller
from tensoryard.transforms import StepInfo

# The warning about Python steps needs this much waiting, and this share of the loop's time.
_LEAST_WAIT_SECONDS = 3.0
_LEAST_WAIT_SHARE = 0.2


class Stats:
    def __init__(self, steps: list[StepInfo], python_on_threads: bool) -> None:
        self._steps, self._may_warn = steps, python_on_threads
        self.step_seconds = [0.0] * len(steps)  # All workers add to it.
        self.read_seconds = 0.0
        self.wait_seconds = 0.0
        self.loop_seconds = 0.0  # What the training loop took between its waits.
        self.samples = 0

    def as_dict(self) -> dict[str, Any]:
        timed = [
            (StepInfo(None, "read", True), self.read_seconds),
            *zip(self._steps, self.step_seconds),
        ]
        steps = [
            {"column": step.column, "name": step.name, "seconds": seconds, "native": step.native}
            for step, seconds in timed
        ]
        return {"wait_seconds": self.wait_seconds, "samples": self.samples, "steps": steps}

    def warn_of_python_steps(self) -> None:
        """Once, when they are most of the work and the loop waits for them."""
        if not self._may_warn or self.wait_seconds < _LEAST_WAIT_SECONDS:
            return
        waiting = self.wait_seconds / (self.wait_seconds + self.loop_seconds)
        in_python = np.where([step.native for step in self._steps], 0, self.step_seconds)
        work = sum(self.step_seconds) + self.read_seconds
        if waiting < _LEAST_WAIT_SHARE or 2 * in_python.sum() <= work:
            return
        self._may_warn = False
        slowest = self._steps[in_python.argmax()]
        place = "" if slowest.column is None else f" of {slowest.column!r}"
        warn_caller(
            f"the training loop waits for batches {waiting:.0%} of the time, and the Python step "
            f"{slowest.name!r}{place} is {in_python.max() / work:.0%} of the loader's work. Threads run "
            "Python one at a time: leave processes=0 and workers=0 out, or use a native transform"
        )
