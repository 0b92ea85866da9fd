"""Reports, progress bars and errors. Names are printed as text, never as markup or control codes."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from tensoryard.errors import Error

_LISTED_ITEMS = 10

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def printable(value: object) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(value))


def _message(error: BaseException) -> str:
    text = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.strerror and error.filename:
        text = f"{error.filename}: {error.strerror}"
    return printable("; ".join([text, *getattr(error, "__notes__", ())]))


class Commands(click.Group):
    """Turns an error into one line and exit code 1, and a warning into one line."""

    def invoke(self, context: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: click.echo(f"Warning: {printable(text)}", err=True)
            try:
                return super().invoke(context)
            except BrokenPipeError:
                raise
            except (Error, OSError, ValueError, ImportError, MemoryError) as error:
                raise click.ClickException(_message(error)) from error


def _readable(key: str, value: Any) -> str:
    if key.endswith("bytes") and isinstance(value, int):
        power = min(max(len(str(value)) - 1, 0) // 3, 4)
        return f"{value:,}" + (f" ({value / 1000**power:.1f} {' kMGT'[power]}B)" if power else "")
    if isinstance(value, list):
        more = [f"and {len(value) - _LISTED_ITEMS:,} more"] if len(value) > _LISTED_ITEMS else []
        return ", ".join([*map(printable, value[:_LISTED_ITEMS]), *more]) or "none"
    return f"{value:,}" if type(value) is int else printable(value)


def _lines(facts: dict[str, Any], indent: str) -> Iterator[str]:
    for key, value in facts.items():
        if isinstance(value, dict) and value:
            yield f"{indent}{printable(key)}:"
            yield from _lines(value, indent + "  ")
        elif value != {}:
            yield f"{indent}{printable(key)}: {_readable(key, value)}"


def report(facts: dict[str, Any], as_json: bool) -> None:
    click.echo(json.dumps(facts, indent=2) if as_json else "\n".join(_lines(facts, "")))


@contextmanager
def progress_bar(title: str, *, in_bytes: bool = False) -> Iterator[Callable[[int, int | None], None]]:
    """Yields a function of (done, total) that draws a bar on standard error, if that is a terminal."""
    console = Console(stderr=True)
    count = DownloadColumn() if in_bytes else MofNCompleteColumn()
    # No refresh thread and no redirection: packing forks.
    with Progress(
        *(title, BarColumn(), count, TimeRemainingColumn()),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total, refresh=True)
