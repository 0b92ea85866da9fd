"""Overlapping the waits of many requests."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

Item = TypeVar("Item")


def for_each(request: Callable[[Item], None], items: Iterable[Item], at_once: int) -> None:
    """Call `request` on every item, `at_once` at a time. A failure drops those that have not begun.

    The threads live for this call only, so they need no care at a fork and never delay an exit.
    """
    todo, failures = deque(items), list[BaseException]()

    def work() -> None:
        while not failures:
            try:
                item = todo.popleft()
            except IndexError:
                return
            try:
                request(item)
            except BaseException as error:
                failures.append(error)

    threads: list[threading.Thread] = []
    try:
        with suppress(RuntimeError):  # Where no more threads can start, those that did do it all.
            while len(threads) < at_once - 1 and len(todo) > 1:
                thread = threading.Thread(target=work, name="tensoryard-read", daemon=True)
                thread.start()
                threads.append(thread)
        work()
    finally:
        todo.clear()
    for thread in threads:
        thread.join()
    try:
        if failures:
            raise failures[0]
    finally:
        failures.clear()  # They refer to this frame, and so would outlive the call.
