"""The folder of a checkpoint, and the sub-folders of a run: one for each step."""

from __future__ import annotations

import os
import re

from tensoryard.checkpoint._index import KIND
from tensoryard.errors import CorruptError
from tensoryard.format import erase, read_manifest
from tensoryard.storage import Location, Storage, open_storage

_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})")


def storage_at(path: Location) -> Storage:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"a checkpoint's path must be a str or a PathLike, not {type(path).__name__}")
    return open_storage(path)


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def step_storage(folder: Storage, step: int) -> Storage:
    return folder.subfolder(step_name(step))


def listed_steps(folder: Storage) -> list[int]:
    """The steps that have a sub-folder, committed or not, in order."""
    matches = (_NAME.fullmatch(name.rstrip("/")) for name in folder.names("step-"))
    return sorted({int(match[1]) for match in matches if match})


def step_kind(folder: Storage, step: int) -> str | None:
    """What a step's sub-folder holds. A damaged checkpoint counts, so that nobody passes over it unawares."""
    try:
        return read_manifest(step_storage(folder, step)).kind
    except CorruptError:
        return KIND
    except NotADirectoryError:
        return "file"


def committed_steps(folder: Storage) -> list[int]:
    return [step for step in listed_steps(folder) if step_kind(folder, step) == KIND]


def newest_step(folder: Storage) -> int | None:
    return next((step for step in reversed(listed_steps(folder)) if step_kind(folder, step) == KIND), None)


def is_link(folder: Storage, step: int) -> bool:
    return os.path.islink(folder.where(step_name(step)))


def remove_step(folder: Storage, step: int) -> None:
    """The sub-folder stays if it holds files that are not ours. What a link leads to is another run's."""
    if is_link(folder, step):
        os.unlink(folder.where(step_name(step)))
        return
    erase(step_storage(folder, step))
    folder.delete(step_name(step))
