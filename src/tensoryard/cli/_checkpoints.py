"""What the command line knows of checkpoints.

To provide: `describe`, `storages`, and the `export` command in COMMANDS. _inspect.py shows how they are used.
"""

from __future__ import annotations

from typing import Any

import click

from tensoryard.storage import Storage

COMMANDS: list[click.Command] = []


def storages(storage: Storage) -> list[Storage]:
    """The folders that `verify` and `clean` visit: this one, or the steps of a Checkpoints folder."""
    return [storage]


def describe(storage: Storage) -> dict[str, Any] | None:
    """What `info` reports of a checkpoint or a Checkpoints folder; None if this is neither."""
    return None
