"""From a path to the index of what lies there."""

from __future__ import annotations

import errno
from collections.abc import Callable
from typing import TypeVar

from tensoryard.checkpoint._folders import newest_step, step_name
from tensoryard.checkpoint._index import KIND, Index, read_index
from tensoryard.errors import CorruptError, MismatchError
from tensoryard.format import Manifest, read_manifest
from tensoryard.storage import Storage

_Result = TypeVar("_Result")


def newest_manifest(storage: Storage) -> Manifest:
    try:
        manifest = read_manifest(storage)
    except NotADirectoryError:
        raise MismatchError(
            f"{storage.where()} is not a folder, as a checkpoint is; if torch.save wrote it, use torch.load"
        ) from None
    if manifest.kind is None and (step := newest_step(storage)) is not None:
        latest = storage.where(step_name(step))
        cause = f"This folder holds steps; use Checkpoints.restore, or load the latest, {latest}"
        raise FileNotFoundError(errno.ENOENT, cause, storage.where())
    return manifest.expect(KIND, storage)


def read_newest(storage: Storage, read: Callable[[Index], _Result]) -> _Result:
    """Read the checkpoint, and begin again if another process replaces it meanwhile."""
    manifest = newest_manifest(storage)
    while True:
        try:
            return read(read_index(storage, manifest.content, manifest.parts))
        except CorruptError:
            earlier, manifest = manifest, newest_manifest(storage)
            if manifest.parts == earlier.parts:
                raise
