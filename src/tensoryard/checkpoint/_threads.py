"""Parts are written and read by a few threads at once."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

# Enough to overlap checksums, copies and waiting for the disk; few enough to hold a part each.
THREADS = 3

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")


def in_threads(function: Callable[[_Job], _Result], jobs: Sequence[_Job]) -> list[_Result]:
    """`map`, which stops at the first exception and raises it once no job is running.

    Unlike an executor it works while the interpreter exits, which is when a last background save runs.
    """
    results: dict[int, _Result] = {}
    errors: list[BaseException] = []
    numbers = iter(range(len(jobs)))

    def work() -> None:
        try:
            while not errors and (number := next(numbers, None)) is not None:
                results[number] = function(jobs[number])
        except BaseException as error:
            errors.append(error)

    helpers = []
    try:
        with suppress(RuntimeError):  # Python 3.12 may refuse new threads at exit.
            for _ in range(min(THREADS, len(jobs)) - 1):
                helper = threading.Thread(target=work, name="tensoryard-checkpoint-io")
                helper.start()
                helpers.append(helper)
        work()
    finally:
        for helper in helpers:
            helper.join()
    if errors:
        del errors[1:]
        raise errors.pop()
    return [results[number] for number in range(len(jobs))]
